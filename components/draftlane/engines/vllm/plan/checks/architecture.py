"""Does the method suit the kinds of model that it is given?"""

import re

from draftlane.engines.vllm.plan.checks import drafter_class
from draftlane.engines.vllm.plan.context import CheckContext
from draftlane.planning.checkpoints import drafters
from draftlane.planning.checkpoints.checkpoint import Checkpoint
from draftlane.planning.finding import Findings, error, note, warning
from draftlane.speculation.methods import Method

_NAMES_THAT_OVERRIDE = ("eagle-", "eagle3", "dflash", "dspark")
_GENERATES_NO_TEXT = re.compile(
    r".*(For\w*Classification|For(JointSchema|MaskedLM|Ranking|Retrieval|RewardModeling|TextEncoding))"
    r"|.*(Backbone|ColBERT|Model)|(ColQwen|Terratorch|Whisper).*"
)
_GENERATES_ALL_THE_SAME = re.compile(r".*(Chat|ChatGLM|LM|LMHead|Diffusion|MossAudio|Omni|Ultravox)Model")
"""vLLM goes by the ending of a class's name too, unless it has the class."""


def known_to_vllm(context: CheckContext) -> Findings:
    for model in context.models:
        if not model.config:
            yield warning(
                "config.json",
                f"{model.name} has none that can be read here",
                "so nothing about it was checked, and vLLM has the last word",
            )
        elif model is not context.aux_head and not _is_known(model, context):
            yield warning(
                "architectures",
                f"{model.name} is a {model.architecture}, which the installed vLLM does not list",
                "it may still load through a plugin or Transformers, and the other checks may not fit it",
            )


def _is_known(model: Checkpoint, context: CheckContext) -> bool:
    architecture, known = model.architecture, context.software.architectures
    # vLLM renames a drafter's class before it looks it up.
    is_renamed = "Assistant" in str(architecture) or "speculators_model_type" in model.config
    is_listed = any(f"{prefix}{architecture}" in known for prefix in ("", "Eagle3", "DFlash"))
    return not known or is_renamed or is_listed


def target_generates(context: CheckContext) -> Findings:
    """vLLM would load it as a pooling model, and then refuse every request."""
    target, architecture = context.served, context.served.architecture or ""
    if context.flags.text("runner") == "generate" or drafters.trained_method(target) not in (
        Method.DRAFT,
        None,
    ):
        return
    fix = "Draftlane serves generation, so keep this model on `vllm serve`"
    if _GENERATES_NO_TEXT.fullmatch(architecture) and not _GENERATES_ALL_THE_SAME.fullmatch(architecture):
        yield error("MODEL", f"{target.name} is a {architecture}, which cannot generate text from text", fix)
    elif target.pools:
        problem = f"{target.name} is an embedding model, as its modules.json shows, and cannot generate text"
        yield error("MODEL", problem, fix)


def drafter_suits_method(context: CheckContext) -> Findings:
    drafter = context.drafter
    if drafter is None or any(drafter_class.vllm_can_load(context)):
        return
    trained = drafters.runs_as(drafter)
    if trained is None and context.method is Method.DRAFT and "fc.weight" in (drafter.tensors or ()):
        problem = f"{drafter.name} is a head for the first EAGLE, not a whole model"
        yield error("--speculate", problem, "use an EAGLE-3 head, as in eagle3:DRAFTER")
    elif trained is None and context.method is not Method.DRAFT and drafter.config:
        yield warning(
            "--speculate",
            f"nothing in {drafter.name} shows that it was trained for {context.method}",
            "see its model card for the method",
        )
    elif trained is not None and trained is not context.method:
        kind = "a whole model" if trained is Method.DRAFT else f"a checkpoint that vLLM runs as {trained}"
        yield error(
            "--speculate",
            f"the method is {context.method}, but {drafter.name} is {kind}",
            f"pass --speculate {trained}:{drafter.name}, or choose another drafter",
        )


def vllm_keeps_method(context: CheckContext) -> Findings:
    """For these two methods vLLM lets a word in the drafter's path overrule the method that it was told."""
    source = context.draft_source
    if source is None or context.method not in (Method.DRAFT, Method.MTP):
        return
    if not context.vllm.path_overrules_method:
        return
    is_right_kind = drafters.trained_method(source) in (Method.DRAFT, Method.MTP, None)
    word = next((word for word in _NAMES_THAT_OVERRIDE if word in source.name.lower()), None)
    if word and is_right_kind:
        yield error(
            "model",
            f"{source.name} has {word!r} in its path, "
            f"so vLLM would run it as that and not as {context.method}",
            "move it, or link to it from a path without that word",
        )


def target_exposes_aux_layers(context: CheckContext) -> Findings:
    method, architecture = context.method, context.served.architecture
    if method is None or not method.reads_aux_layers or context.flags.text("model-impl") == "transformers":
        return
    if architecture in context.software.without_aux_layers:
        problem = f"{method} reads the target's inner layers, and vLLM's {architecture} does not expose them"
        yield error("architectures", problem, "use --speculate draft:DRAFT or ngram")


def prefix_cache_loss(context: CheckContext) -> Findings:
    """A drafter that builds on the target's states costs the last block of every cached prefix."""
    if context.draft_source is None or context.method is Method.DRAFT:
        return
    if not context.vllm.drops_last_cached_block:
        return
    has_prefix_cache = context.flags.switch("enable-prefix-caching") is not False
    if not has_prefix_cache or context.options.get("disable_eagle_block_drop"):
        return
    problem = f"with {context.method}, each prefix-cache hit is one block shorter"
    if context.served.is_hybrid:
        yield warning(
            "prefix cache",
            f"{problem}, and a hybrid model's block is often 1,000 to 2,000 tokens",
            "if your prompts repeat much, compare with --speculate off",
        )
    else:
        yield note("prefix cache", problem, "that block is computed again")
