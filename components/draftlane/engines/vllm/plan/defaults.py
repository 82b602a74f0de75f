"""Default flags and environment: the recipe's, and the hardware's. What the operator sets always wins."""

import math
from dataclasses import replace

from draftlane.engines.vllm.plan.context import CheckContext
from draftlane.engines.vllm.plan.memory import context_surely_fits, kv_bytes_per_token, weights_per_device
from draftlane.engines.vllm.plan.transfer_flags import with_pairable_defaults
from draftlane.planning.hardware import GIB, MIB, Hardware
from draftlane.planning.recipes import Recipe, Target, default_env

_ASK_FOR_IMAGES = (
    "allowed-local-media-path",
    "allowed-media-domains",
    "limit-mm-per-prompt",
    "mm-encoder-tp-mode",
    "mm-processor-kwargs",
)
_CPU_CACHE_TOKENS = 32_768
"""About 32 ordinary conversations at once, which is more than a CPU decodes at a useful speed."""
_CPU_SPARE_TOKENS = 1024
"""Beyond one full context: vLLM keeps a block for itself, rounds up to blocks, and adds draft slots."""


def with_defaults(context: CheckContext, published: Target | None, recipe: Recipe | None) -> CheckContext:
    context = replace(context, env=default_env(context.hardware, published) | dict(context.env))
    if published:
        context = _with_recipe(context, published, recipe)
    context = with_pairable_defaults(context)
    if context.hardware is Hardware.CPU:
        return _with_cpu_defaults(_with_cpu_precision(context))
    return _with_fitted_context(context)


def _with_fitted_context(context: CheckContext) -> CheckContext:
    """Only vLLM's profiling run knows what is left for KV. A context that fits stays whole under `auto`."""
    if "max-model-len" in context.flags or context_surely_fits(context):
        return context
    return replace(context.with_default_flags("--max-model-len", "auto"), fits_context=True)


def _with_recipe(context: CheckContext, published: Target, recipe: Recipe | None) -> CheckContext:
    defaults = list(published.flags)
    if recipe:
        defaults += recipe.flags
    if any(name in context.flags for name in _ASK_FOR_IMAGES):
        defaults = [flag for flag in defaults if flag != "--language-model-only"]
    tensor_parallel = _tensor_parallel(context, published)
    if tensor_parallel > 1:
        defaults += ["--tensor-parallel-size", str(tensor_parallel)]
    context, speculation = context.with_default_flags(*defaults), context.speculation
    if context.hardware.is_rocm:
        context = context.with_default_flags(*published.rocm_flags)
        if recipe and speculation:
            options = dict(recipe.rocm_options)
            if recipe.rocm_attention:
                context = context.with_default_flags("--attention-backend", recipe.rocm_attention)
                options["attention_backend"] = recipe.rocm_attention
            speculation = replace(speculation, options=options | dict(speculation.options))
    return replace(context, speculation=speculation)


def _tensor_parallel(context: CheckContext, published: Target) -> int:
    """The published size, halved until it fits the devices that this worker can see."""
    if context.hardware is Hardware.CPU:
        return 1
    size = published.tensor_parallel
    replicas = context.pipeline_parallel * context.data_parallel
    while size > 1 and context.devices.count and size * replicas > context.devices.count:
        size //= 2
    return size


def _with_cpu_precision(context: CheckContext) -> CheckContext:
    """Emulated bfloat16 makes every token of a step cost as much as the first, so no draft or batch pays."""
    if context.devices.has_bfloat16 or context.target.quantization or "quantization" in context.flags:
        return context
    widened = context.with_default_flags("--dtype", "float32")
    weights = weights_per_device(widened)
    return widened if weights and weights <= (context.devices.memory or 0) // 3 else context


def _with_cpu_defaults(context: CheckContext) -> CheckContext:
    """Left alone, vLLM compiles for minutes and takes nearly all memory, so that no second worker fits."""
    defaults = []
    if not any(name in context.flags for name in ("compilation-config", "optimization-level")):
        defaults.append("--enforce-eager")
    # vLLM ignores the share once it has a size, so an operator's share rules out our size.
    if "gpu-memory-utilization" not in context.flags:
        defaults += ["--gpu-memory-utilization", "0.1"]
        if "kv-cache-memory-bytes" not in context.flags and not context.env.get("VLLM_CPU_KVCACHE_SPACE"):
            defaults += _cpu_cache_flags(context)
    return context.with_default_flags(*defaults)


def _cpu_cache_flags(context: CheckContext) -> list[str]:
    """Room for one full context, and for more within an eighth of memory.

    A context that would take over a quarter of memory is shortened, unless the operator chose it.
    """
    memory = context.devices.memory or 16 * GIB
    per_token, length = kv_bytes_per_token(context), context.max_model_len
    if per_token is None or length is None:
        return ["--kv-cache-memory-bytes", f"{memory // 8 // MIB}M"]
    flags = []
    fitting = max(1024, (memory // 4 // per_token - _CPU_SPARE_TOKENS) // 1024 * 1024)
    if context.requested_max_model_len is None and length > fitting:
        length = fitting
        flags = ["--max-model-len", str(length)]
    roomy = min(_CPU_CACHE_TOKENS * per_token, memory // 8)
    size = max((length + _CPU_SPARE_TOKENS) * per_token, roomy, 128 * MIB)
    return [*flags, "--kv-cache-memory-bytes", f"{math.ceil(size / MIB)}M"]
