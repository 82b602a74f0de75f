"""Everything that one component says to another.

Receivers ignore fields that they do not know. Any other change needs a new `NAMESPACE_PREFIX`.
"""

import hashlib
from collections.abc import Iterable, Mapping
from enum import StrEnum
from typing import Any, Self

from pydantic import BaseModel, ConfigDict

from draftlane import __version__
from draftlane.cluster.health import Health
from draftlane.cluster.inputs import ImageSupport
from draftlane.cluster.latency import LatencyModel
from draftlane.cluster.request_stats import RequestStats
from draftlane.cluster.sizing import Work
from draftlane.cluster.status import EngineSetup
from draftlane.planning.adapters import Adapter
from draftlane.planning.kv_format import KvFormat
from draftlane.speculation.depth import DepthPolicy, GovernorState
from draftlane.speculation.stats import SpecDecodeStats

Json = Mapping[str, Any]

NAMESPACE_PREFIX = "v3-draftlane"
"""It begins every NATS subject and lane's namespace, and so keeps apart releases that cannot work together.
Dynamo finds namespaces by their beginning, so no release's prefix may begin with another's."""

ALL_REPORTS = f"{NAMESPACE_PREFIX}.reports.*"
PREFILL_REPORTS = f"{NAMESPACE_PREFIX}.prefill"
PICKS = f"{NAMESPACE_PREFIX}.picks"
ROUTED = f"{NAMESPACE_PREFIX}.routed"
COMPONENTS = f"{NAMESPACE_PREFIX}.components"
REPORT_SECONDS = 0.5

CONTEXT_EXCEEDED = "This model's maximum context length is"
"""How a worker's refusal of an over-long request begins. The pipeline passes on only an error's text."""
QUEUE_FULL = "The worker's queue is at --max-num-queued-reqs or --max-num-queued-tokens. Try again shortly."

OPEN_ENDED = 2**20
"""The `max_tokens` that stands for none, so that there is always one for the pipeline to count down."""

STANDBY_TAINT = "draftlane-standby"
"""Marks the decode workers among a lane's prefill workers. Requests ask the pipeline to avoid them."""
AVOID_STANDBYS = {"preferred_taints": {STANDBY_TAINT: -10.0}}

PROMPT_TOKENS = "prompt_token_ids"
"""In the `engine_data` of the first chunk, for a prompt with images: its tokens, with theirs in place."""
PROMPT_LOGPROBS = "prompt_logprobs"
"""Their key in the `engine_data` of a first chunk. They begin with the prompt's second token."""
REPETITION = "repetition"
"""vLLM's finish reason for `repetition_detection`. Dynamo has none, so it is a key in `engine_data`."""
CRASHED = "crashed"
"""In the `engine_data` of a worker's last message: its id, if its engine died while it ran the request."""

OPT_OUT = "speculation.enabled"
"""Among the fields that a lane refuses, it stands for a request that wants no drafts."""

_ANNOTATION = "draftlane:"


class Message(BaseModel):
    model_config = ConfigDict(frozen=True)

    def encode(self) -> bytes:
        return self.model_dump_json().encode()


class Lane(Message):
    """The workers of one model that can stand in for each other."""

    model: str
    name: str
    method: str | None = None
    """None for a plain lane."""
    drafter: str | None = None
    context_length: int
    refuses: frozenset[str] = frozenset()
    """Request fields that this lane cannot honour."""
    undrafted: frozenset[str] = frozenset()
    """Those that it honours only without drafts."""
    uses_prediction: bool = False
    sets_own_depth: bool = False
    """Its engine is not vLLM, so it has no governor and follows no depth policy."""
    weight: float | None = None
    """The share of requests that policy gives it. None: it competes on speed."""
    kv: KvFormat | None = None
    """Set where its workers are decode workers."""
    aliases: tuple[str, ...] = ()
    """More names for `model`."""
    adapters: tuple[Adapter, ...] = ()
    images: ImageSupport | None = None
    """None if it takes none."""
    api_flags: tuple[str, ...] = ()
    """For vLLM's API server in the frontend, as the worker was given them."""
    model_flags: tuple[str, ...] = ()
    """For that server too: the parsers in vLLM's spelling, and the engine flags that its renderer reads."""

    @property
    def model_names(self) -> tuple[str, ...]:
        """All that a client may ask for."""
        return (self.model, *self.aliases, *(adapter.name for adapter in self.adapters))

    def adapter(self, model_name: str) -> Adapter | None:
        return next((adapter for adapter in self.adapters if adapter.name == model_name), None)

    @property
    def address(self) -> str:
        """The model name under which the pipeline knows this lane."""
        return f"{self.model}@{self.name}"

    @property
    def namespace(self) -> str:
        """Each lane has its own, so that Dynamo never migrates or pairs across lanes."""
        return f"{NAMESPACE_PREFIX}-{hashlib.sha256(self.address.encode()).hexdigest()[:16]}"

    @property
    def subject(self) -> str:
        """Where its workers report."""
        return ALL_REPORTS.replace("*", self.namespace)


class EngineStats(Message):
    """An engine's load now, and its totals since it started."""

    running: int = 0
    waiting: int = 0
    backlog: int = 0
    """The worker's part of the requests that wait in frontends."""
    kv_usage: float = 0.0
    """The share of the KV cache in use, 0 to 1."""
    prompt_tokens: int = 0
    cached_prompt_tokens: int = 0
    transferred_prompt_tokens: int = 0
    generated_tokens: int = 0
    drafts: int = 0
    """The decode steps that verified a draft."""
    spec_decode: SpecDecodeStats = SpecDecodeStats()
    governor: GovernorState | None = None
    preemptions: int | None = None
    requests: RequestStats | None = None
    """Added by the worker, which times them."""

    @property
    def queued(self) -> int:
        return self.waiting + self.backlog

    @property
    def first_positions(self) -> tuple[int, int]:
        """Drafts, and those that began right. A fused draft would hide a model drafter that has broken."""
        if self.governor and self.governor.chains:
            return self.governor.chains
        return self.drafts, sum(self.spec_decode.accepted_at[:1])


class Announcement(Message):
    """Frontends and routers publish it on `COMPONENTS`."""

    role: str
    host: str
    version: str


class Heartbeat(Message):
    """Every worker publishes one each `REPORT_SECONDS`."""

    worker: str
    lease: int = 0
    """In etcd. It changes when the worker has to register again."""
    version: str = __version__
    engine: str
    engine_version: str = ""
    host: str = ""
    stats: EngineStats = EngineStats()
    work: Work = Work()
    leaving: bool = False


class WorkerReport(Heartbeat):
    """From an aggregated or decode worker."""

    lane: Lane
    max_depth: int = 0
    """The depth that the engine was built for."""
    max_batch_size: int = 1
    limits_its_queue: bool = False
    """It refuses a request that would wait too long, so frontends hold none back for it."""
    policy: DepthPolicy = DepthPolicy()
    latency: LatencyModel = LatencyModel()
    health: Health = Health()
    setup: EngineSetup | None = None
    identity: dict[str, str] = {}
    """What a worker must share with this one to join its lane."""
    settings: dict[str, str] = {}
    """What it should share too. A difference gets a warning."""

    @property
    def subject(self) -> str:
        return self.lane.subject


class PrefillReport(Heartbeat):
    model: str
    kv: KvFormat
    lanes: tuple[str, ...] = ()
    """The decode lanes that it has joined."""

    @property
    def subject(self) -> str:
        return PREFILL_REPORTS

    def serves(self, lane: Lane) -> bool:
        return self.model == lane.model and lane.name in self.lanes


class RoutingFeatures(Message):
    """What routing knows about a request. It holds nothing of the prompt."""

    model: str
    lane: str | None = None
    drafts: bool = True
    fields: frozenset[str] = frozenset()
    """Those of the request's fields that some lanes refuse."""
    has_prediction: bool = False
    images: int = 0
    kind: str = ""
    max_tokens: int | None = None
    conversation: int | None = None
    """A digest of its opening turns."""
    continues: bool = False
    """It is a later turn of that conversation."""


class PickRequest(Message):
    """Sent on `PICKS`, and answered with a `Pick`."""

    features: RoutingFeatures
    candidates: tuple[Lane, ...]
    """The eligible lanes that the asking frontend can reach."""


class Reason(StrEnum):
    ONLY = "only-lane"
    OPTED_OUT = "opted-out"
    CONVERSATION = "conversation"
    WEIGHT = "weight"
    PREDICTION = "prediction"
    MEASURING = "measuring"
    FASTEST = "fastest"
    IDLEST = "idlest"
    ROOM = "room"
    RETRY = "retry"


class Pick(Message):
    lanes: tuple[str, ...]
    """Lane names, the chosen one first. The later ones are for retries."""
    reason: Reason
    seconds: dict[str, float] = {}
    """The expected time to finish, for each lane that has been timed."""


class Routed(Message):
    """Published on `ROUTED` by the frontend, so that all routers know of each other's picks."""

    features: RoutingFeatures
    lane: str


class RequestOptions(Message):
    """What the pipeline would drop on the way to the worker. It travels as a Dynamo annotation."""

    drafts: bool | None = None
    report: bool = False
    kind: str = ""
    max_tokens: int | None = None
    """As the pipeline got it. It lowers that on a migration, which is a worker's only sign of one."""
    thinking_budget: int | None = None
    logit_bias: dict[int, float] | None = None
    bad_words: list[str] | None = None
    sampling: dict[str, Any] = {}
    """Those of vLLM's `SamplingParams` that have no other place."""
    priority: int = 0
    adapter: str | None = None
    count_only: bool = False
    """The worker answers with `PROMPT_TOKENS`, and generates nothing."""
    prediction: str = ""
    memory_tenant: str | None = None
    """Whose n-gram memory the request reads and adds to. Without one, it has none."""
    request_id: str = ""
    """Its `X-Request-Id`. A worker logs it, and answers with a `WorkerTrace`."""
    trace_headers: dict[str, str] | None = None

    def to_annotation(self) -> str:
        return _ANNOTATION + self.model_dump_json(exclude_defaults=True)

    @classmethod
    def from_annotations(cls, annotations: Iterable[str]) -> Self:
        for annotation in annotations:
            if annotation.startswith(_ANNOTATION):
                return cls.model_validate_json(annotation.removeprefix(_ANNOTATION))
        return cls()


class RequestReport(Message):
    """What speculation did for one request. It travels as the `engine_data` of a choice's last chunk."""

    spec_decode: SpecDecodeStats
    transferred_prompt_tokens: int = 0
    accepted_prediction_tokens: int = 0
    rejected_prediction_tokens: int = 0

    @classmethod
    def from_engine_data(cls, engine_data: Json) -> Self | None:
        return cls.model_validate(engine_data) if "spec_decode" in engine_data else None


class WorkerTrace(Message):
    """One stream so far. It travels in the `engine_data` of the first chunk, and of each choice's last."""

    worker: str
    stream: str
    """Dynamo's id for it, which a migration keeps."""
    prompt_tokens: int = 0
    cached_prompt_tokens: int = 0
    generated_tokens: int = 0
    resumed_tokens: int = 0
    """Those of them that came before a migration."""
    steps: int = 0
    accepted: int = 0
    """This and `steps` cover the choices that have ended."""
    queue_seconds: float | None = None
    decode_seconds: float = 0.0
    """Since the first token."""

    def to_engine_data(self) -> dict[str, Any]:
        return {"trace": self.model_dump()}

    @classmethod
    def from_engine_data(cls, engine_data: Json) -> Self | None:
        return cls.model_validate(engine_data["trace"]) if "trace" in engine_data else None
