"""Can vLLM host Draftlane's n-gram drafter, alone or beside a model drafter?"""

from collections.abc import Callable, Iterator

from draftlane.engines.vllm.command_line.speculative_config import SUFFIX_MEMORY_KEYS
from draftlane.engines.vllm.plan.context import CheckContext
from draftlane.planning.checkpoints import mtp
from draftlane.planning.finding import Findings, note
from draftlane.speculation.methods import Method

_FIXED_CEILINGS = ("deepseek_v", "parse", "qwen3_omni")
_NEEDS_DEFAULT = {
    "pipeline-parallel-size": ("1", "pipeline parallelism"),
    "data-parallel-size": ("1", "data parallelism"),
    "prefill-context-parallel-size": ("1", "prefill context parallelism"),
    "worker-cls": ("auto", "--worker-cls"),
}
"""Drafts are made in one process, and reach the model runner through a worker class of ours."""


def engine_obstacles(setting: Callable[[str], object], is_hybrid: bool) -> Iterator[str]:
    """`setting` gives the value of a flag by its name, or None."""
    for name, (default, obstacle) in _NEEDS_DEFAULT.items():
        if str(setting(name) or default) != default:
            yield obstacle
    if is_hybrid:  # vLLM's Mamba kernels take a draft for one of the configured length.
        yield "a target with recurrent layers"


def hosting_obstacles(context: CheckContext) -> Iterator[str]:
    return engine_obstacles(context.flags.text, context.served.is_hybrid)


def mixing_obstacles(context: CheckContext) -> Iterator[str]:
    """Under each of these, replacing the model's draft would change the answers, or could not be done."""
    options = context.options
    # The sampler would judge our tokens by the probabilities that the model drafter gave to its own.
    if options.get("draft_sample_method") == "probabilistic":
        yield "draft_sample_method probabilistic"
    rejection = options.get("rejection_sample_method", "standard")
    if rejection != "standard":
        yield f"rejection_sample_method {rejection}"
    for key in ("enable_adaptive_verification", "num_speculative_tokens_per_batch_size"):
        if options.get(key):
            yield key
    yield from hosting_obstacles(context)
    yield from (f"--{name}" for name in ("scheduler-cls", "watermark-config") if name in context.flags)
    if context.method and not context.method.is_checked:
        yield f"the method {context.method}"
    if context.method is Method.MTP and context.draft_source and mtp.modules(context.draft_source) > 1:
        yield "several MTP layers"


def takes_deeper_drafts(context: CheckContext) -> bool:
    """Kernels for latent attention, and a few heads, are made for the model drafter's own length."""
    target = context.served
    return not (target.get("kv_lora_rank") or target.model_type.startswith(_FIXED_CEILINGS))


def falls_back(context: CheckContext) -> Findings:
    if context.ngram_obstacle and context.method is not Method.NGRAM:
        problem = f"n-gram drafts cannot be fused with the model's under {context.ngram_obstacle}"
        yield note("--mix-ngram", problem, "the model drafts alone, and `prediction` is not used")
    elif context.ngram_obstacle:
        problem = f"Draftlane's n-gram drafter cannot run with {context.ngram_obstacle}, so vLLM's own does"
        yield note("ngram", problem, "that one remembers no earlier answers, and does not use `prediction`")


def suffix_remembers(context: CheckContext) -> bool:
    return context.method is Method.SUFFIX and 0 not in map(context.options.get, SUFFIX_MEMORY_KEYS)


def suffix_ignores_salt(context: CheckContext) -> Findings:
    if suffix_remembers(context):
        problem = "vLLM's suffix decoding ignores it, so one tenant's text can be drafted for another"
        yield note("cache_salt", problem, "to keep tenants apart, use --speculate ngram")
    elif context.method is Method.SUFFIX:
        problem = "suffix decoding remembers no earlier answers, since it cannot keep tenants apart"
        yield note(
            "--share-memory", problem, "use --speculate ngram, or let all share with --share-memory all"
        )
