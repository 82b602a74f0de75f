"""The seam between the worker and whatever runs the model."""

import logging
from collections.abc import AsyncGenerator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from draftlane.cluster.inputs import ImageSupport, taints
from draftlane.cluster.messages import EngineStats
from draftlane.cluster.status import EngineSetup
from draftlane.planning.adapters import Adapter
from draftlane.planning.args import EngineArgs
from draftlane.planning.config import EngineConfig, PreflightResult
from draftlane.planning.finding import Severity, raise_errors
from draftlane.planning.kv_format import KvFormat
from draftlane.speculation.depth import DepthPolicy
from draftlane.speculation.stats import SpecDecodeStats

log = logging.getLogger(__name__)


class InvalidRequest(Exception):
    """The request is at fault. The client gets this message with a 400."""


class CannotResume(Exception):
    """A stream has moved here, and this engine cannot go on exactly under the option that is named."""


class EngineDeadError(Exception):
    """The engine has died. Another worker can take the request over."""


@dataclass(frozen=True)
class EngineInfo:
    """What is known only once the model has loaded."""

    tokenizer_folder: Path
    context_length: int
    block_size: int
    kv_blocks: int
    max_batch_size: int
    version: str = ""
    weights: str = ""
    """What tells two loads of one model apart: revision, precision and quantisation."""
    target_context_length: int | None = None
    """What `context_length` would be without a drafter. None if the engine does not say."""
    can_limit_thinking: bool = False
    uses_prediction: bool = False
    """Its drafter reads a request's `prediction`."""
    sampling_defaults: Mapping[str, Any] = field(default_factory=dict)
    """From the model's generation config."""
    max_tokens_cap: int | None = None
    """The operator's limit on an answer's length, whatever the request asks."""
    refuses: frozenset[str] = frozenset()
    """Sampling options that the engine rejects as configured."""
    undrafted: frozenset[str] = frozenset()
    """Sampling options that it honours only in a request that gets no drafts."""
    kv_events: str | None = None
    """The ZeroMQ address on which the engine announces cached blocks, if it does."""
    relays_kv_events: bool = False
    """The events come from an upstream worker instead."""
    hashes_token_pairs: bool = False
    sets_own_depth: bool = False
    """It has no governor, and follows no depth policy."""
    kv: KvFormat | None = None
    """Set for prefill and decode workers."""
    adapters: tuple[Adapter, ...] = ()
    images: ImageSupport | None = None
    setup: EngineSetup | None = None

    @property
    def taints(self) -> set[str]:
        return taints(self.adapters, self.images)

    @property
    def target_context(self) -> int:
        """What it would serve if no drafter shortened the context."""
        return self.target_context_length or self.context_length


@dataclass(frozen=True)
class ImagePrompt:
    tokens: list[int]
    """With as many for each image as the model gives it."""
    inputs: Mapping[str, Any]
    """The images as the engine has processed them."""


@dataclass(frozen=True)
class EngineRequest:
    id: str
    prompt: list[int]
    sampling: Mapping[str, Any]
    """Under the names of vLLM's `SamplingParams`, with defaults applied. It always has `max_tokens`.

    That and `min_tokens` count the whole answer, with the part that is `resumed`.
    """
    drafts: bool = True
    report: bool = False
    structure: Mapping[str, Any] | None = None
    """Structured output: `json`, `regex`, `choice`, `grammar` or `structural_tag`."""
    reasoning: Mapping[str, Any] = field(default_factory=dict)
    """What the chat template says of the model's thinking, which structured output must wait for."""
    cache_salt: str | None = None
    memory_tenant: str | None = None
    """Whose earlier answers it may be drafted from, and adds to. None is nobody's."""
    adapter: str | None = None
    images: ImagePrompt | None = None
    """`prompt` begins with its tokens."""
    priority: int = 0
    kind: str = ""
    log_id: str = ""
    """The client's `X-Request-Id`. Unlike `id`, it need not be unique."""
    trace_headers: Mapping[str, str] | None = None
    resumed: int = 0
    """How many tokens at the end of `prompt` are the answer so far, from a worker that was lost."""
    prediction: Sequence[int] = ()
    """Text that the answer is expected to resemble. It can change the drafts, and never the answer."""
    remote_prefill_seconds: float = 0.0
    keep_kv: bool = False
    """On a prefill worker: hold the KV until it is fetched, and put a `handoff` on the last output."""
    handoff: Mapping[str, Any] | None = None
    """On a decode worker: what the prefill worker's engine said."""

    @property
    def answer_so_far(self) -> list[int]:
        return self.prompt[len(self.prompt) - self.resumed :]


@dataclass(frozen=True, slots=True)
class Logprob:
    token_id: int
    token: str
    logprob: float
    rank: int


@dataclass(slots=True)
class EngineOutput:
    """The new tokens of one choice."""

    index: int
    tokens: Sequence[int]
    logprobs: Sequence[Sequence[Logprob]] | None = None
    """For each token, if logprobs were asked for: the likeliest tokens, the chosen one among them."""
    prompt_logprobs: Sequence[Sequence[Logprob]] | None = None
    """Likewise for the prompt, from its second token on. On a first output, if they were asked for."""
    cached_prompt_tokens: int = 0
    transferred_tokens: int = 0
    queue_seconds: float | None = None
    """From arriving in the engine to being scheduled. None if the engine does not say."""
    prefill_seconds: float = 0.0
    """On the last output: from being scheduled to the first token, so without the time in the queue."""
    handoff: Mapping[str, Any] | None = None
    finish_reason: str | None = None
    spec_decode: SpecDecodeStats | None = None
    """Set on the last output. The engine ends a choice at a stop string, or this would come too late."""
    steps: int = 1
    """How many of the engine's steps made these tokens. Under load it merges several."""


class Engine(Protocol):
    name: str

    async def start(self) -> EngineInfo: ...

    def generate(self, request: EngineRequest) -> AsyncGenerator[EngineOutput, None]:
        """Raises `InvalidRequest` or `CannotResume` before any output, or `EngineDeadError`.

        Closing frees what it holds.
        """

    async def read_images(self, prompt: list[int], urls: Sequence[str]) -> ImagePrompt:
        """`prompt` has a placeholder for each of these `data:` URLs. It needs `EngineInfo.images`."""

    async def abort(self, request_id: str) -> None:
        """End a request from outside, even one that is still queued. An unknown id is no error."""

    async def decline(self, request_id: str, handoff: Mapping[str, Any]) -> None:
        """Tell the prefill worker that this KV will not be fetched."""

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """Safe in any thread, and releases the GIL."""

    def set_policy(self, policy: DepthPolicy) -> None: ...

    def report(self) -> EngineStats:
        """Raises `DraftlaneError` once the engine has died or frozen."""

    async def stop(self) -> None:
        """Safe after a failed start, and when called again."""


class Backend(Protocol):
    """A kind of engine. Planning and checking load no weights, and do not import the engine's package."""

    def check(self, args: EngineArgs) -> PreflightResult:
        """Resolve `auto` and every default, and check the result unless `args.skip_check`.

        It raises `DraftlaneError` only where there is no config to report on.
        """

    def plan(self, args: EngineArgs) -> EngineConfig:
        """`check` for a launch: warnings and notes go to the log, and errors are raised."""
        result = self.check(args)
        for finding in result.findings:
            if finding.severity is Severity.WARNING:
                log.warning("%s", finding)
            elif finding.severity is Severity.NOTE:
                log.info("%s", finding)
        raise_errors(result.findings)
        return result.config

    def create_engine(self, config: EngineConfig) -> Engine:
        """The weights load in `Engine.start`."""
