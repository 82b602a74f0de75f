"""Policy is stored under a lane's name. This knows each way in which an upgrade has renamed a lane."""

import logging
from dataclasses import replace

from draftlane.cluster.lane_identity import LaneIdentity
from draftlane.cluster.policy import LanePolicy, PolicyStore
from draftlane.engines.base import EngineInfo
from draftlane.engines.vllm.plan.capabilities import RELEASES, V0_32, Build
from draftlane.planning.config import EngineConfig
from draftlane.speculation.methods import Method
from draftlane.worker.registration import ModelRegistration

log = logging.getLogger(__name__)

_DRAFTERS_NEW_IN_0_2 = (
    "Inferact/Kimi-K3-DSpark",
    "Inferact/MiniMax-M3-EAGLE3",
    "RedHatAI/Llama-3.1-8B-Instruct-speculator.eagle3",
    "google/gemma-4-12B-it-assistant",
    "google/gemma-4-E2B-it-assistant",
    "google/gemma-4-E4B-it-assistant",
    "lightseekorg/kimi-k2.6-eagle3-mla",
    "nvidia/gpt-oss-120b-Eagle3-v3",
    "poolside/Laguna-S-2.1-DFlash",
    "poolside/Laguna-XS-2.1-DFlash",
)
_HAD_ITS_RECIPE_IN_0_1 = "minimax-m3-mxfp8"
"""Its drafter is among those above because of another target."""


async def former_policy(store: PolicyStore, model: ModelRegistration) -> LanePolicy | None:
    """What a lane that has no policy yet starts with."""
    lane = model.lane()
    if (await store.get(lane)).is_stored:
        return None
    for name in former_names(model):
        record = await store.get(lane.model_copy(update={"name": name}))
        if record.is_stored:
            log.info("Lane %s was called %s before, and starts with its policy", lane.name, name)
            return record
    return None


def former_names(model: ModelRegistration) -> list[str]:
    """The latest first. A lane that the operator named has none."""
    if model.config.lane is not None:
        return []
    identity, plan, engine = model.identity, model.plan, model.engine
    on_engines = _on_earlier_engines(identity, engine)
    refitted = [
        _with_context(each, length, plan.drafter_context)
        for length in _neighbouring_contexts(plan, engine)
        for each in on_engines
    ]
    in_0_3 = [*on_engines, *refitted]
    in_0_2 = [_in_0_2(each) for each in in_0_3]
    in_0_1 = [former for each in on_engines for former in _in_0_1(_in_0_2(each), plan, engine)]
    names = dict.fromkeys(each.name for each in (*in_0_3, *in_0_2, *in_0_1))
    return [name for name in names if name != identity.name]


def former_block_sizes(block_size: int) -> range:
    """vLLM 0.32 rounded a hybrid model's block up to a multiple of 16, and later releases round to 64.

    Blocks of 64 tokens or fewer are those of other models, whose operators chose them.
    """
    return range(block_size - 16, max(block_size - 64, 64), -16)


def _on_earlier_engines(identity: LaneIdentity, engine: EngineInfo) -> list[LaneIdentity]:
    """On this vLLM too."""
    present = Build(engine.version, is_for_cpu=False).capabilities
    block_sizes = [engine.block_size]
    if present is not V0_32:
        block_sizes += former_block_sizes(engine.block_size)
    return [
        _on_engine(identity, f"vllm {release.version}.0", block_size)
        for release in reversed(RELEASES[: RELEASES.index(present) + 1])
        for block_size in block_sizes
    ]


def _on_engine(identity: LaneIdentity, engine: str, block_size: int) -> LaneIdentity:
    """Only a split lane's name has the version in it, because KV cannot pass between two."""
    kv = identity.kv
    if kv is not None and kv.engine.startswith("vllm "):
        kv = replace(kv, engine=engine, block_size=block_size)
    return replace(identity, block_size=block_size, kv=kv)


def _neighbouring_contexts(plan: EngineConfig, engine: EngineInfo) -> list[int]:
    """Another vLLM leaves a little more or less memory for KV, which can move a fitted context's name."""
    if plan.full_context is None:
        return []
    nominal = plan.nominal_context(engine.target_context)
    return [plan.nominal_context(nominal - 1), min(2 * nominal, plan.full_context)]


def _in_0_2(identity: LaneIdentity) -> LaneIdentity:
    parser = "pythonic" if identity.tool_call_parser == "llama4_pythonic" else identity.tool_call_parser
    return replace(identity, tool_call_parser=parser, model_flags=())


def _in_0_1(identity: LaneIdentity, plan: EngineConfig, engine: EngineInfo) -> list[LaneIdentity]:
    """That release never shortened a context, and its `auto` knew fewer recipes."""
    whole_context = plan.full_context or engine.target_context
    has_new_recipe = (
        identity.drafter in _DRAFTERS_NEW_IN_0_2 and _HAD_ITS_RECIPE_IN_0_1 not in plan.model.lower()
    )
    if not (has_new_recipe and plan.auto_candidates):
        return [_with_context(identity, whole_context, plan.drafter_context)]
    methods: list[str | None] = [
        each.value for each in (Method.MTP, Method.NGRAM) if each in plan.auto_candidates
    ]
    if Method.NGRAM not in methods:  # A hybrid model, which got no drafter unless it had MTP.
        methods.append(None)
    identity = _with_context(identity, whole_context, None)
    return [_with_drafter(identity, method, plan.hardware.is_rocm) for method in methods]


def _with_context(identity: LaneIdentity, length: int, drafter_limit: int | None) -> LaneIdentity:
    kv = identity.kv and replace(identity.kv, context_length=length)
    return replace(identity, context_length=min(length, drafter_limit or length), kv=kv)


def _with_drafter(identity: LaneIdentity, method: str | None, is_rocm: bool) -> LaneIdentity:
    """For one that has no checkpoint of its own."""
    is_mtp = method == Method.MTP
    kv = identity.kv and replace(
        identity.kv,
        drafter=method if is_mtp else None,
        drafter_revision=None,
        drafter_kv_cache_dtype=None,
        drafter_attention_backend=identity.kv.attention_backend if is_mtp and is_rocm else None,
    )
    return replace(identity, method=method, drafter=None, drafter_revision=None, kv=kv)
