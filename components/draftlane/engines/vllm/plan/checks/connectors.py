"""Does the KV connector go with the hardware, the model and the drafter?"""

import math

from draftlane.engines.vllm.plan.context import CheckContext
from draftlane.engines.vllm.plan.transfer_flags import (
    FLAG,
    OFFLOADING_OPTIONS,
    STATE_LAYOUT,
    offloads_natively,
    transfer_env,
)
from draftlane.planning.finding import Findings, error, note
from draftlane.planning.hardware import Hardware
from draftlane.planning.kv_format import Connector
from draftlane.speculation.methods import Method

_MORIIO = Connector.MORIIO
_MORIIO_TIMEOUTS = ("transfer_timeout", "defer_timeout", "recv_abort_timeout")
_ONE_CACHE = "disable-hybrid-kv-cache-manager"


def _connector(context: CheckContext) -> object:
    return context.flags.mapping(FLAG).get("kv_connector")


def suits_hardware(context: CheckContext) -> Findings:
    connector = _connector(context)
    if connector == _MORIIO and not context.hardware.is_rocm:
        problem = f"{_MORIIO} is for AMD GPUs, and the hardware is {context.hardware}"
        yield error("kv_connector", problem, "use --connector nixl")
    if connector and (context.flags.text("attention-backend") or "").upper() == "ROCM_ATTN":
        problem = f"ROCM_ATTN lays out KV in a way that {connector} cannot transfer"
        yield error("--attention-backend", problem, "use TRITON_ATTN or ROCM_AITER_UNIFIED_ATTN")


def state_layout(context: CheckContext) -> Findings:
    needed, given = transfer_env(context).get(STATE_LAYOUT), context.env.get(STATE_LAYOUT)
    if needed and context.served.is_hybrid and given not in (None, needed):
        problem = f"it is {given!r}, and {_connector(context)} transfers a recurrent state only as {needed}"
        yield error(STATE_LAYOUT, problem, "unset it")


def moriio_suits_settings(context: CheckContext) -> Findings:
    if _connector(context) != _MORIIO:
        return
    extra = context.flags.mapping(FLAG).get("kv_connector_extra_config")
    extra = extra if isinstance(extra, dict) else {}
    if str(extra.get("read_mode")).lower().strip() not in ("true", "1"):
        problem = f"in WRITE mode {_MORIIO} needs the decode worker to be chosen before prefill starts"
        yield error("read_mode", problem, "set it to true in kv_connector_extra_config")
    if str(extra.get("backend", "rdma")).lower() not in ("rdma", "xgmi"):
        problem = f"{_MORIIO} has no backend {extra['backend']!r}"
        yield error("backend", problem, "use rdma between nodes, or xgmi within one")
    for name in _MORIIO_TIMEOUTS:
        if name in extra and not _is_duration(extra[name]):
            yield error(name, f"{_MORIIO} cannot wait for {extra[name]!r} seconds", "give a number above 0")

    # A rank listens on the first port plus its data-parallel and tensor-parallel numbers.
    if context.pipeline_parallel > 1:
        problem = f"{_MORIIO} does not tell pipeline stages apart, and there are {context.pipeline_parallel}"
        yield error("--pipeline-parallel-size", problem, "use tensor parallelism, or --connector nixl")
    if context.data_parallel > 1 and context.tensor_parallel > 1:
        problem = f"with tensor parallelism as well, {_MORIIO} gives several ranks the same port"
        yield error("--data-parallel-size", problem, "run a worker per replica, or use --connector nixl")


def _is_duration(value: object) -> bool:
    try:
        return 0 < float(str(value)) < math.inf
    except ValueError:
        return False


def moriio_suits_model(context: CheckContext) -> Findings:
    if _connector(context) != _MORIIO or context.served.is_hybrid:
        return
    if context.served.get("attention_chunk_size") and _has_cache_groups(context):
        problem = f"{_MORIIO} cannot transfer the separate cache of layers with chunked attention"
        yield error("attention_chunk_size", problem, f"add --{_ONE_CACHE}, or use --connector nixl")


def _has_cache_groups(context: CheckContext) -> bool:
    """Whether vLLM keeps chunked attention in a cache of its own, which it does not beside a draft head."""
    allowed = context.env.get("VLLM_ALLOW_CHUNKED_LOCAL_ATTN_WITH_HYBRID_KV_CACHE") != "0"
    has_head = context.draft_source is not None and context.method is not Method.DRAFT
    return allowed and not has_head and not context.flags.switch(_ONE_CACHE)


def can_offload(context: CheckContext) -> Findings:
    if not offloads_natively(context.flags):
        return
    config = context.flags.mapping(FLAG)
    extra = config.get("kv_connector_extra_config") or {}
    if context.hardware is Hardware.CPU and "spec_module_path" not in extra.get(OFFLOADING_OPTIONS, extra):
        problem = "vLLM offloads only from a GPU, and a CPU's cache is in the host's memory already"
        yield error("--kv-offloading-size", problem, "drop it, and raise --kv-cache-memory-bytes")
    if _connector(context) == _MORIIO and config.get("kv_role") == "kv_consumer":
        problem = f"with {_MORIIO} every prompt comes from a prefill worker, so nothing would be loaded again"
        yield error(
            "--kv-offloading-size", problem, "give it only to prefill workers, or use --connector nixl"
        )


def same_drafter_on_both_sides(context: CheckContext) -> Findings:
    if context.draft_source and context.flags.mapping(FLAG).get("kv_role") in ("kv_producer", "kv_consumer"):
        problem = f"the KV cache of the {context.method} drafter travels with the target's"
        yield note("kv_role", problem, "give prefill and decode workers the same --speculate")
