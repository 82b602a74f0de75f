"""Does the method suit the kinds of model that it is given?"""

from draftlane.engines.vllm.context import CheckContext
from draftlane.planning.checkpoints import drafters
from draftlane.planning.finding import Findings, error, note, warning
from draftlane.speculation.methods import Method

_NAMES_THAT_OVERRIDE = ("eagle-", "eagle3", "dflash", "dspark")


def known_to_vllm(context: CheckContext) -> Findings:
    for model in filter(None, (context.served, context.drafter)):
        if not model.config:
            yield warning(
                "config.json",
                f"{model.name} has none that can be read here",
                "so nothing about it was checked, and vLLM has the last word",
            )
        elif not _is_known(model.architecture, context) and "speculators_model_type" not in model.config:
            yield warning(
                "architectures",
                f"{model.name} is a {model.architecture}, which the installed vLLM does not list",
                "it may still load through a plugin or Transformers, and the other checks may not fit it",
            )


def _is_known(architecture: str | None, context: CheckContext) -> bool:
    known = context.software.architectures
    # vLLM renames a drafter's class before it looks it up.
    is_renamed = architecture is not None and "Assistant" in architecture
    return (
        not known or is_renamed or any(f"{mark}{architecture}" in known for mark in ("", "Eagle3", "DFlash"))
    )


def target_is_a_model(context: CheckContext) -> Findings:
    method = drafters.trained_method(context.target)
    # A model may ship a drafter inside it, and then still has layers of its own.
    has_own_layers = any(name.startswith("model.layers.") for name in context.target.tensors or ())
    is_head = method is not None and method.reads_aux_layers and not has_own_layers
    if is_head or context.target.model_type.endswith("_assistant"):
        yield error(
            "MODEL",
            f"{context.target.name} is a drafter for {method}, not a model to serve",
            f"name its target as MODEL, and pass --speculate {method}:{context.target.name}",
        )


def drafter_suits_method(context: CheckContext) -> Findings:
    if (drafter := context.drafter) is None:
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
    is_right_kind = drafters.trained_method(source) in (Method.DRAFT, Method.MTP, None)
    word = next((word for word in _NAMES_THAT_OVERRIDE if word in source.name.lower()), None)
    if word and is_right_kind:
        yield error(
            "model",
            f"{source.name} has {word!r} in its path, "
            f"so vLLM would run it as that and not as {context.method}",
            "move it, or link to it from a path without that word",
        )


def target_can_be_tapped(context: CheckContext) -> Findings:
    architecture = context.served.architecture
    is_native = context.flags.text("model-impl") != "transformers"
    if (
        context.method
        and context.method.reads_aux_layers
        and is_native
        and architecture in context.software.untappable
    ):
        yield error(
            "architectures",
            f"{context.method} reads the target's inner layers, "
            f"and vLLM's {architecture} does not expose them",
            "use --speculate draft:DRAFT or ngram",
        )


def lookup_on_hybrid(context: CheckContext) -> Findings:
    if context.method and not context.method.has_weights and context.served.is_hybrid:
        yield warning(
            "--speculate",
            f"{context.target.name} has recurrent layers, whose state lookup drafting is reported to corrupt",
            f"run `draftlane verify` before you rely on {context.method}, or use mtp or off",
        )


def prefix_cache_loss(context: CheckContext) -> Findings:
    """A drafter that builds on the target's states costs the last block of every cached prefix."""
    if context.draft_source is None or context.method is Method.DRAFT:
        return
    if context.flags.switch("enable-prefix-caching") is False or context.options.get(
        "disable_eagle_block_drop"
    ):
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
