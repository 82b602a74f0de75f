import itertools
import json

from hypothesis import given, settings
from hypothesis import strategies as st

from draftlane.cluster.messages import Lane
from draftlane.frontend.api.dynamo.rewrite import ReportingRewriter, Rewriter

LANE = Lane(model="org/é", name="ngram-0000", method="ngram", context_length=100)
DONE = b"data: [DONE]\n\n"
REPORT = {"nvext": {"engine_data": {"tally": {"steps": 4, "drafted": 12, "accepted_at": [3, 2, 2]}}}}


def event(model, text=None, finish=None, **more):
    choices = [] if text is None else [{"text": text, "finish_reason": finish}]
    chunk = json.dumps(
        {"choices": choices, "model": model, **more}, separators=(",", ":"), ensure_ascii=False
    )
    return f"data: {chunk}\n\n".encode()


def relay(rewriter, stream, cuts):
    edges = [0, *sorted(cut % len(stream) for cut in cuts), len(stream)]
    return b"".join(rewriter.feed(stream[a:b]) for a, b in itertools.pairwise(edges)) + rewriter.flush()


TEXTS = st.lists(st.text(max_size=5) | st.just(f'"model":"{LANE.address}"\n\n'), min_size=1, max_size=4)
CUTS = st.lists(st.integers(0, 2000), max_size=12)


@settings(derandomize=True, deadline=None)
@given(TEXTS, CUTS)
def test_only_the_name_changes_however_the_stream_is_cut(texts, cuts):
    def stream(model):
        return b"".join(event(model, text) for text in texts) + DONE

    assert relay(Rewriter(LANE), stream(LANE.address), cuts) == stream(LANE.model)


@settings(derandomize=True, deadline=None)
@given(st.booleans(), CUTS)
def test_the_report_is_on_the_last_chunk_alone(with_usage, cuts):
    events = [event(LANE.address, "a"), event(LANE.address, "b", "stop", **REPORT)]
    events += [event(LANE.address, usage={})] * with_usage
    *sent, done = relay(
        ReportingRewriter(LANE, speculation=True, prediction=False), b"".join(events) + DONE, cuts
    ).split(b"\n\n")[:-1]
    *earlier, last = chunks = [json.loads(each.removeprefix(b"data: ")) for each in sent]
    assert (len(chunks), done) == (len(events), DONE.strip())
    assert not any("nvext" in chunk for chunk in chunks)
    assert not any("speculation" in chunk for chunk in earlier)
    assert last["speculation"]["per_position"] == [0.75, 0.5, 0.5]


@settings(derandomize=True, deadline=None)
@given(CUTS)
def test_a_predictions_counts_join_the_usage_and_nothing_else_is_added(cuts):
    counts = {"accepted_prediction_tokens": 5, "rejected_prediction_tokens": 2}
    report = {"nvext": {"engine_data": REPORT["nvext"]["engine_data"] | counts}}

    def stream(model, report, details):
        usage = {"completion_tokens_details": {"reasoning_tokens": 1} | details}
        return (
            event(model, "a", usage=None)
            + event(model, "b", "stop", **report)
            + event(model, usage=usage)
            + DONE
        )

    rewriter = ReportingRewriter(LANE, speculation=False, prediction=True)
    assert relay(rewriter, stream(LANE.address, report, {}), cuts) == stream(LANE.model, {}, counts)


def test_a_report_delays_no_token():
    assert ReportingRewriter(LANE, speculation=True, prediction=False).feed(
        event(LANE.address, "a")
    ) == event(LANE.model, "a")
