"""Do the flags and the keys of the speculative config exist, and go with the method?"""

from pathlib import Path

from draftlane.engines.vllm.command_line.flag_problems import flag_problems
from draftlane.engines.vllm.command_line.flag_table import table_of
from draftlane.engines.vllm.plan.context import CheckContext
from draftlane.planning import recipes
from draftlane.planning.finding import Findings, error, note, warning
from draftlane.planning.hardware import Hardware
from draftlane.speculation.methods import Method

_IGNORED_ELSEWHERE = {"prompt_lookup_": Method.NGRAM, "suffix_decoding_": Method.SUFFIX}
_DROP_OR_PLAIN = "drop it, or use --speculate off"
_WITHOUT_ROUTES = {
    "enable-elastic-ep": "/scale_elastic_ep",
    "enable-mm-embeds": "requests with embeddings",
    "enable-prompt-embeds": "requests with embeddings",
    "enable-return-routed-experts": "`routed_experts`",
    "enable-sleep-mode": "/sleep and /wake_up",
    "profiler-config": "/start_profile",
    "weight-transfer-config": "the routes that update weights",
}
_LOSSY_SAMPLERS = {
    "synthetic": ("accepts drafts at random", "use it for timing only"),
    "fly": ("accepts some drafts that the target rejects", "measure what that does to quality"),
}
_FIXED_LENGTH_BACKENDS = ("ROCM_AITER_FA", "ROCM_AITER_MLA")


def flags_are_valid(context: CheckContext) -> Findings:
    is_exact = context.software.unknown_version is None
    yield from flag_problems(context.flags, table_of(context.vllm.version), is_exact)


def flags_take_effect(context: CheckContext) -> Findings:
    """Those that vLLM takes, and whose place Draftlane needs or whose routes it does not serve."""
    flags = context.flags
    if context.speculation and context.hardware is Hardware.CPU and "worker-extension-cls" in flags:
        yield error("--worker-extension-cls", "speculation on a CPU needs Draftlane's", _DROP_OR_PLAIN)
    if context.speculation and "scheduler-cls" in flags:
        yield warning("--scheduler-cls", "the governor's scheduler runs in its place", _DROP_OR_PLAIN)
    for name, unserved in _WITHOUT_ROUTES.items():
        if flags.switch(name):
            yield warning(f"--{name}", f"the frontend does not serve {unserved}", "drop it")


def plugins_exist(context: CheckContext) -> Findings:
    """vLLM only logs that it could not load one, and fails later for want of the parser."""
    for name in ("tool-parser-plugin", "reasoning-parser-plugin"):
        plugin = context.flags.text(name) if context.flags.has_value(name) else None
        if plugin and plugin.endswith(".py") and not Path(plugin).is_file():
            yield error(f"--{name}", f"there is no file {plugin}", "check the path")


def logits_processors(context: CheckContext) -> Findings:
    if context.speculation and "logits-processors" in context.flags and not context.uses_runner_v2:
        yield error(
            "--logits-processors", "model runner V1 cannot run them while speculating", _DROP_OR_PLAIN
        )


def belong_to_method(context: CheckContext) -> Findings:
    for key in context.options:
        for prefix, owner in _IGNORED_ELSEWHERE.items():
            if key.startswith(prefix) and owner is not context.method:
                yield warning(key, f"it is for {owner}, and {context.method} ignores it", "leave it out")


def stays_lossless(context: CheckContext) -> Findings:
    sampler = context.options.get("rejection_sample_method")
    if sampler in _LOSSY_SAMPLERS:
        habit, fix = _LOSSY_SAMPLERS[sampler]
        problem = f"{sampler} {habit}, so the answers are not the model's"
        yield warning("rejection_sample_method", problem, fix)


def withheld_from_recipe(context: CheckContext) -> Findings:
    """What a published run used, and Draftlane leaves for the operator to decide."""
    published = recipes.find(context.target.name)
    if published is None:
        return
    if published.lossy and context.hardware.is_rocm:
        problem = f"the published speed-up was measured with {' and '.join(published.lossy)}"
        yield note("recipe", problem, "that changes answers, so it is off unless you set it")
    if published.runs_remote_code and not context.flags.switch("trust-remote-code"):
        problem = f"{context.target.name} was published with it, to run Python from the model's repository"
        yield warning("--trust-remote-code", problem, "pass it if you trust that code")


def recipe_turns_images_off(context: CheckContext) -> Findings:
    published = recipes.find(context.target.name)
    if (
        published
        and "--language-model-only" in published.flags
        and context.flags.switch("language-model-only")
    ):
        problem = f"the recipe for {context.target.name} turns them off, which leaves more memory for KV"
        yield note("images", problem, "to take images, add --no-language-model-only")


def async_scheduling(context: CheckContext) -> Findings:
    if context.method is None or not context.flags.switch("async-scheduling"):
        return
    if not (context.method.has_weights or context.vllm.lookups_on_device):
        problem = f"{context.method} drafts from the last token, and so needs the synchronous scheduler"
        yield error("--async-scheduling", problem, "leave it out")


def adaptive_verification(context: CheckContext) -> Findings:
    """Some of these vLLM refuses only after the weights have loaded."""
    if not context.options.get("enable_adaptive_verification"):
        return
    target, backend = context.served, (context.flags.text("attention-backend") or "").upper()
    has_indexer = target.get("index_topk") or target.model_type == "deepseek_v41"
    is_kimi_on_cuda = target.model_type == "kimi_k3" and context.hardware is Hardware.CUDA
    obstacles = {
        "a CPU": context.hardware is Hardware.CPU,
        "--enforce-eager": context.flags.switch("enforce-eager"),
        "LoRA": context.flags.switch("enable-lora"),
        "pipeline parallelism": context.pipeline_parallel > 1,
        "a hybrid model": target.is_hybrid and not is_kimi_on_cuda,
        backend: backend in _FIXED_LENGTH_BACKENDS,
        f"{target.model_type}'s sparse attention on {context.hardware}": (
            context.hardware.is_rocm and has_indexer and target.model_type != "deepseek_v4"
        ),
    }
    if found := [name for name, applies in obstacles.items() if applies]:
        problem = f"vLLM does not support it with {', or with '.join(found)}"
        yield error(
            "enable_adaptive_verification", problem, "leave it out, and the governor adapts the depth"
        )
