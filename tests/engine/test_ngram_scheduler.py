"""Our n-gram drafter in vLLM's real scheduler. The scripted target counts upwards, and never repeats."""

# ruff: noqa: F811 (the fixture `rig` is imported)
import pytest

from draftlane.engines.vllm.core.ipc import MEMORY_TENANT, NO_DRAFTS, PREDICTION
from draftlane.speculation.depth import DepthPolicy
from draftlane.speculation.methods import NgramConfig
from tests.support.scheduler_rig import CEILING, rig, vllm_environment  # noqa: F401

ALONE = NgramConfig(memory_bytes=8 << 20, max_depth=CEILING)
BESIDE = NgramConfig(memory_bytes=8 << 20, max_depth=16)
TRUE = {PREDICTION: list(range(3, 20_000))}


def drafted_tokens(engine, name, tenant="ours", extra_args=None, **request):
    """All that is drafted for one request, which runs to its end."""
    engine.add(
        name, good=0, max_tokens=60, extra_args={MEMORY_TENANT: tenant} | (extra_args or {}), **request
    )
    drafted = []
    while name in engine.scheduler.requests:
        drafted += engine.step().scheduled_spec_decode_tokens.get(name, ())
    return set(drafted) - {0, 1, 2}


async def test_an_answer_is_drafted_for_its_own_tenant_and_no_other(rig):
    engine = await rig("ngram", policy=DepthPolicy(4), ngram=ALONE)
    assert not drafted_tokens(engine, "nobody's", None, cache_salt="same")
    assert not drafted_tokens(engine, "first", cache_salt="same")
    assert len(drafted_tokens(engine, "again", cache_salt="same")) > 30
    assert not drafted_tokens(engine, "other", "theirs", cache_salt="same")
    assert not drafted_tokens(engine, "nobody's again", None, cache_salt="same")


@pytest.mark.parametrize("runner", [False, True], ids=["v1", "v2"])
async def test_an_adapters_answers_are_drafted_for_it_alone(rig, runner):
    from vllm.lora.request import LoRARequest

    engine = await rig("ngram", policy=DepthPolicy(4), ngram=ALONE, enable_lora=True)
    engine.scheduler.use_v2_model_runner = runner
    sql, chat = LoRARequest("sql", 1, "sql"), LoRARequest("chat", 2, "chat")
    assert not drafted_tokens(engine, "first", adapter=sql)
    assert len(drafted_tokens(engine, "again", adapter=sql)) > 30
    assert not drafted_tokens(engine, "base")
    assert not drafted_tokens(engine, "other", adapter=chat)
    assert not drafted_tokens(engine, "another's", "theirs", adapter=sql)


async def test_without_memory_nothing_is_remembered(rig):
    engine = await rig("ngram", policy=DepthPolicy(4), ngram=NgramConfig(0, CEILING))
    assert not drafted_tokens(engine, "first")
    assert not drafted_tokens(engine, "again")


async def test_a_prediction_is_drafted_and_never_remembered(rig):
    engine = await rig("ngram", policy=DepthPolicy(4), ngram=ALONE)
    prediction = [*range(3, 30), *range(1000, 1020)]
    assert 1000 in drafted_tokens(engine, "first", extra_args={PREDICTION: prediction})
    assert max(drafted_tokens(engine, "again")) < 1000


async def test_the_policy_and_an_opt_out_hold_from_the_next_step(rig):
    engine = await rig("ngram", ngram=ALONE)
    engine.add("in", good=0, extra_args=TRUE)
    engine.add("out", good=0, extra_args={**TRUE, NO_DRAFTS: True})
    assert max(engine.depths(1)["in"] for _ in range(20)) == CEILING
    for policy, depth in [(DepthPolicy(5), 5), (DepthPolicy(0), 0), (DepthPolicy(max_depth=2), 2)]:
        await engine.set_policy(policy)
        assert engine.depths(1) == {"in": depth, "out": 0}


@pytest.mark.parametrize(("entry", "pays"), [(0.0, True), (0.5, False)])
async def test_the_measured_price_of_verifying_at_all_decides_whether_anyone_drafts(rig, entry, pays):
    """One request in sixteen can be drafted for. If that slows the whole step enough, it goes without."""
    engine = await rig("ngram", ngram=NgramConfig(0, CEILING))
    engine.seconds = lambda output: 0.02 + entry * bool(output.scheduled_spec_decode_tokens)
    engine.add("copying", good=0, extra_args=TRUE)
    for index in range(15):
        engine.add(f"writing-{index}", good=0)
    engine.depths(60)
    drafting = sum(bool(engine.depths(1)["copying"]) for _ in range(100))
    assert drafting > 90 if pays else drafting < 10


async def test_beside_a_model_drafts_are_fused_and_counts_say_whose(rig):
    from draftlane.engines.vllm.ngram import counts

    engine = await rig("draft", policy=DepthPolicy(3), ngram=BESIDE)
    engine.add("copying", good=2, extra_args=TRUE, cache_salt="a", stop=["never"])
    engine.add("writing", good=2, cache_salt="b", stop=["never"])
    assert max(engine.depths(1)["copying"] for _ in range(40)) == 16
    assert 2 <= engine.depths(1)["writing"] <= 4

    copying, writing = (engine.outputs[name].spec_decode_metrics for name in ("copying", "writing"))
    drafted, accepted = counts.of_request(copying)
    assert drafted == accepted > 0.8 * copying.num_draft_tokens
    assert counts.of_request(writing)[1] == 0 < sum(writing.histogram[1:])

    await engine.set_policy(DepthPolicy(0))
    assert engine.depths(2) == {"copying": 0, "writing": 0}


async def test_a_steps_statistics_count_our_drafts_and_none_of_the_runners_filler(rig):
    from draftlane.engines.vllm.ngram import counts

    engine = await rig("draft", policy=DepthPolicy(3), ngram=BESIDE, stats=True)
    engine.add("copying", good=2, extra_args=TRUE, cache_salt="a")
    engine.add("writing", good=2, cache_salt="b")
    depths = engine.depths(40)
    stats = engine.stats.spec_decoding_stats
    assert depths["copying"] > 3 >= depths["writing"] >= 2
    assert (stats.num_draft_tokens, stats.num_accepted_tokens) == (
        depths["copying"] + depths["writing"],
        depths["copying"] + 2,
    )
    assert counts.of_step(stats) == (depths["copying"] - 2, depths["copying"] - 2)


async def test_nothing_is_kept_of_requests_that_finished_or_were_aborted(rig):
    from vllm.v1.request import RequestStatus

    engine = await rig("ngram", ngram=ALONE)
    for index in range(10):
        engine.add(str(index), good=0, max_tokens=6, extra_args=TRUE)
        engine.step()
        if index % 2:
            engine.scheduler.finish_requests(str(index), RequestStatus.FINISHED_ABORTED)
    assert engine.scheduler._drafter._requests
    engine.depths(10)
    assert not engine.scheduler._drafter._requests


async def test_overlapping_steps_get_placeholders_that_leave_the_batch_whole(rig):
    engine = await rig(
        "ngram", True, DepthPolicy(8), ngram=ALONE, max_num_batched_tokens=256, max_num_seqs=64
    )
    for index in range(64):
        engine.add(str(index), good=0)
    outputs = [engine.step() for _ in range(20)]
    assert {len(output.num_scheduled_tokens) for output in outputs[2:]} == {64}
    widths = [len(output.scheduled_spec_decode_tokens["0"]) for output in outputs[2:]]
    assert widths == [output.draftlane.plan.width for output in outputs[2:]]
    assert max(widths) == 3
    assert sorted(int(each.id) for output in outputs for each in output.draftlane.added) == list(range(64))
