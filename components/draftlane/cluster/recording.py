"""Recorded traffic, which the frontend's `--record` writes and the tools read.

A recording is a folder of `*.jsonl` files. Each line is one `RecordedRequest`, in the order in which the
answers ended. The last line of a file may be cut short.
"""

from typing import Any

from msgspec import Struct

FORMAT_VERSION = 1
"""A reader refuses a later one."""


class Choice(Struct):
    text: str
    """As the model wrote it, with the markup of thinking and tool calls."""
    finish_reason: str | None


class Usage(Struct):
    prompt_tokens: int
    completion_tokens: int


class RecordedResponse(Struct):
    """The same for every route."""

    choices: list[Choice]
    usage: Usage


class RecordedRequest(Struct, kw_only=True):
    version: int = FORMAT_VERSION
    id: str
    arrived: float
    """In Unix seconds."""
    path: str
    """`/v1/chat/completions`, `/v1/completions`, `/v1/responses` or `/v1/messages`."""
    tenant: str
    """A hex digest, or empty."""
    key_name: str | None
    lane: str
    request: dict[str, Any]
    """As the client sent it, less `user`, `safety_identifier`, `cache_salt` and `metadata.user_id`."""
    response: RecordedResponse
