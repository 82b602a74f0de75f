"""Do the models fit the devices, and can this platform run the method?"""

import math

from draftlane.engines.vllm.plan import memory, parallelism
from draftlane.engines.vllm.plan.context import CheckContext
from draftlane.planning.checkpoints.checkpoint import Checkpoint
from draftlane.planning.finding import Findings, error, note, warning
from draftlane.planning.hardware import GIB, Hardware, format_size
from draftlane.planning.kv_format import Connector
from draftlane.speculation.methods import Method

_MEAN_ROCM_ATTN = ("AUTO", "ROCM_ATTN")


def heads_divide(context: CheckContext) -> Findings:
    models = context.models
    size = context.tensor_parallel
    for model in models:
        if not _shards(model, size):
            valid = [n for n in range(1, 17) if all(_shards(each, n) for each in models)]
            yield error(
                "num_attention_heads" if model is models[0] else "drafter's num_attention_heads",
                f"{model.name} has {model.heads} heads and {model.kv_heads} KV heads, which do not split "
                f"over --tensor-parallel-size {size}",
                f"the sizes that work are {', '.join(map(str, valid))}",
            )


def _shards(model: Checkpoint, size: int) -> bool:
    """Query heads must split evenly. KV heads must too, or be copied evenly."""
    heads, kv_heads = model.heads or size, model.kv_heads or size
    return heads % size == 0 and (kv_heads % size == 0 or size % kv_heads == 0)


def draft_tensor_parallel(context: CheckContext) -> Findings:
    asked, size = context.options.get("draft_tensor_parallel_size"), context.tensor_parallel
    if context.draft_source and asked == 1 and size > 1:
        problem = f"it is 1, and --tensor-parallel-size is {size}"
        yield warning("draft_tensor_parallel_size", problem, "vLLM does not heed that, so leave it out")


def enough_devices(context: CheckContext) -> Findings:
    sizes = parallelism.local_parallelism(context.flags)
    needed, visible = math.prod(sizes.values()), context.devices.count
    if visible and needed > visible:
        problem = f"{parallelism.describe(sizes)} takes {needed} GPUs, and this worker sees {visible}"
        yield error(next(iter(sizes)), problem, "lower it, or make more GPUs visible")


def enough_memory(context: CheckContext) -> Findings:
    weights, device = memory.weights_per_device(context), context.devices.memory
    if not weights or not device or memory.offloads_weights(context):
        return
    problem = f"the weights take about {weights / GIB:.1f} GiB"
    if context.hardware is Hardware.CPU:
        usable, fix = float(device), "use a smaller or a quantised model"
    else:
        usable = device * memory.share_of_gpu(context)
        problem += " on each GPU"
        fix = "raise --tensor-parallel-size or --gpu-memory-utilization, or use a quantised model"
    if weights > device:
        yield error("memory", f"{problem}, and there are {device / GIB:.1f}", fix)
    elif weights > 0.9 * usable:
        problem += f", of {usable / GIB:.1f} that vLLM may use, which leaves little or no KV cache"
        yield warning("memory", problem, fix)


def context_fits(context: CheckContext) -> Findings:
    """For a length that the operator chose. vLLM would find this out only after it has loaded the weights."""
    asked, room = context.requested_max_model_len, memory.room_for_kv(context)
    if context.hardware is Hardware.CPU or not (asked and room and memory.is_kv_exact(context)):
        return
    needed = asked * (memory.kv_bytes_per_gpu_token(context) or 0)
    if needed > room:
        yield error(
            "--max-model-len",
            f"{asked:,} tokens take {format_size(needed)} of KV cache on each GPU, "
            f"and at most {format_size(room)} is left for it",
            "lower it, or leave it out and the context is fitted to the card",
        )


def model_runner(context: CheckContext) -> Findings:
    """vLLM picks the runner that the drafter needs where it can, which a CPU or the operator may prevent."""
    variable = "VLLM_USE_V2_MODEL_RUNNER"
    feature = _v2_only_feature(context)
    if feature is None or context.uses_runner_v2:
        return
    problem = f"{feature} needs Model Runner V2"
    if context.env.get(variable):
        yield error(variable, f"{problem}, and {variable} is 0", "unset it")
    elif not context.software.has_cpu_triton:
        fix = "use a GPU, or another method, such as eagle3"
        yield error("--speculate", f"{problem}, which on a CPU needs Triton's CPU backend", fix)
    else:
        yield error("--speculative-config", f"{problem}, which lacks {context.v1_only_feature}", "drop one")


def pipeline_stages(context: CheckContext) -> Findings:
    """V1 builds the drafter on the last stage only, and then looks for it on each."""
    if context.speculation and context.pipeline_parallel > 1 and not context.uses_runner_v2:
        problem = "Model Runner V1 cannot speculate with pipeline parallelism"
        yield error("--pipeline-parallel-size", problem, "use tensor parallelism, or --speculate off")


def _v2_only_feature(context: CheckContext) -> str | None:
    if context.method is Method.DSPARK:
        return "DSpark"
    if context.options.get("enable_adaptive_verification"):
        return "adaptive verification"
    if context.method is Method.DFLASH and context.head:
        kinds = set(context.head.strings("layer_types"))
        if "sliding_attention" in kinds and len(kinds) > 1:
            return "a DFlash drafter with both sliding and full attention"
        if context.head.architecture in ("DFlash2DraftModel", "LiLiCorrDraftModel"):
            return "a DFlash drafter with a candidate head"
    return None


def connector_is_installed(context: CheckContext) -> Findings:
    """Says nothing in a check for another machine's GPUs, which will have other packages."""
    connector = context.flags.mapping("kv-transfer-config").get("kv_connector")
    if context.hardware.is_rocm:
        package = {Connector.NIXL.value: "nixl_rocm", Connector.MORIIO.value: "mori"}.get(str(connector))
        fix = "run in vLLM's ROCm image, which has it (`./container/build.sh`)"
    else:
        package = "nixl" if connector == Connector.NIXL else None
        fix = "run `bash dev/setup.sh` in a checkout, or `pip install nixl`"
    if context.devices.are_local and package in context.software.missing:
        yield error("--connector", f"{connector} needs the package {package}, which is not installed", fix)


def rocm_draft_attention(context: CheckContext) -> Findings:
    """ROCM_ATTN is vLLM's default, but a connector rules it out, and latent attention has other backends."""
    head = context.aux_head
    if (
        not (context.hardware.is_rocm and head)
        or head.get("kv_lora_rank")
        or "kv-transfer-config" in context.flags
    ):
        return
    on_target = (context.flags.text("attention-backend") or "auto").upper()
    on_drafter = str(context.options.get("attention_backend") or "auto").upper()
    if on_drafter == "AUTO" and context.method is Method.EAGLE3:
        on_drafter = on_target
    if on_drafter in _MEAN_ROCM_ATTN:
        problem = "the drafter runs on ROCM_ATTN, where some are reported to lose acceptance in batches"
        fix = "`draftlane selftest` measures that; if this one does, give it TRITON_ATTN"
        yield note("attention_backend", problem, fix)
    elif on_target in _MEAN_ROCM_ATTN and not context.served.get("kv_lora_rank"):
        problem = f"beside a drafter on {on_drafter}, a target on ROCM_ATTN loses its native kernel"
        yield note(
            "attention_backend", problem, "leave it out, unless the drafter loses acceptance in batches"
        )


def cpu_block_drafter(context: CheckContext) -> Findings:
    layers = context.head.layers if context.head and context.drafts_blocks else None
    if context.hardware is Hardware.CPU and layers and layers > 1:
        yield warning(
            "num_hidden_layers",
            f"the drafter has {layers} layers, and on a CPU vLLM applies the first one's key norm to all",
            "answers stay right, but expect fewer accepted drafts than on a GPU",
        )
