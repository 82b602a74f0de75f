"""Where Draftlane's own n-gram drafter runs, and with what limits."""

from dataclasses import replace

from draftlane.errors import UsageError
from draftlane.planning.devices import host_memory
from draftlane.planning.hardware import format_size
from draftlane.planning.speculative_args import SpeculativeArgs
from draftlane.speculation.methods import Method, NgramConfig, Speculation

_BESIDE_BLOCKS = 15
"""vLLM takes the longest draft for a block drafter's own, and admits fewer requests the longer that is."""


def with_ngram(speculation: Speculation, chosen: SpeculativeArgs, *, may_deepen: bool = True) -> Speculation:
    """Adds the drafter where it is wanted. Whether the engine can host it is for the backend to say."""
    if speculation.method is Method.NGRAM and not chosen.from_engine_config:
        ngram = NgramConfig(max_depth=speculation.max_depth)
    elif speculation.method.has_weights and chosen.wants_mixing:
        wanted = _BESIDE_BLOCKS if speculation.method.drafts_blocks else NgramConfig.max_depth
        ngram = NgramConfig(max_depth=max(wanted if may_deepen else 0, speculation.max_depth))
    else:
        return speculation
    if chosen.ngram_memory is not None:
        ngram = replace(ngram, memory_bytes=chosen.ngram_memory)
    if chosen.ngram_state is not None:
        ngram = replace(ngram, state_folder=str(chosen.ngram_state))
    return replace(speculation, ngram=ngram)


def refuse_memory_above_the_machines(requested: SpeculativeArgs) -> None:
    available = host_memory()
    if requested.ngram_memory is not None and requested.ngram_memory > available:
        raise UsageError(
            f"--ngram-memory is {format_size(requested.ngram_memory)}, and this machine has "
            f"{format_size(available)} of RAM; lower it"
        )


def unused_flags(requested: SpeculativeArgs, speculation: Speculation | None) -> str | None:
    """A sentence for the log, if n-gram flags were given and `auto` or the role left that drafter out."""
    flags = requested.ngram_flags
    if not flags or (speculation and speculation.ngram):
        return None
    verb = "has" if len(flags) == 1 else "have"
    return f"Draftlane's n-gram drafter does not run here, so {' and '.join(flags)} {verb} no effect."
