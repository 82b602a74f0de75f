"""Refusals of a name that is not among the known ones."""

from collections.abc import Collection
from difflib import get_close_matches


def suggest(name: str, known: Collection[str]) -> str:
    """The end of an error message: the nearest known name, or else all of them."""
    if nearest := get_close_matches(name.lower(), known, n=1, cutoff=0.7):
        return f"did you mean {nearest[0]!r}?"
    return f"use one of {', '.join(sorted(known))}"
