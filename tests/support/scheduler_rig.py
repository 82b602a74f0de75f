"""vLLM's real scheduler classes, with the governor inside, against a scripted model runner."""

import asyncio
import os
from collections import deque
from unittest.mock import patch

import pytest

from draftlane.engines.vllm import environment
from draftlane.engines.vllm.driver.governor_client import GovernorClient
from draftlane.speculation.depth import DepthPolicy
from draftlane.speculation.methods import Method, Speculation
from tests.support.checkpoints import write_pair
from tests.support.vllm_objects import kv_cache_config, runner_output, with_stats

CEILING = 8
BLOCK = 16
BOTH = pytest.mark.parametrize("asynchronous", [False, True], ids=["sync", "async"])


@pytest.fixture(autouse=True)
def vllm_environment():
    with patch.dict(os.environ):
        environment.prepare({})
        yield


class Rig:
    """An engine core whose target counts upwards, and whose drafts are right for `good` positions."""

    def __init__(self, scheduler, client, asynchronous):
        self.scheduler, self.client, self.asynchronous = scheduler, client, asynchronous
        self.good = {}
        self.seconds = lambda output: 0.02 + 0.001 * output.total_num_scheduled_tokens
        self.outputs, self.stats = {}, None
        self._now = scheduler.clock()
        self._queue = deque()
        scheduler.clock = lambda: self._now

    def add(self, name, good, prompt=(0, 1, 2), max_tokens=20_000, cache_salt=None, adapter=None, **sampling):
        from vllm import SamplingParams
        from vllm.utils.hashing import sha256
        from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
        from vllm.v1.request import Request

        init_none_hash(sha256)
        self.good[name] = good
        params = SamplingParams(max_tokens=max_tokens, **sampling)
        hasher = get_request_block_hasher(BLOCK, sha256)
        keys = {"cache_salt": cache_salt, "lora_request": adapter}
        self.scheduler.add_request(Request(name, list(prompt), params, None, block_hasher=hasher, **keys))

    def step(self):
        """Schedules a step, and finishes it or, as vLLM does when steps overlap, the one before."""
        output = self.scheduler.schedule()
        self._queue.append(output)
        if len(self._queue) > self.asynchronous:
            self._finish(self._queue.popleft())
        return output

    def depths(self, steps):
        """What each request had verified in the last of so many steps."""
        *_, output = (self.step() for _ in range(steps))
        return {name: len(output.scheduled_spec_decode_tokens.get(name, ())) for name in self.good}

    async def set_policy(self, policy):
        self.client.set_policy(policy)
        await asyncio.sleep(0.01)

    def _finish(self, output):
        from vllm.v1.outputs import DraftTokenIds

        self._now += self.seconds(output)
        names = [name for name in output.num_scheduled_tokens if name in self.scheduler.requests]
        sampled = []
        for name in names:
            sampled.append(self._continuation(name, self._accepted(name, output) + 1))
        # As runner V2 of 0.35 counts them: its buffer is always full.
        verified = [len(output.scheduled_spec_decode_tokens.get(name, ())) for name in names]
        drafted = [self.scheduler.num_spec_tokens] * len(names)
        result = runner_output(
            names, sampled, num_drafted_tokens_per_req=drafted, num_verified_tokens_per_req=verified
        )
        for client in self.scheduler.update_from_output(output, result).values():
            self.outputs |= {each.request_id: each for each in client.outputs}
            self.stats = client.scheduler_stats or self.stats
        if not self.asynchronous:
            depth = output.num_spec_tokens_to_schedule
            drafts = [self._draft(name, depth) for name in names]
            self.scheduler.update_draft_token_ids(DraftTokenIds(list(names), drafts))

    def _accepted(self, name, output):
        draft = output.scheduled_spec_decode_tokens.get(name, ())
        if -1 in draft:
            return min(self.good[name], len(draft))
        right = self._continuation(name, len(draft))
        return next((index for index, token in enumerate(draft) if token != right[index]), len(draft))

    def _continuation(self, name, count):
        request = self.scheduler.requests.get(name)
        return list(range(request.num_tokens, request.num_tokens + count)) if request else []

    def _draft(self, name, depth):
        right = self._continuation(name, min(depth, self.good[name]))
        return right + [0] * (depth - len(right))


@pytest.fixture
async def rig(tmp_path_factory):
    clients = []

    async def build(
        method, asynchronous=False, policy=None, options=None, adjust=None, ngram=None, stats=False, **flags
    ):
        from vllm import EngineArgs
        from vllm.v1.structured_output import StructuredOutputManager

        folder = tmp_path_factory.mktemp("rig")
        pair = write_pair(method, folder)
        speculation = Speculation(Method(method), pair.drafter, CEILING, 3, options or {}, ngram)
        client = GovernorClient(speculation, policy or DepthPolicy(), folder)
        clients.append(client)
        args = EngineArgs(pair.target, dtype="float32", block_size=BLOCK, skip_tokenizer_init=True, **flags)
        client.configure(args)
        await client.start()
        config = args.create_engine_config()
        config.scheduler_config.async_scheduling = asynchronous  # A CPU never turns it on.
        config.model_config.max_model_len = 100_000
        config.cache_config.num_gpu_blocks = blocks = 20_000
        if adjust:
            adjust(config)
        scheduler = config.scheduler_config.get_scheduler_cls()(
            vllm_config=config,
            kv_cache_config=kv_cache_config(blocks, BLOCK),
            structured_output_manager=StructuredOutputManager(config),
            block_size=BLOCK,
            **(with_stats() if stats else {}),
        )
        clients.append(scheduler._channel)
        await asyncio.sleep(0.01)
        return Rig(scheduler, client, asynchronous)

    yield build
    for each in clients:
        each.close()


def with_full_graphs(config):
    from vllm.config import CUDAGraphMode

    config.compilation_config.cudagraph_mode = CUDAGraphMode.FULL_AND_PIECEWISE
