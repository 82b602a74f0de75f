"""What the engine and the operator allow the governor, and how vLLM is set up for it."""

import json
import os
from dataclasses import asdict
from types import SimpleNamespace
from unittest.mock import patch

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from draftlane.engines.vllm.core.ipc import GovernorSettings
from draftlane.engines.vllm.driver.governor_client import GovernorClient
from draftlane.engines.vllm.plan.graphs import DEPTH_TABLE, capture_table
from draftlane.speculation.depth import DepthPolicy, GovernorState
from draftlane.speculation.governor.base import Step
from draftlane.speculation.governor.create import create_governor
from draftlane.speculation.governor.load import BucketTracker, Load
from draftlane.speculation.governor.modes import (
    EngineTraits,
    Mode,
    candidate_depths,
    choose_mode,
    under_policy,
)
from draftlane.speculation.methods import Method, NgramConfig, Speculation


@pytest.mark.parametrize(
    ("engine", "mode"),
    [
        (EngineTraits(free_drafts=True, ngram=NgramConfig()), Mode.PER_REQUEST),
        (EngineTraits(ngram=NgramConfig()), Mode.UNIFORM),
        (EngineTraits(free_drafts=True), Mode.UNIFORM),
        (EngineTraits(full_graphs=True), Mode.UNIFORM),
        (EngineTraits(free_drafts=True, asynchronous=True), Mode.UNIFORM),
        (EngineTraits(free_drafts=True, data_parallel=True), Mode.FIXED),
        (EngineTraits(data_parallel=True, operator_table=True), Mode.FIXED),
        (EngineTraits(asynchronous=True, adaptive_verification=True), Mode.ASIDE),
        (EngineTraits(operator_table=True), Mode.ASIDE),
    ],
)
def test_the_mode_respects_the_engine(engine, mode):
    assert choose_mode(engine)[0] is mode


@pytest.mark.parametrize(
    ("ceiling", "start", "depths"),
    [(1, 4, (0, 1)), (7, 5, (0, 1, 2, 3, 4, 5, 6, 7)), (15, 7, (0, 1, 2, 3, 4, 6, 7, 9, 13, 15))],
)
def test_the_candidate_depths_hold_zero_the_recipe_and_the_ceiling(ceiling, start, depths):
    assert candidate_depths(ceiling, start) == depths


@pytest.mark.parametrize(
    ("policy", "shown"),
    [
        (DepthPolicy(), ("uniform", 4, 8)),
        (DepthPolicy(max_depth=2), ("uniform", 2, 2)),
        (DepthPolicy(depth=0), ("pinned", 0, 8)),
        (DepthPolicy(depth=20), ("pinned", 8, 8)),
        (DepthPolicy(depth=6, max_depth=5), ("pinned", 5, 5)),
    ],
)
def test_a_policy_shows_in_the_state_before_any_step(policy, shown):
    state = under_policy(GovernorState("uniform", depth=4, ceiling=8), policy)
    assert (state.mode, state.depth, state.ceiling) == shown


def configured(tmp_path, method=Method.EAGLE3, pin=None, options=None, ngram=None, **flags):
    args = SimpleNamespace(**{"data_parallel_size": 1, "enforce_eager": False, "max_num_seqs": 64, **flags})
    args.compilation_config = None
    with patch.dict(os.environ):
        GovernorClient(
            Speculation(method, None, 15, 7, options or {}, ngram), DepthPolicy(pin), tmp_path
        ).configure(args)
        return args.speculative_config, GovernorSettings.from_environment()


@pytest.mark.parametrize(
    ("method", "pin", "ngram", "depths"),
    [
        (Method.EAGLE3, None, None, {0, 1, 7, 15}),
        (Method.EAGLE3, 11, None, {0, 1, 11, 15}),
        (Method.SUFFIX, 0, None, {0, 1, 7, 15}),
        (Method.EAGLE3, 11, NgramConfig(), {*candidate_depths(15, 7), 11}),
    ],
)
def test_graphs_are_declared_for_candidates_and_for_a_depth_pinned_at_launch(
    tmp_path, method, pin, ngram, depths
):
    config, exported = configured(tmp_path, method, pin, ngram=ngram)
    assert {depth for _, _, depth in config[DEPTH_TABLE]} == depths
    assert depths <= set(exported.depths)


@pytest.mark.parametrize(
    "engine",
    [
        {"enforce_eager": True},
        {"data_parallel_size": 2},
        {"options": {"enable_adaptive_verification": True}},
    ],
)
def test_no_table_is_declared_where_it_would_buy_nothing(tmp_path, engine):
    assert DEPTH_TABLE not in configured(tmp_path, **engine)[0]


@pytest.mark.parametrize(("pin", "built_for"), [(None, 7), (3, 3), (0, 1), (99, 15)])
def test_a_data_parallel_engine_is_built_for_the_depth_that_it_will_keep(tmp_path, pin, built_for):
    config, exported = configured(tmp_path, pin=pin, data_parallel_size=2)
    assert config["num_speculative_tokens"] == max(exported.depths) == built_for


@pytest.mark.parametrize(("max_batch", "largest"), [(64, 64), (None, 256), (None, 1024)])
def test_every_depth_but_the_ceiling_is_declared_up_to_nearly_the_largest_batch(max_batch, largest):
    table = capture_table((7, 0, 1, 15), max_batch)
    assert table[0] == [1, 1, 15]
    assert [depth for batch, _, depth in table if largest - 3 < batch <= largest] == [1, 0, 7]


@pytest.mark.parametrize(
    ("ngram", "runner_v2", "stays_on"),
    [(NgramConfig(), True, True), (NgramConfig(), False, False), (None, False, True)],
)
def test_mixing_gives_up_async_scheduling_only_on_the_older_runner(tmp_path, ngram, runner_v2, stays_on):
    config = SimpleNamespace(
        scheduler_config=SimpleNamespace(async_scheduling=True),
        use_v2_model_runner=runner_v2,
    )
    GovernorClient(Speculation(Method.EAGLE3, "d", 7, 4, ngram=ngram), DepthPolicy(), tmp_path).adjust(config)
    assert config.scheduler_config.async_scheduling == stays_on


def test_a_load_on_a_border_keeps_to_one_bucket():
    bucket = BucketTracker()
    assert len({bucket(Load(batch, context)) for batch in (31, 33, 32, 35) for context in (1000, 1100)}) == 1
    assert len({bucket(Load(batch, context)) for batch in (1, 2, 4, 64) for context in (100, 9000)}) == 8


steps = st.tuples(
    st.integers(1, 80),
    st.integers(0, 200_000),
    st.none() | st.floats(1e-6, 100),
    st.integers(1, 9),
    st.floats(0, 0.97),
)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "engine",
    [
        EngineTraits(free_drafts=True),
        EngineTraits(),
        EngineTraits(free_drafts=True, ngram=NgramConfig()),
        EngineTraits(asynchronous=True, ngram=NgramConfig()),
    ],
    ids=["lookup", "model", "ngram", "fused"],
)
@settings(derandomize=True, max_examples=25, deadline=None)
@given(st.lists(steps, min_size=5, max_size=30))
def test_no_timing_however_wild_can_fail_a_step(engine, phases):
    """An exception in the governor would take the engine core with it."""
    governor, names = create_governor(engine, candidate_depths(8, 4), 4), [str(index) for index in range(80)]
    drafts = {}
    for batch_size, context, seconds, repeats, prefill_share in phases:
        load, running = Load(batch_size, context), names[:batch_size]
        for _ in range(repeats):
            depth = governor.choose(load, DepthPolicy(), 8)
            drafts = {name: draft for name in running if (draft := drafts.get(name))}
            sampled = [[1] * (1 + context % (1 + drafts.get(name, 0))) for name in running]
            verified, prefill = sum(drafts.values()), prefill_share * (seconds or 0)
            governor.observe(Step(load, depth, seconds, running, sampled, drafts, verified, prefill))
            width = governor.plan(DepthPolicy()).width if engine.ngram else depth
            drafts = dict.fromkeys(running, width)
            assert 0 <= depth <= 8 and 0 <= width <= 32
        json.dumps(asdict(governor.state()), allow_nan=False)
