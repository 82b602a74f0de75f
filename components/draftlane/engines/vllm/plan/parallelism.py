"""How many GPUs an engine takes."""

from draftlane.planning.flags import Flags

_SIZES = ("tensor-parallel-size", "pipeline-parallel-size", "data-parallel-size")
_RANKS_ELSEWHERE = ("data-parallel-rank", "data-parallel-size-local", "data-parallel-backend")


def local_parallelism(flags: Flags) -> dict[str, int]:
    """The sizes above 1 whose product must be GPUs of this machine. Empty where it may span several."""
    spans_machines = flags.text("distributed-executor-backend") not in (None, "mp", "uni")
    if spans_machines or (flags.count("nnodes") or 1) > 1:
        return {}
    sizes = {f"--{name}": flags.count(name) or 1 for name in _SIZES}
    if any(name in flags for name in _RANKS_ELSEWHERE):
        del sizes["--data-parallel-size"]
    return {flag: size for flag, size in sizes.items() if size > 1}


def describe(sizes: dict[str, int]) -> str:
    return " with ".join(f"{flag} {size}" for flag, size in sizes.items())
