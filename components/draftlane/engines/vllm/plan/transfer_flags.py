"""The flags and defaults that make a worker one side of a KV transfer."""

import json
import math
import os
from collections.abc import Callable
from dataclasses import replace

from draftlane.engines.vllm.plan.context import CheckContext
from draftlane.errors import UsageError
from draftlane.planning.args import EngineArgs
from draftlane.planning.flags import Flag, Flags
from draftlane.planning.kv_format import Connector, Role

FLAG = "kv-transfer-config"
OFFLOADING = "OffloadingConnector"
OFFLOADING_OPTIONS = "offloading"
"""Beside another connector, its options go under this key of `kv_connector_extra_config`."""
STATE_LAYOUT = "VLLM_SSM_CONV_STATE_LAYOUT"
FP8_KV_MODELS = ("deepseek_v4", "deepseek_v41")
"""On ROCm these have one attention backend, their own, and it takes no other KV type."""
_KV_ROLES = {Role.PREFILL: "kv_producer", Role.DECODE: "kv_consumer"}


def with_transfer_config(flags: Flags, role: Role, connector: Connector | None) -> Flags:
    """The operator's own `--kv-transfer-config` adds to ours, but may not contradict the role."""
    given = flags.mapping(FLAG)
    if role is Role.AGG:
        return flags
    config = {"kv_connector": (connector or Connector.NIXL).value, "kv_role": _KV_ROLES[role]} | given
    allowed = [connector] if connector else list(Connector)
    if config["kv_connector"] not in allowed:
        raise UsageError(f"--{FLAG} names {config['kv_connector']}; choose with --connector nixl|moriio")
    if config["kv_role"] not in (_KV_ROLES[role], "kv_both"):
        raise UsageError(f"--{FLAG} has kv_role {config['kv_role']}, and --role is {role}; drop kv_role")
    config["kv_role"] = _KV_ROLES[role]
    extra = config.setdefault("kv_connector_extra_config", {})
    if not isinstance(extra, dict):
        raise UsageError(f"kv_connector_extra_config in --{FLAG} is {extra!r}; give a JSON object")
    if config["kv_connector"] == Connector.MORIIO:
        extra.setdefault("read_mode", True)
    else:
        config.setdefault("kv_load_failure_policy", "recompute")  # A lost prefill worker costs only time.
    return flags.without(FLAG) + Flags((Flag.of(FLAG, json.dumps(config)),))


def offloads_natively(flags: Flags) -> bool:
    """`--kv-offloading-size` stands for `OffloadingConnector`, and not for one of vLLM's other two."""
    is_simple = os.environ.get("VLLM_USE_SIMPLE_KV_OFFLOAD", "0") != "0"
    is_native = flags.text("kv-offloading-backend") in (None, "native") and not is_simple
    return is_native and "kv-offloading-size" in flags


def refuse_lost_offloading(args: EngineArgs) -> None:
    """Even with `--skip-check`, since vLLM would start without the disk, or without the transfer."""
    flags = args.engine_flags
    size = flags.number("kv-offloading-size")
    if size is None and args.kv_offloading_dir:
        raise UsageError("KV reaches --kv-offloading-dir through the host's memory; add --kv-offloading-size")
    if size is None:
        return
    if not 0 < size < math.inf:
        raise UsageError(f"--kv-offloading-size is {size:g}; give a number of GiB above 0, or drop it")
    if not offloads_natively(flags) and (args.role is not Role.AGG or args.kv_offloading_dir):
        raise UsageError(
            "only native offloading goes with --role or --kv-offloading-dir; "
            "drop --kv-offloading-backend, and unset VLLM_USE_SIMPLE_KV_OFFLOAD"
        )


def is_disaggregated(flags: Flags) -> bool:
    return flags.mapping(FLAG).get("kv_role") in _KV_ROLES.values()


def transfer_env(context: CheckContext) -> dict[str, str]:
    """Some connectors move a recurrent state in the DS layout only. A model without one ignores it."""
    may_have_state = context.served.is_hybrid or not context.served.config
    needing = [Connector.MORIIO] if context.vllm.nixl_takes_any_state_layout else list(Connector)
    if may_have_state and context.flags.mapping(FLAG).get("kv_connector") in needing:
        return {STATE_LAYOUT: "DS"}
    return {}


def with_pairable_defaults(context: CheckContext) -> CheckContext:
    """On ROCm, the settings under which an MI300X and an MI355X write the same KV."""
    if not (context.hardware.is_rocm and is_disaggregated(context.flags)):
        return context
    if context.served.model_type in FP8_KV_MODELS:  # So its prefill and decode need the same chip.
        context = context.with_default_flags("--kv-cache-dtype", "fp8")
    else:
        dtype, backend = _cache_dtype(context), _backend(context.served.get)
        context = context.with_default_flags("--kv-cache-dtype", dtype, "--attention-backend", backend)
    speculation, source = context.speculation, context.draft_source
    if speculation and source and source.model_type not in FP8_KV_MODELS:
        options = {"attention_backend": _backend(source.get), **speculation.options}
        speculation = replace(speculation, options=options)
    return replace(context, speculation=speculation)


def _cache_dtype(context: CheckContext) -> str:
    """Spelt out, because "auto" becomes FP8 for some checkpoints, and the two chips differ in FP8."""
    dtype = context.flags.text("dtype") or "auto"
    if dtype == "auto":
        dtype = str(context.served.get("dtype") or context.served.get("torch_dtype"))
    elif dtype in ("float32", "float") and "kv-cache-dtype" not in context.flags:
        raise UsageError(
            f"--dtype is {dtype}, and the KV cache would have 16 bits; "
            "use bfloat16, or add --kv-cache-dtype auto"
        )
    return "float16" if dtype in ("float16", "half") else "bfloat16"


def _backend(config: Callable[[str], object]) -> str:
    """Each runs on both chips and allows a connector, which the default, ROCM_ATTN, does not."""
    if config("index_topk"):
        return "ROCM_AITER_MLA_SPARSE"
    return "ROCM_AITER_MLA" if config("kv_lora_rank") else "TRITON_ATTN"
