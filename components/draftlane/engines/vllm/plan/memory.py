"""Estimates of what weights and KV cache take, in bytes."""

from draftlane.engines.vllm.plan.context import CheckContext
from draftlane.planning.checkpoints import mtp
from draftlane.planning.checkpoints.checkpoint import Checkpoint
from draftlane.planning.hardware import GIB, Hardware
from draftlane.speculation.methods import Method

_DEFAULT_MEMORY_SHARE = 0.92
_GENEROUS_OVERHEAD = 12 * GIB
"""For activations, graphs and the runtime on a GPU. Too high a guess costs nothing, as vLLM then measures."""
_FULL_ATTENTION_TYPES = ("llama", "mistral", "mixtral", "qwen2", "qwen3", "qwen3_moe")
_CHANGE_THE_KV_SIZE = ("decode-context-parallel-size", "num-gpu-blocks-override", "quantization")


def weights_per_device(context: CheckContext) -> int | None:
    """For target and drafter, spread evenly. None where the target's tensors are not known."""
    if not context.target.tensors:
        return None
    unused = () if context.draft_source is context.target else mtp.mtp_tensors(context.target)
    width = _dtype_bytes(context)
    is_quantised_on_load = "quantization" in context.flags and context.target.quantization is None
    total = sum(
        tensor.loaded_size(1 if is_quantised_on_load else width)
        for name, tensor in context.target.tensors.items()
        if name not in unused
    )
    if context.drafter and context.drafter.tensors:
        total += sum(tensor.loaded_size(width) for tensor in context.drafter.tensors.values())
    if context.hardware is Hardware.CPU:
        return total
    devices = context.tensor_parallel * context.pipeline_parallel
    if _has_experts(context):
        devices *= context.data_parallel
    return total // devices


def kv_bytes_per_token(context: CheckContext) -> int | None:
    """An upper bound: it counts sliding-window and recurrent layers as full attention."""
    target = _kv_elements(context.served, context.served.layers)
    if target is None:
        return None
    drafter = None
    if context.drafter:
        drafter = _kv_elements(context.drafter, context.drafter.layers)
    elif context.method in (Method.MTP, Method.DSPARK):
        drafter = _kv_elements(context.target, mtp.modules(context.target))
    return (target + (drafter or 0)) * _dtype_bytes(context)


def kv_bytes_per_gpu_token(context: CheckContext) -> int | None:
    """The same bound, for one GPU of several. Each holds a whole latent cache, or at least one KV head."""
    total = kv_bytes_per_token(context)
    if total is None:
        return None
    heads = 1 if context.served.get("kv_lora_rank") else context.served.kv_heads or 1
    if (context.flags.text("kv-cache-dtype") or "").startswith("fp8"):
        total //= _dtype_bytes(context)
    return total // (min(heads, context.tensor_parallel) * context.pipeline_parallel)


def is_kv_exact(context: CheckContext) -> bool:
    """Every layer attends to the whole context, and no setting that the estimate ignores is in use."""
    target, flags = context.served, context.flags
    has_window = target.get("sliding_window") and target.get("use_sliding_window") is not False
    is_adjusted = offloads_weights(context) or any(flag.name in _CHANGE_THE_KV_SIZE for flag in flags)
    has_usual_dtype = flags.text("kv-cache-dtype") in (None, "auto", "bfloat16", "float16", "fp8")
    is_plain = target.model_type in _FULL_ATTENTION_TYPES and not (has_window or target.quantization)
    return is_plain and has_usual_dtype and not is_adjusted and not context.drafts_blocks


def offloads_weights(context: CheckContext) -> bool:
    return any("offload" in flag.name and not flag.name.startswith("kv-") for flag in context.flags)


def share_of_gpu(context: CheckContext) -> float:
    return context.flags.number("gpu-memory-utilization") or _DEFAULT_MEMORY_SHARE


def room_for_kv(context: CheckContext) -> int | None:
    """The most that a GPU can have left for its KV cache, if nothing but the weights takes any."""
    fixed, weights = context.flags.count("kv-cache-memory-bytes"), weights_per_device(context)
    if fixed or not (weights and context.devices.memory):
        return fixed
    return max(0, int(context.devices.memory * share_of_gpu(context)) - weights)


def context_surely_fits(context: CheckContext) -> bool:
    room, per_token = room_for_kv(context), kv_bytes_per_gpu_token(context)
    if context.devices.may_have_less or not (room and per_token and context.max_model_len):
        return False
    return context.max_model_len * per_token + _GENEROUS_OVERHEAD <= room


def _kv_elements(model: Checkpoint, layers: int | None) -> int | None:
    if not (layers and model.heads and model.kv_heads and model.hidden_size):
        return None
    if latent := model.integer("kv_lora_rank"):
        return layers * (latent + (model.integer("qk_rope_head_dim") or 0))
    head = model.integer("head_dim") or model.hidden_size // model.heads
    return layers * 2 * model.kv_heads * max(head, model.integer("global_head_dim") or 0)


def _dtype_bytes(context: CheckContext) -> int:
    """Left to itself, vLLM serves even a float32 checkpoint in 16 bits."""
    return 4 if context.flags.text("dtype") in ("float32", "float") else 2


def _has_experts(context: CheckContext) -> bool:
    """Data-parallel ranks split a model's experts between them, and copy a dense model."""
    return any(context.target.get(key) for key in ("num_experts", "num_local_experts", "n_routed_experts"))
