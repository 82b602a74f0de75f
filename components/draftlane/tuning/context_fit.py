"""Leaves out of the prompts what a lane cannot take, before anything is measured."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from uuid import uuid4

from draftlane.client import HttpError
from draftlane.errors import UsageError
from draftlane.tuning.lanes import LaneHandle
from draftlane.tuning.load import send_each
from draftlane.tuning.prompts import Prompt, list_places

log = logging.getLogger(__name__)

_CONCURRENCY = 16


async def prompts_that_fit(
    lane: LaneHandle, prompts: Sequence[Prompt], max_tokens: int, context_length: int | None = None
) -> list[Prompt]:
    """Those with room for `max_tokens` more, in the lane's context and in `context_length`.

    The server does the counting, since it has the chat template.
    """
    if "tools" in lane.status.refuses and any(prompt.tools for prompt in prompts):
        log.warning("Lane %s has no tool-call parser, so the prompts' `tools` are left out", lane.status.lane)
        prompts = [replace(prompt, tools=()) for prompt in prompts]
    limit = min(lane.status.context_length, context_length or lane.status.context_length)
    options = {
        "model": lane.status.model,
        "max_tokens": 1,
        "cache_salt": uuid4().hex,
        "speculation": {"lane": lane.status.lane},
    }

    async def fits(prompt: Prompt) -> bool:
        try:
            answer = await lane.client.call("POST", *prompt.request(options))
        except HttpError as error:
            if error.status == 413 or error.code == "context_length_exceeded":
                return False
            raise
        return bool(answer["usage"]["prompt_tokens"] + max_tokens <= limit)

    verdicts = list(zip(prompts, await send_each(prompts, _CONCURRENCY, fits), strict=True))
    too_long = [prompt.place for prompt, does_fit in verdicts if not does_fit]
    cause = f"room for an answer of {max_tokens} tokens in the context of {limit}"
    if len(too_long) == len(prompts):
        raise UsageError(f"No prompt leaves {cause}. Shorten them, or lower --max-tokens.")
    if too_long:
        count = f"{len(too_long)} of {len(prompts)}"
        log.warning("Skipping %s prompts, which leave no %s: %s", count, cause, list_places(too_long))
    return [prompt for prompt, does_fit in verdicts if does_fit]
