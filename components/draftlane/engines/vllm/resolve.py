"""Settles the drafter and every default for one target. All that it knows of the machine is passed in."""

from dataclasses import replace

from draftlane.engines.vllm.checks import check
from draftlane.engines.vllm.context import CheckContext
from draftlane.engines.vllm.defaults import with_defaults
from draftlane.engines.vllm.sizing import size_drafter
from draftlane.errors import DraftlaneError
from draftlane.planning import recipes
from draftlane.planning.choice import Reader, choose_drafter, for_role
from draftlane.planning.finding import errors_in
from draftlane.planning.kv_format import Role
from draftlane.planning.speculative_args import SpeculativeArgs
from draftlane.speculation.methods import Method


def resolve(
    requested: SpeculativeArgs, plain: CheckContext, read: Reader, role: Role = Role.AGG
) -> tuple[CheckContext, str]:
    """`plain` is the target with the operator's own flags, and no drafter. Also returns the reasons."""

    def find_objection(candidate: SpeculativeArgs) -> str | None:
        without_drafter = _configure(SpeculativeArgs("off"), plain, read)
        broken_anyway = {error.field for error in errors_in(check(without_drafter))}
        try:
            errors = errors_in(check(_configure(candidate, plain, read)))
        except DraftlaneError as error:
            return str(error).partition("; ")[0]  # the cause, without the fix
        return next((error.problem for error in errors if error.field not in broken_anyway), None)

    choice = choose_drafter(requested, plain.served, plain.hardware, read, find_objection)
    chosen, why = for_role(choice, role)
    context = _configure(chosen, plain, read)
    length = context.max_model_len
    if length != plain.max_model_len:
        why += f" The context is cut to {length:,} tokens to fit memory; --max-model-len sets it."
    return context, why


def _configure(chosen: SpeculativeArgs, plain: CheckContext, read: Reader) -> CheckContext:
    published = recipes.find(plain.target.name)
    if not isinstance(chosen.method, Method):
        return with_defaults(plain, published, None)

    recipe = published.recipe(chosen.method, chosen.drafter) if published else None
    drafter = None
    source = plain.target if chosen.method.has_weights else None
    if chosen.drafter:
        source = drafter = read(chosen.drafter)
        chosen = replace(chosen, drafter=drafter.name)
    speculation = size_drafter(chosen, source, recipe.depth if recipe else None)
    return with_defaults(replace(plain, speculation=speculation, drafter=drafter), published, recipe)
