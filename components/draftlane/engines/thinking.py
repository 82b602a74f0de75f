"""Tells whether a prompt leaves the model in the middle of a thought. Engine and parser must agree."""

from collections.abc import Sequence
from typing import Any

_PROMPT_TAIL = 256
"""The tokens in which to look for a thought that a template or a client has begun."""


def ends_in_thought(prompt: Sequence[int], tokenizer: Any, start: str, end: str) -> bool:
    """A `start` mark that a user merely quotes is followed by the special token that ends that turn."""
    _, mark, rest = tokenizer.decode(prompt[-_PROMPT_TAIL:], skip_special_tokens=False).rpartition(start)
    return bool(mark) and not any(closing in rest for closing in (end, *tokenizer.all_special_tokens))
