"""Parses a request's JSON, at a cost that its size bounds. Pure."""

import codecs
import re
from itertools import accumulate

from pydantic_core import from_json

from draftlane.frontend.http.errors import ApiError
from draftlane.frontend.http.limits import VALUES_PER_ITEM, Limits
from draftlane.frontend.http.schema import Object

_ALL_BUT_STRUCTURE = bytes(byte for byte in range(256) if byte not in b'"[]{},')
_STRING = re.compile(rb'"[^"]*"?')


def parse_object(body: bytes, limits: Limits) -> Object:
    _check_structure(body, limits)
    try:
        parsed = from_json(body.removeprefix(codecs.BOM_UTF8), allow_inf_nan=False)
    except ValueError as error:
        raise ApiError(400, f"The body is not valid JSON: {error}.") from None
    if not isinstance(parsed, dict):
        raise ApiError(400, "The body must be a JSON object.")
    return parsed


def _check_structure(body: bytes, limits: Limits) -> None:
    """Before parsing, because each `[],` would become an object twenty times its size."""
    skeleton = body.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _ALL_BUT_STRUCTURE)
    items = skeleton.count(b'"') // 2
    if items <= limits.max_json_items:
        structure = _STRING.sub(b"", skeleton)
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
