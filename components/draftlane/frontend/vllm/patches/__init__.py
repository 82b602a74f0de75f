"""Where the frontend changes what vLLM's serving code does. docs/architecture.md lists every such place."""

from typing import Any


def override(owner: Any, name: str, value: Any) -> None:
    """Unlike an assignment, this fails if vLLM no longer has that attribute."""
    getattr(owner, name)
    setattr(owner, name, value)
