"""Writes each request as OpenTelemetry spans. They hold none of its text."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import partial

from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace import Span, SpanKind, StatusCode, Tracer, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator
from vllm.tracing.otel import get_span_exporter

from draftlane import __version__
from draftlane.cluster.messages import WorkerTrace
from draftlane.errors import UsageError
from draftlane.frontend.http.access_log import request_fields
from draftlane.frontend.http.exchange import Exchange

_W3C = TraceContextTextMapPropagator()


@asynccontextmanager
async def exporting(endpoint: str) -> AsyncIterator[Callable[[Exchange], "RequestTrace"]]:
    """The exporter is vLLM's, so that one endpoint and one protocol suit both."""
    try:
        exporter = get_span_exporter(endpoint)
    except ValueError as error:
        raise UsageError(
            f"{error}. Set OTEL_EXPORTER_OTLP_TRACES_PROTOCOL to grpc or http/protobuf."
        ) from None
    resource = Resource.create({"service.name": "draftlane"}).merge(OTELResourceDetector().detect())
    provider = TracerProvider(resource=resource, shutdown_on_exit=False)
    provider.add_span_processor(BatchSpanProcessor(exporter))
    try:
        yield partial(RequestTrace, provider.get_tracer("draftlane", __version__))
    finally:
        await asyncio.to_thread(provider.shutdown)


class RequestTrace:
    """A request's span, and under it one for each phase. A phase lasts until the next begins."""

    def __init__(self, tracer: Tracer, exchange: Exchange) -> None:
        self._tracer, self._exchange = tracer, exchange
        sent = {name: exchange.headers.get(name.encode(), b"").decode("latin-1") for name in _W3C.fields}
        self._span = tracer.start_span(f"POST {exchange.path}", _W3C.extract(sent), SpanKind.SERVER)
        self._context = set_span_in_context(self._span)
        self._phase: Span | None = None
        self._last_tokens_at: int | None = None
        self._resumed_at = 0
        self._is_decoding = False
        self.headers: dict[str, str] = {}
        """They make vLLM's span a child of the request's."""
        _W3C.inject(self.headers, self._context)

    def enter(self, phase: str, at: int | None = None, **attributes: str) -> None:
        at = at or time.time_ns()
        if self._phase:
            self._phase.end(at)
        self._phase = self._tracer.start_span(phase, self._context, attributes=attributes, start_time=at)
        self._is_decoding = phase == "decode"

    def on_tokens(self) -> None:
        self._last_tokens_at = time.time_ns()

    def on_worker(self, stream: WorkerTrace) -> None:
        """A migration shows only when the next worker answers, and began with the last tokens before that."""
        if stream.resumed_tokens > self._resumed_at:
            self._resumed_at = stream.resumed_tokens
            self.enter("migration", self._last_tokens_at)
        if not self._is_decoding:
            self.enter("decode", worker=stream.worker)

    def end(self) -> None:
        if self._phase:
            self._phase.end()
        self._span.set_attributes(request_fields(self._exchange))
        if self._exchange.status >= 500:
            self._span.set_status(StatusCode.ERROR)
        self._span.end()
