"""What the frontend records of a request, and what a worker adds to its histograms."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from draftlane.cluster.messages import EngineStats, WorkerTrace
from draftlane.cluster.request_stats import HISTOGRAMS, RequestStats
from draftlane.engines.base import EngineOutput, EngineRequest
from draftlane.frontend.http.record import RequestRecord, request_id
from draftlane.frontend.teams.team import Caller, Team, Tenant
from draftlane.worker.request_meter import RequestMeter

TEXT = st.none() | st.text('ab",[]\\', min_size=1, max_size=3)


def salt(name, asked):
    return Tenant(Caller(Team(name or "")), asked, None).cache_salt


@settings(derandomize=True)
@given(st.tuples(TEXT, TEXT), st.tuples(TEXT, TEXT))
def test_only_the_same_name_with_the_same_salt_shares_a_cache(one, other):
    assert (salt(*one) == salt(*other)) == (one == other)


@pytest.mark.parametrize("name", [None, "ads"])
def test_knowing_the_salt_of_a_name_does_not_help(name):
    assert salt(name, salt("search", None)) != salt("search", None)


def test_a_request_with_neither_has_no_salt():
    assert salt(None, "") is None


@pytest.mark.parametrize("sent", [b"", b"a b", b"a\x1b[2J", "é".encode(), b"a" * 257])
def test_an_id_that_could_garble_a_log_is_replaced(sent):
    assert request_id(sent).isalnum()
    assert request_id(sent) != request_id(sent)


def test_a_migrated_stream_has_both_workers_and_counts_once():
    record = RequestRecord("id", prompt_tokens=40)
    for trace in (
        WorkerTrace(worker="a", stream="s", cached_prompt_tokens=16),
        WorkerTrace(worker="b", stream="s", cached_prompt_tokens=32),
        WorkerTrace(worker="b", stream="s", cached_prompt_tokens=32, steps=4, accepted=6, queue_seconds=0.5),
    ):
        record.on_engine_data(trace.to_engine_data())
    assert record.workers == ["a", "b"]
    assert (record.cached_prompt_tokens, record.tokens_per_step, record.queue_seconds) == (32, 2.5, 0.5)


def metered(outputs, **request):
    stats = RequestStats()
    meter = RequestMeter(stats, EngineRequest("id", [0] * 40, {"max_tokens": 9}, **request), now=10)
    for now, output in outputs.items():
        meter.on_output(output, now)
    meter.close()
    return EngineStats.model_validate_json(EngineStats(requests=stats).encode()).requests


LAST = EngineOutput(0, [4, 5], cached_prompt_tokens=16, queue_seconds=0.5, finish_reason="stop")
OUTPUTS = {12: EngineOutput(0, [1]), 13: EngineOutput(0, [2, 3]), 16: LAST}


def test_merged_steps_are_timed_one_by_one():
    stats = metered({12: EngineOutput(0, [1]), 15: EngineOutput(0, [2, 3, 4, 5], steps=3)})
    merged = stats.histograms["inter_token_latency_seconds"]
    apart = metered({now: EngineOutput(0, [1]) for now in range(12, 16)})
    assert merged == apart.histograms["inter_token_latency_seconds"]


def test_a_request_is_timed_as_in_vllm():
    stats = metered(OUTPUTS, remote_prefill_seconds=1)
    assert stats.finished == {"stop": 1, "length": 0, "abort": 0, "error": 0}
    assert {name: histogram.total for name, histogram in stats.histograms.items()} == {
        "time_to_first_token_seconds": 3,
        "inter_token_latency_seconds": 4,
        "request_time_per_output_token_seconds": 1,
        "e2e_request_latency_seconds": 7,
        "request_queue_time_seconds": 0.5,
        "request_inference_time_seconds": 6.5,
        "request_prefill_time_seconds": 2.5,
        "request_decode_time_seconds": 4,
        "request_prompt_tokens": 40,
        "request_prefill_kv_computed_tokens": 24,
        "request_generation_tokens": 5,
        "request_max_num_generation_tokens": 5,
        "request_params_max_tokens": 9,
    }
    name = "inter_token_latency_seconds"
    buckets = dict(stats.histograms[name].buckets(HISTOGRAMS[name][0]))
    assert [buckets[bound] for bound in (0.75, 1, 2.5, 5, float("inf"))] == [0, 1, 1, 2, 2]


def test_an_abandoned_request_is_an_abort_and_has_no_latency():
    stats = metered({12: EngineOutput(0, [1])})
    assert (stats.finished["abort"], stats.histograms["e2e_request_latency_seconds"].counts) == (1, {})


def test_a_prefill_worker_counts_no_request():
    assert metered(OUTPUTS, keep_kv=True) == RequestStats()
