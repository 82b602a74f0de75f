"""Estimates of what weights and KV cache take, in bytes."""

from draftlane.engines.vllm.context import CheckContext
from draftlane.planning.checkpoints import mtp
from draftlane.planning.checkpoints.checkpoint import Checkpoint
from draftlane.planning.hardware import Hardware
from draftlane.speculation.methods import Method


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
