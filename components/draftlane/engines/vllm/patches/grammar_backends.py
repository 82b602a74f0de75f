"""Lets each request use the grammar backend that it was validated for.

vLLM 0.32 validates a request for whichever backend supports it, but its engine core compiles them all with
the backend of the first. vLLM 0.35 keeps one backend of each kind, and with this so does 0.32.
"""

import copy
from collections.abc import Callable
from typing import Any


def grammar_init(begin_compiling: Callable[..., None], manager: Any, request: Any) -> None:
    """Each backend gets a shallow copy of the manager, which shares its tokenizer and its threads."""
    if request.structured_output_request is None:
        return
    copies = vars(manager).setdefault("copies_by_backend", {})
    name = request.sampling_params.structured_outputs._backend
    if name not in copies:
        copies[name] = copy.copy(manager)
        copies[name].backend = None
    begin_compiling(copies[name], request)
    if manager.backend is None:
        manager.backend = copies[name].backend  # It allocates the one bitmask that all of them fill.
