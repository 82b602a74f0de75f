"""Drives vLLM's real scheduler classes, with the governor inside, against a scripted model runner."""

# ruff: noqa: F811 (the fixture `rig` is imported)
import asyncio
import itertools

import pytest

from draftlane.engines.vllm.core.ipc import NO_DRAFTS
from draftlane.engines.vllm.core.step_shape import step_shape
from draftlane.speculation.depth import DepthPolicy
from tests.support.scheduler_rig import BLOCK, BOTH, CEILING, rig, vllm_environment, with_full_graphs  # noqa: F401


@BOTH
async def test_the_scheduler_follows_vllms_choice_of_scheduling(rig, asynchronous):
    from vllm.v1.core.sched.async_scheduler import AsyncScheduler

    engine = await rig("draft", asynchronous)
    assert isinstance(engine.scheduler, AsyncScheduler) == asynchronous
    assert engine.client.state.mode == "uniform"


@BOTH
async def test_a_live_policy_pins_caps_and_frees_the_depth(rig, asynchronous):
    engine = await rig("draft", asynchronous)
    engine.add("a", good=CEILING)
    assert engine.depths(3) == {"a": 3}
    for policy, depth in [(DepthPolicy(5), 5), (DepthPolicy(0), 0), (DepthPolicy(99), CEILING)]:
        await engine.set_policy(policy)
        assert engine.step().num_spec_tokens_to_schedule == depth
        assert engine.depths(1) == {"a": depth}
        assert (engine.client.state.mode, engine.client.state.depth) == ("pinned", depth)
    await engine.set_policy(DepthPolicy(max_depth=2))
    assert max(engine.step().num_spec_tokens_to_schedule for _ in range(200)) == 2
    await engine.set_policy(DepthPolicy())
    assert max(engine.depths(1)["a"] for _ in range(300)) == CEILING


@BOTH
async def test_an_opt_out_leaves_its_neighbours_alone(rig, asynchronous):
    engine = await rig("draft", asynchronous, DepthPolicy(4))
    engine.add("before", good=2)
    engine.add("out", good=2, extra_args={NO_DRAFTS: True})
    engine.add("after", good=2)
    engine.step()
    assert all(engine.depths(1) == {"before": 4, "out": 0, "after": 4} for _ in range(5))


async def test_overlapping_steps_find_the_best_depth_and_follow_a_change(rig):
    engine = await rig("draft", asynchronous=True)
    for name in "abcdefgh":
        engine.add(name, good=6)

    def usual_depth():
        depths = [engine.step().num_spec_tokens_to_schedule for _ in range(600)][-200:]
        return max(set(depths), key=depths.count)

    assert usual_depth() == 6
    engine.good = dict.fromkeys(engine.good, 0)
    assert usual_depth() == 0
    engine.good = dict.fromkeys(engine.good, 2)
    assert usual_depth() == 2


async def reported(engine):
    """The state now, whether or not a report is due."""
    await asyncio.sleep(0.01)
    for _ in range(2):  # The first may only finish a report that the worker had not read.
        engine.scheduler._report(engine.scheduler.clock())
        await asyncio.sleep(0.01)
    return engine.client.state


@BOTH
@pytest.mark.parametrize("method", ["ngram", "draft"])
async def test_steps_with_prefill_are_timed_without_it(rig, method, asynchronous):
    engine = await rig(method, asynchronous, DepthPolicy(0))
    engine.add("long", good=0)
    for index in range(150):
        engine.add(f"brief-{index}", good=0, prompt=range(index, index + 5 + index * 7 % 40), max_tokens=1)
        engine.step()
    state = await reported(engine)
    assert state.totals.timed_steps > 100
    assert state.estimates[0].step_seconds == pytest.approx(0.021, rel=0.1)


async def test_a_prompts_further_chunks_are_prefill_too(rig):
    engine = await rig("draft", policy=DepthPolicy(2), max_num_batched_tokens=32, max_num_seqs=4)
    engine.add("decoding", good=2)
    engine.depths(2)
    engine.add("chunked", good=2, prompt=range(100, 200), extra_args={NO_DRAFTS: True})
    engine.step()
    output = engine.scheduler.schedule()
    shape, chunk = step_shape(output, {"chunked"}), output.num_scheduled_tokens["chunked"]
    assert chunk > 1
    assert (shape.decode_tokens, shape.prefill_tokens, shape.arrivals) == (3, chunk, 0)
    assert (shape.load.batch_size, shape.load.opted_out) == (1, 0)


@BOTH
@pytest.mark.parametrize("method", ["ngram", "draft"])
async def test_a_pinned_depth_learns_its_speedup_from_one_step_in_200(rig, method, asynchronous):
    engine = await rig(method, asynchronous, DepthPolicy(6))
    for name in "abcd":
        engine.add(name, good=1)
    engine.step()
    depths = [engine.depths(1)["a"] for _ in range(420)]
    assert set(depths) == {0, 6} and depths.count(0) <= 2
    before = (await reported(engine)).totals
    engine.depths(50)
    totals = (await reported(engine)).totals - before
    assert totals.baseline_seconds / totals.decode_seconds == pytest.approx(2 * 0.024 / 0.048, rel=0.01)


@BOTH
async def test_a_lookup_whose_drafts_are_placeholders_can_rest_at_depth_zero(rig, asynchronous, monkeypatch):
    def as_runner_v2(config):
        monkeypatch.setattr(type(config), "use_v2_model_runner", True, raising=False)

    engine = await rig("ngram", asynchronous, adjust=as_runner_v2)
    engine._draft = lambda name, depth: [-1] * depth
    for name in "abcd":
        engine.add(name, good=0)
    engine.depths(300)
    assert sum(not any(engine.depths(1).values()) for _ in range(100)) > 75
    engine.good = dict.fromkeys(engine.good, CEILING)
    engine.depths(300)
    assert sum(engine.depths(1)["a"] for _ in range(100)) > 500


@BOTH
async def test_metrics_count_every_decode_step_and_ride_ahead_of_a_stop_string(rig, asynchronous):
    engine = await rig("draft", asynchronous, DepthPolicy(3))
    engine.add("a", good=2, stop=["never"])
    engine.depths(3)  # The prefill, and two steps with drafts.
    await engine.set_policy(DepthPolicy(0))
    engine.depths(5 + asynchronous)  # One more with drafts, and four without.
    output = engine.outputs["a"]
    assert output.finish_reason is None
    assert output.spec_decode_metrics.histogram[:4] == [4, 0, 3, 0]
    assert output.spec_decode_metrics.num_draft_tokens == 9


@pytest.mark.parametrize(
    ("depth", "extra_args", "padding"),
    [(CEILING, None, CEILING), (2, None, 0), (CEILING, {NO_DRAFTS: True}, 0)],
)
async def test_an_arrival_is_padded_only_if_that_keeps_the_step_uniform(rig, depth, extra_args, padding):
    engine = await rig("draft", policy=DepthPolicy(depth), adjust=with_full_graphs)
    prompt = range(BLOCK + 1)
    engine.add("first", good=0, prompt=prompt)
    engine.depths(2)
    engine.add("cached", good=0, prompt=prompt, max_tokens=1, extra_args=extra_args)
    assert engine.step().num_scheduled_tokens["cached"] == 1 + padding
    metrics = engine.outputs["cached"].spec_decode_metrics
    assert (sum(metrics.histogram), metrics.num_draft_tokens) == (0, 0)


async def test_with_full_graphs_every_request_has_the_same_depth(rig):
    engine = await rig("draft", adjust=with_full_graphs)
    assert engine.client.state.mode == "uniform"
    engine.add("good", good=CEILING)
    engine.add("poor", good=0)
    steps = [engine.depths(1) for _ in range(300)]
    assert all(depths["good"] == depths["poor"] for depths in steps)
    assert len({depths["good"] for depths in steps}) > 2


@BOTH
async def test_a_drafter_with_a_fixed_depth_is_cut_but_never_told(rig, asynchronous):
    def as_suffix(config):
        config.speculative_config.method = "suffix"

    engine = await rig("ngram", asynchronous, DepthPolicy(2), adjust=as_suffix)
    engine.add("a", good=1)
    assert engine.step().num_spec_tokens_to_schedule == CEILING
    assert engine.depths(2) == {"a": 2}


async def test_data_parallel_ranks_all_draft_to_the_start_depth(rig):
    engine = await rig("draft", asynchronous=True, data_parallel_size=2)
    assert engine.client.state.mode == "fixed"
    engine.add("a", good=0)
    assert {engine.step().num_spec_tokens_to_schedule for _ in range(100)} == {3}
    await engine.set_policy(DepthPolicy(1))
    assert engine.step().num_spec_tokens_to_schedule == 3
    assert engine.depths(1) == {"a": 1}


async def test_it_stands_aside_for_adaptive_verification(rig):
    def adaptive(config):
        config.speculative_config.enable_adaptive_verification = True

    engine = await rig("draft", asynchronous=True, adjust=adaptive)
    assert engine.client.state.mode == "aside"
    engine.add("a", good=0)
    engine.step()
    assert {engine.depths(1)["a"] for _ in range(100)} == {CEILING}


async def test_it_follows_an_operators_own_table(rig):
    engine = await rig("ngram", options={"num_speculative_tokens_per_batch_size": [[1, 1, 5], [2, 64, 1]]})
    assert engine.client.state.mode == "aside"
    engine.add("a", good=0)
    assert engine.depths(50) == {"a": 5}
    engine.add("b", good=0)
    assert engine.depths(50) == {"a": 1, "b": 1}


@BOTH
async def test_nothing_is_kept_of_requests_that_finished_or_were_aborted(rig, asynchronous):
    from vllm.v1.request import RequestStatus

    engine = await rig("ngram", asynchronous)
    for index, opted_out in itertools.product(range(10), (False, True)):
        name = f"request-{index}-{opted_out}"
        engine.add(name, good=2, max_tokens=6, stop=["never"], extra_args={NO_DRAFTS: opted_out})
        engine.step()
        if index % 2:
            engine.scheduler.finish_requests(name, RequestStatus.FINISHED_ABORTED)
    engine.depths(10)
    scheduler = engine.scheduler
    assert not (scheduler.requests or scheduler._opted_out or scheduler._with_stop_strings)
    assert not scheduler._in_flight


async def test_steps_go_on_when_the_worker_stops_reading_or_is_gone(rig):
    engine = await rig("ngram", policy=DepthPolicy(2))
    engine.seconds = lambda output: 1.0  # A report is due at every step, and none is read.
    engine.add("a", good=0)
    assert engine.depths(1500) == {"a": 2}
    await asyncio.sleep(0.1)
    engine.add("b", good=0)
    engine.depths(3)
    await asyncio.sleep(0.01)
    assert engine.client.state.batch_size == 2

    engine.client.close()
    await asyncio.sleep(0.01)
    assert engine.depths(5) == {"a": 2, "b": 2}
