"""Settles the drafter and every default for one target. All that it knows of the machine is passed in."""

from dataclasses import replace

from draftlane.engines.vllm.plan import memory
from draftlane.engines.vllm.plan.checks import check
from draftlane.engines.vllm.plan.checks.ngram import hosting_obstacles, mixing_obstacles, takes_deeper_drafts
from draftlane.engines.vllm.plan.context import CheckContext
from draftlane.engines.vllm.plan.defaults import with_defaults
from draftlane.engines.vllm.plan.sizing import size_drafter
from draftlane.errors import DraftlaneError, UsageError
from draftlane.planning import recipes
from draftlane.planning.choice import Reader, candidates, choose_drafter, for_role
from draftlane.planning.finding import errors_in
from draftlane.planning.kv_format import Role
from draftlane.planning.ngram import unused_flags, with_ngram
from draftlane.planning.speculative_args import SpeculativeArgs
from draftlane.speculation.methods import Method


def resolve(
    requested: SpeculativeArgs, plain: CheckContext, read: Reader, role: Role = Role.AGG
) -> tuple[CheckContext, str]:
    """`plain` is the target with the operator's own flags, and no drafter. Also returns the reasons."""
    unread: list[str] = []

    def find_objection(candidate: SpeculativeArgs) -> str | None:
        without_drafter = _configure(SpeculativeArgs("off"), plain, read)
        broken_anyway = _fields_in_error(without_drafter)
        try:
            errors = errors_in(check(_configure(candidate, plain, read)))
        except DraftlaneError as error:
            unread.append(str(error))
            return str(error).partition("; ")[0]  # the cause, without the fix
        return next((error.problem for error in errors if error.field not in broken_anyway), None)

    choice = choose_drafter(requested, plain.served, plain.hardware, read, find_objection)
    chosen, why = for_role(choice, role)
    context = _configure(chosen, plain, read)
    context = _add_ngram(chosen, context, is_automatic=requested.method == "auto")
    context = replace(context, unread_drafters=tuple(unread))
    if requested.method == "auto" and requested.drafter is None:
        names = tuple(str(candidate) for candidate, _ in candidates(plain.served, plain.hardware))
        context = replace(context, auto_candidates=names)

    if unused := unused_flags(requested, context.speculation):
        why += f" {unused}"
    length = context.max_model_len
    if length != plain.max_model_len:
        why += f" The context is cut to {length:,} tokens to fit memory; --max-model-len sets it."
    elif context.fits_context:
        why += _context_notice(context)
    return context, why


def _fields_in_error(context: CheckContext) -> set[str]:
    return {error.field for error in errors_in(check(context))}


def _context_notice(context: CheckContext) -> str:
    room, per_token = memory.room_for_kv(context), memory.kv_bytes_per_gpu_token(context)
    length = context.max_model_len
    if room and per_token and length and memory.is_kv_exact(context) and room < length * per_token:
        return (
            f" The context will be cut from {length:,} to fewer than {room // per_token:,} tokens "
            "to fit the GPU; --max-model-len sets it."
        )
    return " The context will be cut if it does not fit the GPU; --max-model-len sets it."


def _configure(chosen: SpeculativeArgs, plain: CheckContext, read: Reader) -> CheckContext:
    published = recipes.find(plain.target.name)
    if not isinstance(chosen.method, Method):
        return with_defaults(plain, published, None)

    recipe = published.recipe(chosen.method, chosen.drafter) if published else None
    drafter = None
    source = plain.target if chosen.method.has_weights else None
    if not chosen.method.is_checked:
        source = None if chosen.drafter else plain.target
    elif chosen.drafter:
        source = drafter = read(chosen.drafter)
        chosen = replace(chosen, drafter=drafter.name)
    elif subfolder := chosen.options.get("subfolder"):
        source = drafter = read(f"{plain.target.name}/{subfolder}")
    speculation = size_drafter(chosen, source, recipe.depth if recipe else None)
    return with_defaults(replace(plain, speculation=speculation, drafter=drafter), published, recipe)


def _add_ngram(chosen: SpeculativeArgs, context: CheckContext, is_automatic: bool) -> CheckContext:
    """These refusals are not findings, because `--skip-check` must not get past them."""
    if context.speculation is None:
        return context
    speculation = with_ngram(context.speculation, chosen, may_deepen=takes_deeper_drafts(context))
    if speculation.ngram is None:
        return context
    find_obstacles = mixing_obstacles if speculation.mixes_ngram else hosting_obstacles
    obstacles = " or ".join(find_obstacles(context))
    hosting = replace(context, speculation=speculation)
    if not obstacles and speculation.mixes_ngram and not chosen.mix_ngram:  # A default must break no launch.
        obstacles = " or ".join(sorted(_fields_in_error(hosting) - _fields_in_error(context)))
    if not obstacles:
        return hosting

    if chosen.mix_ngram and speculation.mixes_ngram:
        raise UsageError(f"--mix-ngram cannot be used with {obstacles}; drop --mix-ngram")
    if chosen.memory_flags and not is_automatic:
        raise UsageError(
            f"{chosen.memory_flags[0]} is for Draftlane's n-gram drafter, which cannot run with {obstacles}; "
            "drop it, and vLLM's own drafter runs alone"
        )
    return replace(context, ngram_obstacle=obstacles)
