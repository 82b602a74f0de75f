"""What a launch's lane was called before a new default renamed it, so that its policy can follow. Pure."""

from dataclasses import replace

from draftlane.cluster.lane_identity import LaneIdentity
from draftlane.engines.base import EngineInfo
from draftlane.engines.vllm.plan.capabilities import RELEASES, Build
from draftlane.planning.config import EngineConfig
from draftlane.planning.speculative_args import SpeculativeArgs
from draftlane.speculation.methods import Method


def former_names(identity: LaneIdentity, plan: EngineConfig, engine: EngineInfo) -> list[str]:
    """Its names on this vLLM and each earlier one, then those with the first release's defaults."""
    present = RELEASES.index(Build(engine.version, is_for_cpu=False).capabilities)
    earlier = [
        _on_engine(identity, f"vllm {release.version}.0", block_size)
        for release in reversed(RELEASES[: present + 1])
        for block_size in (engine.block_size, *engine.former_block_sizes)
    ]
    refitted = [
        _with_context(each, length, plan.drafter_context)
        for length in _neighbouring_contexts(plan, engine)
        for each in earlier
    ]
    released = [_with_former_defaults(each, plan, engine) for each in earlier]
    names = dict.fromkeys(each.name for each in (*earlier, *refitted, *released))
    return [name for name in names if name != identity.name]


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


def _with_former_defaults(identity: LaneIdentity, plan: EngineConfig, engine: EngineInfo) -> LaneIdentity:
    whole_context = plan.full_context or engine.target_context
    if plan.former_drafter is not None:
        identity = _with_drafter(identity, plan.former_drafter, plan.hardware.is_rocm)
        return _with_context(identity, whole_context, None)
    return _with_context(identity, whole_context, plan.drafter_context)


def _with_context(identity: LaneIdentity, length: int, drafter_limit: int | None) -> LaneIdentity:
    kv = identity.kv and replace(identity.kv, context_length=length)
    return replace(identity, context_length=min(length, drafter_limit or length), kv=kv)


def _with_drafter(identity: LaneIdentity, former: SpeculativeArgs, is_rocm: bool) -> LaneIdentity:
    """Without a recipe, `auto` chose native MTP, n-gram or nothing. None has a checkpoint of its own."""
    method = former.method.value if isinstance(former.method, Method) else None
    is_mtp = former.method is Method.MTP
    kv = identity.kv and replace(
        identity.kv,
        drafter=method if is_mtp else None,
        drafter_revision=None,
        drafter_kv_cache_dtype=None,
        drafter_attention_backend=identity.kv.attention_backend if is_mtp and is_rocm else None,
    )
    return replace(identity, method=method, drafter=None, drafter_revision=None, kv=kv)
