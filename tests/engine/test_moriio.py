"""The MoRI-IO hand-off between two of vLLM's real schedulers, each with its real scheduler-side connector.

The model runners are scripted. What moves the bytes needs an AMD GPU, so this checks what it is told to move.
"""

import asyncio
import json
from dataclasses import replace
from pathlib import Path
from unittest.mock import AsyncMock

import pytest

from draftlane.engines.base import EngineInfo, InvalidRequest
from draftlane.worker.dynamo import protocol
from tests.support.checkpoints import write_pair
from tests.support.kv_sides import arguments_of, plan, vllm_environment  # noqa: F401

BLOCK, BLOCKS, WINDOW, EOS = 16, 64, 32, 2
ENGINE = EngineInfo(Path(), context_length=512, block_size=BLOCK, kv_blocks=BLOCKS, max_batch_size=8)
AROUND_A_BLOCKS_END = range(3 * BLOCK - 9, 3 * BLOCK + 2)


class Side:
    def __init__(self, config, window=None):
        import torch
        from vllm.v1.core.sched.scheduler import Scheduler
        from vllm.v1.kv_cache_interface import (
            FullAttentionSpec,
            KVCacheConfig,
            KVCacheGroupSpec,
            SlidingWindowSpec,
        )
        from vllm.v1.structured_output import StructuredOutputManager

        shape = {"block_size": BLOCK, "num_kv_heads": 1, "head_size": 1, "dtype": torch.bfloat16}
        groups = [KVCacheGroupSpec(["full"], FullAttentionSpec(**shape))]
        if window:
            groups.append(KVCacheGroupSpec(["sliding"], SlidingWindowSpec(**shape, sliding_window=window)))
        self.config = config
        self.scheduler = Scheduler(
            vllm_config=config,
            kv_cache_config=KVCacheConfig(BLOCKS, [], groups),
            structured_output_manager=StructuredOutputManager(config),
            block_size=BLOCK,
        )

    def add(self, generation):
        from draftlane.engines.vllm import convert

        params = convert.sampling_params(generation, vocab_size=1000)
        params.update_from_generation_config({}, EOS)
        self.submit(generation.id, generation.prompt, params)

    def submit(self, name, prompt, params):
        from vllm.v1.request import Request

        self.scheduler.add_request(Request(name, list(prompt), params, None))

    def step(self, token=7, released=None):
        """Returns what was scheduled, and the outputs by request."""
        from vllm.v1.outputs import KVConnectorOutput, ModelRunnerOutput

        scheduled = self.scheduler.schedule()
        names = list(scheduled.num_scheduled_tokens)
        result = ModelRunnerOutput(
            names,
            {name: index for index, name in enumerate(names)},
            [[token] for _ in names],
            kv_connector_output=KVConnectorOutput(finished_sending=released),
        )
        clients = self.scheduler.update_from_output(scheduled, result).values()
        return scheduled, {each.request_id: each for client in clients for each in client.outputs}

    def prefill(self, name, length, first_token=7):
        """The request as the pipeline passes it on to a decode worker."""
        request = request_of(length)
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
            flags += f" --block-size {BLOCK} --no-enable-prefix-caching --skip-tokenizer-init --enforce-eager"
            speculate = pair.speculate if method == "eagle3" else method
            planned = plan(pair.target, "--speculate", speculate, *flags.split())
            config = arguments_of(planned, folder).create_engine_config()
            config.cache_config.num_gpu_blocks = BLOCKS
            configs[key] = config, config.kv_transfer_config
        config, ours = configs[key]
        config.kv_transfer_config = ours if patched else replace(ours, kv_connector_module_path=None)
        return Side(config, window)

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


@pytest.mark.parametrize(("patched", "recomputed"), [(True, 41), (False, 2)], ids=["ours", "vllms"])
def test_a_preempted_request_is_recomputed_only_with_our_connector(side, patched, recomputed):
    decode = side("decode", patched=patched)
    decode.decode("a", side("prefill").prefill("a", 40))
    decode.scheduler.reset_prefix_cache(reset_running_requests=True)
    scheduled, _ = decode.step()
    assert scheduled.num_scheduled_tokens == {"a": recomputed}
    assert scheduled.kv_connector_metadata.reqs_to_recv == {}


def test_vllms_own_connector_shifts_a_sliding_window_by_the_drafters_lookahead(side):
    prefill, decode = (side(role, window=WINDOW, patched=False) for role in ("prefill", "decode"))
    remote, local = read_positions(prefill, decode, 3 * BLOCK - 1)
    assert (remote[1], local[1]) == ([0, 1, 2], [1, 2, 3])


def test_vllms_own_connector_fails_on_a_deep_lookup_drafter(side):
    prefill, decode = (side(role, "ngram", 32, patched=False) for role in ("prefill", "decode"))
    with pytest.raises(ValueError, match="beyond the allowed local tail"):
        read_positions(prefill, decode, BLOCK)


def test_vllms_own_reader_skips_a_prompt_that_nobody_sent_so_we_refuse_it(side):
    from draftlane.engines.vllm.transfer import kv_format

    decode = side("decode", patched=False)
    scheduled = decode.decode("a", request_of(40))
    assert scheduled.scheduled_new_reqs[0].num_computed_tokens == 39
    assert scheduled.kv_connector_metadata.reqs_to_recv == {}

    planned = plan(decode.config.model_config.model, "--speculate", "off")
    with pytest.raises(InvalidRequest, match="cannot prefill"):
        protocol.to_engine_request(
            request_of(40), "a", replace(ENGINE, kv=kv_format(planned, decode.config, BLOCK))
        )
