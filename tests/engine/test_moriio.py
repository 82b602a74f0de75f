"""The MoRI-IO hand-off between two of vLLM's real schedulers, each with its real scheduler-side connector.

The model runners are scripted. What moves the bytes needs an AMD GPU, so this checks what it is told to move.
The last tests add the real worker-side connectors, and script only MoRI itself.
"""

import asyncio
import json
import time
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import AsyncMock

import pytest

from draftlane.engines.base import EngineInfo
from draftlane.engines.vllm.plan import capabilities
from draftlane.worker.dynamo import protocol
from tests.support.checkpoints import write_pair
from tests.support.kv_sides import arguments_of, plan, vllm_environment  # noqa: F401
from tests.support.moriio_ranks import POLLS_TO_ARRIVE, scripted_mori, start_rank
from tests.support.vllm_objects import kv_cache_config, runner_output

BLOCK, BLOCKS, WINDOW, EOS = 16, 64, 32, 2
ENGINE = EngineInfo(Path(), context_length=512, block_size=BLOCK, kv_blocks=BLOCKS, max_batch_size=8)
AROUND_A_BLOCKS_END = range(3 * BLOCK - 9, 3 * BLOCK + 2)
pytestmark = pytest.mark.skipif(
    capabilities.installed() is capabilities.V0_32, reason="test_gpu_release.py runs it on a vLLM for GPUs"
)


class Side:
    def __init__(self, config, **layout):
        from vllm.v1.core.sched.scheduler import Scheduler
        from vllm.v1.structured_output import StructuredOutputManager

        self.rank = None
        self.config = config
        self.scheduler = Scheduler(
            vllm_config=config,
            kv_cache_config=kv_cache_config(BLOCKS, BLOCK, **layout),
            structured_output_manager=StructuredOutputManager(config),
            block_size=BLOCK,
        )

    def add(self, generation):
        from draftlane.engines.vllm.driver import convert

        params = convert.sampling_params(generation, vocab_size=1000)
        params.update_from_generation_config({}, EOS)
        self.submit(generation.id, generation.prompt, params)

    def submit(self, name, prompt, params):
        from vllm.utils.hashing import sha256
        from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
        from vllm.v1.request import Request

        init_none_hash(sha256)
        hasher = get_request_block_hasher(BLOCK, sha256)
        self.scheduler.add_request(Request(name, list(prompt), params, None, block_hasher=hasher))

    def step(self, token=7, released=None):
        """Returns what was scheduled, and the outputs by request."""
        from vllm.v1.outputs import KVConnectorOutput

        scheduled = self.scheduler.schedule()
        names = list(scheduled.num_scheduled_tokens)
        transfers = KVConnectorOutput(finished_sending=released)
        if self.rank:  # Outside any forward context, as before a step that replays a full graph.
            self.rank.pre_forward(scheduled)
            self.forward()
            transfers = self.rank.post_forward(set())
        result = runner_output(names, [[token] for _ in names], kv_connector_output=transfers)
        clients = self.scheduler.update_from_output(scheduled, result).values()
        return scheduled, {each.request_id: each for client in clients for each in client.outputs}

    def forward(self):
        """Where the model would run."""

    def with_rank(self):
        self.rank = start_rank(self.config, self.scheduler.kv_cache_config)
        return self

    def prefill(self, name, length=40, first_token=7, request=None):
        """The request as the pipeline passes it on to a decode worker."""
        request = request or request_of(length)
        self.add(protocol.to_prefill(request, name, ENGINE))
        message = protocol.handoff_message(self.step(first_token)[1][name].kv_transfer_params)
        return request | {"prefill_result": json.loads(json.dumps(message))}

    def decode(self, name, request):
        self.add(protocol.to_engine_request(request, name, ENGINE))
        return self.step()[0]

    def positions(self, name, groups):
        """Where in its sequence each of these blocks lies."""
        held = self.scheduler.kv_cache_manager.get_block_ids(name)
        return [[mine.index(block) for block in blocks] for mine, blocks in zip(held, groups, strict=True)]

    def abort(self, name):
        from vllm.v1.request import RequestStatus

        self.scheduler.finish_requests(name, RequestStatus.FINISHED_ABORTED)

    @property
    def usage(self):
        return self.scheduler.kv_cache_manager.usage


def request_of(length):
    options = {"sampling_options": {}, "stop_conditions": {"max_tokens": 50}, "output_options": {}}
    return {"token_ids": [5] * length, **options}


@pytest.fixture(scope="module")
def side(tmp_path_factory):
    folder = tmp_path_factory.mktemp("moriio")
    pair = write_pair("eagle3", folder)
    configs = {}

    def build(role, method="eagle3", ceiling=8, window=None, patched=True):
        if (key := (role, method, ceiling)) not in configs:
            flags = f"--role {role} --connector moriio --hardware mi300x --max-depth {ceiling}"
            flags += f" --block-size {BLOCK} --no-enable-prefix-caching --enforce-eager"
            speculate = pair.speculate if method == "eagle3" else method
            planned = plan(pair.target, "--speculate", speculate, *flags.split())
            config = arguments_of(planned, folder).create_engine_config()
            config.cache_config.num_gpu_blocks = BLOCKS
            configs[key] = config, config.kv_transfer_config
        config, ours = configs[key]
        config.kv_transfer_config = ours if patched else replace(ours, kv_connector_module_path=None)
        return Side(config, window=window)

    return build


def read_positions(prefill, decode, length):
    """For each KV cache group: the positions of the blocks that decode reads, and of those it writes."""
    name = f"prompt-{length}"
    scheduled = decode.decode(name, prefill.prefill(name, length))
    assert scheduled.scheduled_new_reqs[0].num_computed_tokens == length - 1
    read = scheduled.kv_connector_metadata.reqs_to_recv[name]
    found = prefill.positions(name, read.remote_block_ids), decode.positions(name, read.local_block_ids)
    prefill.step(released={name})
    decode.abort(name)
    return found


def test_decode_is_sent_to_the_ports_that_prefill_was_given(side):
    prefill, decode = side("prefill"), side("decode")
    read = decode.decode("a", prefill.prefill("a", 40)).kv_connector_metadata.reqs_to_recv["a"]
    given = prefill.config.kv_transfer_config.kv_connector_extra_config
    assert read.remote_host == "127.0.0.1"
    assert read.remote_handshake_port == given["handshake_port"]
    assert read.remote_notify_port == given["notify_port"]
    assert read.remote_engine_id == prefill.scheduler.connector.engine_id
    # Decode's release names the transfer, and prefill must know which request that is.
    assert prefill.step()[0].kv_connector_metadata.transfer_id_to_request_id[read.transfer_id] == "a"


@pytest.mark.parametrize("window", [None, WINDOW], ids=["full", "sliding"])
@pytest.mark.parametrize(
    ("method", "on_prefill", "on_decode"),
    [("eagle3", 8, 8), ("eagle3", 8, 2), ("eagle3", 2, 8), ("ngram", 32, 32)],
)
def test_each_block_of_the_prompt_lands_in_its_place(side, method, on_prefill, on_decode, window):
    prefill, decode = side("prefill", method, on_prefill, window), side("decode", method, on_decode, window)
    for length in (2, *AROUND_A_BLOCKS_END, 6 * BLOCK):
        remote, local = read_positions(prefill, decode, length)
        assert remote == local, length
        assert local[0] == list(range(-(-length // BLOCK)))
        assert set(range(max(0, length - WINDOW) // BLOCK, len(local[0]))) <= set(local[-1])
        assert (prefill.usage, decode.usage) == (0, 0)


def test_a_prompt_whose_first_token_ends_the_text_is_handed_over(side):
    request = side("prefill").prefill("a", 40, first_token=EOS)
    assert "a" in side("decode").decode("a", request).kv_connector_metadata.reqs_to_recv


def test_a_declined_hand_off_reads_nothing_and_releases_prefills_blocks(side):
    from vllm.v1.engine.async_llm import AsyncLLM

    prefill, decode, llm = side("prefill"), side("decode"), AsyncMock()
    handoff = protocol.handoff_in(prefill.prefill("a", 40))
    asyncio.run(AsyncLLM.notify_kv_transfer_request_rejected(llm, "a", handoff))
    (notice,) = llm.engine_core.add_request_async.call_args.args
    assert notice.abort_immediately
    decode.submit("a", notice.prompt_token_ids, notice.sampling_params)
    decode.abort("a")

    read = decode.step()[0].kv_connector_metadata.reqs_to_recv["a"]
    assert (read.local_block_ids, read.transfer_id) == ([[]], handoff["transfer_id"])
    assert prefill.usage > 0
    prefill.step(released={"a"})
    assert (prefill.usage, decode.usage) == (0, 0)


def test_a_preempted_request_is_recomputed(side):
    decode = side("decode")
    decode.decode("a", side("prefill").prefill("a", 40))
    decode.scheduler.reset_prefix_cache(reset_running_requests=True)
    scheduled, _ = decode.step()
    assert scheduled.num_scheduled_tokens == {"a": 41}
    assert scheduled.kv_connector_metadata.reqs_to_recv == {}


def test_vllms_own_connector_shifts_a_sliding_window_by_the_drafters_lookahead(side):
    prefill, decode = (side(role, window=WINDOW, patched=False) for role in ("prefill", "decode"))
    remote, local = read_positions(prefill, decode, 3 * BLOCK - 1)
    assert (remote[1], local[1]) == ([0, 1, 2], [1, 2, 3])


def test_vllms_own_connector_fails_on_a_deep_lookup_drafter(side):
    prefill, decode = (side(role, "ngram", 32, patched=False) for role in ("prefill", "decode"))
    with pytest.raises(ValueError, match="beyond the allowed local tail"):
        read_positions(prefill, decode, BLOCK)


LAYOUTS = {"one group": {}, "sliding": {"window": WINDOW}, "hybrid": {"recurrent": True}}
EACH_LAYOUT = pytest.mark.parametrize("layout", LAYOUTS)


@pytest.fixture
def mori():
    with scripted_mori() as transport:
        yield transport


@pytest.fixture
def fresh(tmp_path, monkeypatch):
    """A side with ports of its own."""
    from vllm.model_executor.layers.mamba.mamba_utils import get_conv_state_layout

    target = write_pair("ngram", tmp_path).target
    monkeypatch.setenv("VLLM_SSM_CONV_STATE_LAYOUT", "DS")
    get_conv_state_layout.cache_clear()

    def build(role, layout, patched=True, policy="fail"):
        flags = f"--role {role} --connector moriio --hardware mi300x --speculate off --block-size {BLOCK}"
        flags += " --kv-transfer-config.kv_connector_extra_config.transfer_timeout 0.5"
        flags += f" --kv-transfer-config.kv_load_failure_policy {policy} --enforce-eager"
        flags += " --no-enable-prefix-caching" if layout == "hybrid" else ""
        config = arguments_of(plan(target, *flags.split()), tmp_path).create_engine_config()
        config.cache_config.num_gpu_blocks = BLOCKS
        if not patched:
            config.kv_transfer_config.kv_connector_module_path = None
        return Side(config, **LAYOUTS[layout])

    yield build
    get_conv_state_layout.cache_clear()


def arrive(prefill, decode, name, token):
    request = request_of(40) | {"token_ids": [token] * 40}
    decode.add(protocol.to_engine_request(prefill.prefill(name, request=request), name, ENGINE))


def listening(prefill):
    """Its rank answers handshakes. Its steps stay scripted."""
    prefill.with_rank().rank = None
    return prefill


@EACH_LAYOUT
def test_a_prompt_that_nobody_sent_is_prefilled_by_decode(mori, fresh, layout):
    decode = fresh("decode", layout).with_rank()
    decode.add(protocol.to_engine_request(request_of(40), "a", ENGINE))
    scheduled, outputs = decode.step()
    assert (scheduled.num_scheduled_tokens, outputs["a"].new_token_ids) == ({"a": 40}, [7])
    decode.abort("a")
    decode.step()
    assert (mori.reads, decode.usage) == ([], 0)


@EACH_LAYOUT
def test_the_model_runs_only_when_all_kv_has_arrived(mori, fresh, layout):
    prefill, decode = listening(fresh("prefill", layout)), fresh("decode", layout).with_rank()
    arrived = []
    decode.forward = lambda: arrived.extend(read.has_ended for read in mori.reads)
    arrive(prefill, decode, "a", 5)
    assert decode.step()[1]["a"].new_token_ids == [7]
    assert set(arrived) == {True}


@EACH_LAYOUT
@pytest.mark.parametrize("outcome", ["fails", "hangs"])
def test_a_failed_read_fails_its_request_and_no_other(mori, fresh, layout, outcome):
    from vllm.v1.engine import FinishReason

    prefill, decode = listening(fresh("prefill", layout)), fresh("decode", layout).with_rank()
    arrive(prefill, decode, "running", 4)
    decode.step()
    arrive(prefill, decode, "unlucky", 5)
    arrive(prefill, decode, "beside", 6)
    mori.outcomes, unsettled = [outcome], []
    decode.forward = lambda: unsettled.extend(each.outcome for each in mori.reads if not each.has_ended)

    _, outputs = decode.step()
    assert unsettled == ["hangs"] * (outcome == "hangs")
    assert (outputs["unlucky"].finish_reason, outputs["unlucky"].new_token_ids) == (FinishReason.ERROR, [])
    assert outputs["running"].new_token_ids == outputs["beside"].new_token_ids == [7]

    arrive(prefill, decode, "again", 5)  # What was not read must not be found in the prefix cache.
    scheduled, outputs = decode.step()
    assert len(scheduled.kv_connector_metadata.reqs_to_recv["again"].local_block_ids[0]) == 3
    assert {name: each.new_token_ids for name, each in outputs.items()} == {
        name: [7] for name in ("running", "beside", "again")
    }
    for name in outputs:
        decode.abort(name)
    assert (decode.usage > 0) == (outcome == "hangs")  # Blocks that may yet be written get no new owner.


def test_a_failed_read_is_recomputed_where_that_is_asked_for_and_vllm_can(mori, fresh):
    prefill = listening(fresh("prefill", "one group"))
    decode = fresh("decode", "one group", policy="recompute").with_rank()
    arrive(prefill, decode, "a", 5)
    mori.outcomes = ["fails"]
    assert decode.step()[1] == {}
    assert decode.step()[0].num_scheduled_tokens == {"a": 40}


def test_a_prefill_worker_that_is_gone_fails_only_the_requests_that_it_held(mori, fresh):
    from vllm.v1.engine import FinishReason

    gone, alive = fresh("prefill", "sliding"), listening(fresh("prefill", "sliding"))
    decode = fresh("decode", "sliding").with_rank()
    arrive(gone, decode, "lost", 5)
    arrive(alive, decode, "served", 6)
    _, outputs = decode.step()
    assert outputs["lost"].finish_reason == FinishReason.ERROR
    assert outputs["served"].new_token_ids == [7]


HOLD_SECONDS = 60


@pytest.fixture
def clock(monkeypatch):
    """The wall clock, `ahead` by so many seconds."""
    clock, true_time = SimpleNamespace(ahead=0), time.time
    monkeypatch.setattr(time, "time", lambda: true_time() + clock.ahead)
    return clock


@EACH_LAYOUT
@pytest.mark.parametrize(
    ("prefills_clock", "in_transit", "queued", "is_read"),
    [(0, 10, 10, True), (0, 0, 55, False), (0, 55, 0, False), (3600, 0, 55, False), (3600, 0, 10, True)],
)
def test_kv_that_prefill_may_have_freed_is_not_read(
    mori, fresh, clock, layout, prefills_clock, in_transit, queued, is_read
):
    prefill, decode = listening(fresh("prefill", layout)), fresh("decode", layout).with_rank()
    clock.ahead = prefills_clock
    request = prefill.prefill("a")
    clock.ahead = in_transit
    decode.add(protocol.to_engine_request(request, "a", ENGINE))
    clock.ahead += queued
    scheduled, outputs = decode.step()
    assert (bool(mori.reads), scheduled.num_scheduled_tokens["a"] == 1) == (is_read, is_read)
    assert outputs["a"].new_token_ids == [7]


@EACH_LAYOUT
def test_a_read_that_ends_after_the_expiry_fails_its_request(mori, fresh, clock, layout):
    from vllm.v1.engine import FinishReason

    prefill, decode = listening(fresh("prefill", layout)), fresh("decode", layout).with_rank()
    arrive(prefill, decode, "late", 5)
    clock.ahead = HOLD_SECONDS / 2
    arrive(prefill, decode, "beside", 6)
    read = mori.batch_read

    def slow_read(*args):
        clock.ahead = HOLD_SECONDS
        return read(*args)

    mori.batch_read = slow_read
    _, outputs = decode.step()
    assert (outputs["late"].finish_reason, outputs["late"].new_token_ids) == (FinishReason.ERROR, [])
    assert outputs["beside"].new_token_ids == [7]


def test_prefill_holds_kv_for_as_long_as_its_hand_off_says(side, monkeypatch):
    from draftlane.engines.vllm.patches.moriio import EXPIRY

    prefill, began = side("prefill"), time.monotonic()
    monkeypatch.setattr(time, "monotonic", lambda: began)
    assert protocol.handoff_in(prefill.prefill("a"))[EXPIRY][1] == HOLD_SECONDS
    for seconds, is_held in ((HOLD_SECONDS - 1, True), (HOLD_SECONDS + 1, False)):
        monkeypatch.setattr(time, "monotonic", lambda seconds=seconds: began + seconds)
        prefill.step()
        assert (prefill.usage > 0) == is_held


def test_vllms_own_connector_loses_the_engine_to_a_failed_read_with_several_groups(mori, fresh):
    prefill, decode = listening(fresh("prefill", "sliding")), fresh("decode", "sliding", False).with_rank()
    arrive(prefill, decode, "a", 5)
    mori.outcomes = ["fails"]
    with pytest.raises(Exception, match=r"multiple KV cache groups|transfers? failed"):
        for _ in range(POLLS_TO_ARRIVE):
            decode.step()


def test_a_hybrid_model_takes_any_drafter(side):
    decode = Side(side("decode", "eagle3").config, recurrent=True)
    assert decode.decode("a", request_of(40)).num_scheduled_tokens == {"a": 40}
