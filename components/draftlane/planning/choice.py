"""Turns an ask into a setup. For `auto`: the best recipe, else native MTP, else n-gram, else nothing."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from draftlane.engines.vllm.checks import check
from draftlane.engines.vllm.checks.finding import Severity
from draftlane.engines.vllm.defaults import with_defaults
from draftlane.engines.vllm.sizing import size
from draftlane.errors import DraftlaneError
from draftlane.planning import recipes
from draftlane.planning.checkpoints import drafters, mtp
from draftlane.planning.checkpoints.checkpoint import Checkpoint
from draftlane.planning.context import CheckContext
from draftlane.planning.hardware import Hardware
from draftlane.planning.speculative_args import SpeculativeArgs
from draftlane.speculation.methods import Method

Reader = Callable[[str], Checkpoint]
"""Gives a drafter's checkpoint by name, or raises DraftlaneError."""


@dataclass(frozen=True)
class Choice:
    setup: CheckContext
    why: str


def choose(ask: SpeculativeArgs, plain: CheckContext, read: Reader) -> Choice:
    """`plain` is the target with the operator's own flags, and no drafter."""
    choice = _choose(ask, plain, read)
    sentences = [choice.why]
    if choice.setup.speculation is None and (ask.depth or ask.max_depth):
        sentences.append("So the depth flags have no effect.")
    if (context := choice.setup.context) != plain.context:
        sentences.append(f"The context is cut to {context:,} tokens to fit memory; --max-model-len sets it.")
    return replace(choice, why=" ".join(sentences))


def _choose(ask: SpeculativeArgs, plain: CheckContext, read: Reader) -> Choice:
    if ask.method == "off":
        return Choice(_without_drafter(plain), "No drafter, as asked.")
    if ask.method != "auto":
        why = f"Drafting with {_name(ask.method, ask)}, as asked."
        return Choice(_with_drafter(ask.method, ask, plain, read), why)
    if ask.drafter:
        method = _infer_method(read(ask.drafter))
        why = f"Drafting with {_name(method, ask)}, the method that its checkpoint shows."
        return Choice(_with_drafter(method, ask, plain, read), why)
    return _auto(ask, plain, read)


def _auto(ask: SpeculativeArgs, plain: CheckContext, read: Reader) -> Choice:
    fallback = _without_drafter(plain)
    broken_anyway = {finding.field for finding in check(fallback) if finding.severity is Severity.ERROR}
    passed_over: list[str] = []
    for method, drafter, reason in candidates(plain):
        candidate = replace(ask, drafter=drafter)
        try:
            setup = _with_drafter(method, candidate, plain, read)
            errors = [finding for finding in check(setup) if finding.severity is Severity.ERROR]
            objection = next((error.problem for error in errors if error.field not in broken_anyway), None)
        except DraftlaneError as error:
            objection = str(error).partition("; ")[0]  # the cause, without the fix
        if objection is None:
            return Choice(setup, " ".join([f"Chose {_name(method, candidate)}: {reason}.", *passed_over]))
        passed_over.append(f"Passed over {_name(method, candidate)}: {objection}.")
    if plain.served.is_hybrid:
        passed_over.append("Passed over ngram: it is reported to corrupt the state of hybrid models.")
    return Choice(fallback, " ".join(["Chose no drafter.", *passed_over]))


def candidates(plain: CheckContext) -> Iterator[tuple[Method, str | None, str]]:
    """The method, its drafter and the reason to try it, the most promising first."""
    published = recipes.find(plain.target.name)
    lack = "no drafter is published for this model"
    if published and plain.hardware is Hardware.CPU:
        published, lack = None, "this model's published drafters were measured on GPUs only"
    elif published:
        lack = "no published drafter can be used"
        for recipe in filter(lambda recipe: recipe.always_paid, published.recipes):
            speedup = "{:.2f}-{:.2f}x on AMD GPUs, ".format(*recipe.speedup) if recipe.speedup else ""
            yield recipe.method, recipe.drafter, f"the best usable recipe ({speedup}{published.source})"
    is_tried = published is not None and published.recipe(Method.MTP, None) is not None
    # Without tensor names, a promise in the config proves nothing: many copies drop the layer.
    has_mtp = plain.target.tensors and mtp.promised_layers(plain.target) and mtp.is_mtp_family(plain.target)
    if has_mtp and not is_tried:
        yield Method.MTP, None, "the checkpoint holds its own MTP weights"
    if not plain.served.is_hybrid:
        yield Method.NGRAM, None, f"{lack}, and n-gram needs no weights"


def _with_drafter(method: Method, ask: SpeculativeArgs, plain: CheckContext, read: Reader) -> CheckContext:
    drafter = read(ask.drafter) if ask.drafter else None
    source = (drafter or plain.target) if method.has_weights else None
    published = recipes.find(plain.target.name)
    recipe = published.recipe(method, ask.drafter) if published else None
    ask = replace(ask, drafter=drafter.name if drafter else None)
    speculation = size(method, ask, source, recipe.depth if recipe else None)
    return with_defaults(replace(plain, speculation=speculation, drafter=drafter), published, recipe)


def _without_drafter(plain: CheckContext) -> CheckContext:
    return with_defaults(plain, recipes.find(plain.target.name), None)


def _infer_method(drafter: Checkpoint) -> Method:
    """By its files, or failing that by its name, as vLLM does."""
    named = (method for method in Method if method.reads_aux_layers and method in drafter.name.lower())
    return drafters.runs_as(drafter) or next(named, Method.DRAFT)


def _name(method: Method, ask: SpeculativeArgs) -> str:
    return f"{method}:{ask.drafter}" if ask.drafter else str(method)
