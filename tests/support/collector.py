"""An OpenTelemetry collector that keeps the spans that it is sent, over gRPC."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc

from tests.support.processes import wait_for

PROMPTLY = {"OTEL_BSP_SCHEDULE_DELAY": "50"}
PARENT = "00f067aa0ba902b7"


class Collector(trace_service_pb2_grpc.TraceServiceServicer):
    def __init__(self):
        self.spans = []

    def Export(self, request, context):
        for resource in request.resource_spans:
            self.spans += [span for scope in resource.scope_spans for span in scope.spans]
        return trace_service_pb2.ExportTraceServiceResponse()

    def of(self, trace):
        spans = [span for span in self.spans if span.trace_id.hex() == f"{trace:032x}"]
        return sorted(spans, key=lambda span: span.start_time_unix_nano)

    def wait_for(self, trace, *names):
        wait_for(lambda: set(names) <= {span.name for span in self.of(trace)}, f"the spans {names}")
        return self.of(trace)


def traceparent(trace, sampled=True):
    return {"traceparent": f"00-{trace:032x}-{PARENT}-{sampled:02x}"}


def attributes(span):
    return {each.key: getattr(each.value, each.value.WhichOneof("value")) for each in span.attributes}


@contextmanager
def collecting():
    collector, server = Collector(), grpc.server(ThreadPoolExecutor(1))
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(collector, server)
    collector.flags = (
        "--otlp-traces-endpoint",
        f"grpc://127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}",
    )
    server.start()
    try:
        yield collector
    finally:
        server.stop(None).wait()
