"""Puts a request's cache salt in the events of its offloaded blocks. Without it, the router misses them."""

from collections.abc import Callable
from dataclasses import fields
from types import SimpleNamespace
from typing import Any


def build_event_metadata(original: Callable[..., Any], tracker: Any, request: Any, *chunk: Any) -> Any:
    """vLLM salts only a prompt's first block. These events can come in any order, so each gets the salt."""
    metadata = original(tracker, request, *chunk)
    if request.cache_salt:
        metadata.extra_keys = ((("cache_salt", request.cache_salt),),) * len(metadata.block_hashes)
    return metadata


def on_new_request(original: Callable[..., None], tracker: Any, request: Any, *groups: Any) -> None:
    """vLLM 0.36 describes some blocks from a copy of the request, which has no place for the salt."""
    original(tracker, request, *groups)
    if copy := tracker._request_contexts.get(request.request_id):
        kept = {field.name: getattr(copy, field.name) for field in fields(copy)}
        tracker._request_contexts[request.request_id] = SimpleNamespace(**kept, cache_salt=request.cache_salt)
