"""Chooses the drafter. For `auto`: the best recipe, else native MTP, else n-gram, else nothing."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from draftlane.planning import recipes
from draftlane.planning.checkpoints import drafters, mtp
from draftlane.planning.checkpoints.checkpoint import Checkpoint
from draftlane.planning.hardware import Hardware
from draftlane.planning.kv_format import Role
from draftlane.planning.speculative_args import SpeculativeArgs
from draftlane.speculation.methods import Method

Reader = Callable[[str], Checkpoint]
"""Gives a drafter's checkpoint by name, or raises DraftlaneError."""
Choice = tuple[SpeculativeArgs, str]
"""A drafter whose method is no longer "auto", and the reason for it as sentences for the log."""


def choose_drafter(
    requested: SpeculativeArgs,
    target: Checkpoint,
    hardware: Hardware,
    read: Reader,
    find_objection: Callable[[SpeculativeArgs], str | None],
) -> Choice:
    """`find_objection` says why the engine could not run a candidate, if it could not."""
    if requested.method == "off":
        return requested, "Speculation is off."
    if requested.method != "auto":
        return requested, f"Drafting with {requested}."
    if requested.drafter:
        chosen = replace(requested, method=_infer_method(read(requested.drafter)))
        return chosen, f"Drafting with {chosen}, the method that its checkpoint shows."

    passed_over: list[str] = []
    for candidate, reason in candidates(target, hardware):
        chosen = replace(requested, method=candidate.method, drafter=candidate.drafter)
        objection = find_objection(chosen)
        if objection is None:
            return chosen, " ".join([f"Chose {chosen}: {reason}.", *passed_over])
        passed_over.append(f"Passed over {chosen}: {objection}.")
    if target.is_hybrid:
        passed_over.append("Passed over ngram: it is reported to corrupt the state of hybrid models.")
    if requested.depth or requested.max_depth:
        passed_over.append("So the depth flags have no effect.")
    return SpeculativeArgs("off"), " ".join(["Chose no drafter.", *passed_over])


def for_role(choice: Choice, role: Role) -> Choice:
    """A prefill worker loads a drafter only to fill that drafter's KV cache, and n-gram keeps none."""
    chosen, why = choice
    if role is not Role.PREFILL or not isinstance(chosen.method, Method):
        return choice
    if not chosen.method.has_weights:
        return SpeculativeArgs("off"), f"{chosen.method} keeps no KV, so a prefill worker runs without it."
    return replace(chosen, mix_ngram=False, ngram_memory=None, ngram_state=None), why


def candidates(target: Checkpoint, hardware: Hardware) -> Iterator[Choice]:
    """Each drafter and the reason to try it, the most promising first."""
    published = recipes.find(target.name)
    has_tried_mtp = False
    if published is None:
        no_recipe = "Draftlane knows no drafter for this model"
    elif hardware is Hardware.CPU:
        no_recipe = "the drafters that Draftlane knows for this model are for GPUs"
    else:
        no_recipe = "no drafter that Draftlane knows can be used"
        has_tried_mtp = published.recipe(Method.MTP, None) is not None
        for recipe in published.recipes:
            if recipe.always_paid:
                speedup = "{:.2f}-{:.2f}x on AMD GPUs, ".format(*recipe.speedup) if recipe.speedup else ""
                reason = f"the best usable recipe ({speedup}{recipe.source})"
                yield SpeculativeArgs(recipe.method, recipe.drafter), reason

    # Without tensor names, a promise in the config proves nothing: many copies drop the layer.
    has_mtp = target.tensors and mtp.promised_layers(target) and mtp.is_mtp_family(target)
    if has_mtp and not has_tried_mtp:
        yield SpeculativeArgs(Method.MTP), "the checkpoint holds its own MTP weights"
    if not target.is_hybrid:
        yield SpeculativeArgs(Method.NGRAM), f"{no_recipe}, and n-gram needs no weights"


def _infer_method(drafter: Checkpoint) -> Method:
    """By its files, or failing that by its name."""
    named = (method for method in Method if method.reads_aux_layers and method in drafter.name.lower())
    return drafters.runs_as(drafter) or next(named, Method.DRAFT)
