"""Parses a request's JSON, at a cost that its size bounds."""

import asyncio
import codecs
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate
from typing import TypeVar

from pydantic_core import from_json

from draftlane.frontend.http.errors import ApiError
from draftlane.frontend.http.limits import VALUES_PER_ITEM, Limits
from draftlane.frontend.http.schema import Object

_ALL_BUT_STRUCTURE = bytes(byte for byte in range(256) if byte not in b'"[]{},')
_INLINE_BYTES = 2**17
"""A body of this size takes a few milliseconds at worst."""
_PAUSE_BYTES = 2**19
_PAUSE_SECONDS = 0.015
_large_bodies = ThreadPoolExecutor(1, "large-bodies")
"""One thread, since each more would take another share of the interpreter from the event loop."""

Parsed = TypeVar("Parsed")


def is_large(body: bytes) -> bool:
    return len(body) > _INLINE_BYTES


async def parse_without_stalling(parse: Callable[[bytes], Parsed], body: bytes) -> Parsed:
    """While a large body is parsed, the other requests' tokens keep flowing."""
    if not is_large(body):
        return parse(body)
    return await asyncio.get_running_loop().run_in_executor(_large_bodies, parse, body)


def let_the_loop_run(body: bytes) -> None:
    """Call between long native calls, which keep the GIL. The loop needs it many times for each chunk."""
    if len(body) > _PAUSE_BYTES:
        time.sleep(_PAUSE_SECONDS)


def parse_object(body: bytes, limits: Limits) -> Object:
    _check_structure(body, limits)
    let_the_loop_run(body)
    try:
        parsed = from_json(body.removeprefix(codecs.BOM_UTF8), allow_inf_nan=False)
    except ValueError as error:
        raise ApiError(400, f"The body is not valid JSON: {error}.") from None
    if not isinstance(parsed, dict):
        raise ApiError(400, "The body must be a JSON object.")
    let_the_loop_run(body)
    return parsed


def _check_structure(body: bytes, limits: Limits) -> None:
    """Before parsing, because each `[],` would become an object twenty times its size."""
    skeleton = body.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _ALL_BUT_STRUCTURE)
    items = skeleton.count(b'"') // 2
    if items <= limits.max_json_items:
        structure = b"".join(skeleton.split(b'"')[::2])  # What lies between the strings.
        skeleton = structure.replace(b",", b"")
        items = max(items + len(skeleton) // 2, structure.count(b",") // VALUES_PER_ITEM)
    if items > limits.max_json_items:
        problem = (
            f"The body has more than {limits.max_json_items} strings, arrays and objects, "
            f"or {VALUES_PER_ITEM} times as many values"
        )
        raise ApiError.over_limit(413, problem, "max_json_items")
    depths = accumulate(1 if byte in b"[{" else -1 for byte in skeleton)
    if max(depths, default=0) > limits.max_json_depth:
        problem = f"The body nests deeper than {limits.max_json_depth} levels"
        raise ApiError.over_limit(400, problem, "max_json_depth")
