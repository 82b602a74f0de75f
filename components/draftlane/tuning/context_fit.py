"""Leaves out of the prompts what a lane cannot take, before anything is measured."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from uuid import uuid4

from draftlane.client import HttpError
from draftlane.errors import UsageError
from draftlane.tuning.lanes import LaneHandle, request_fields
from draftlane.tuning.load import send_each
from draftlane.tuning.notes import Notes
from draftlane.tuning.prompts import Prompt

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
    options = request_fields(lane.status, max_tokens=1) | {"cache_salt": uuid4().hex}
    too_long = f"leaves no room for {max_tokens} tokens (--max-tokens) in the context of {limit}"

    async def obstacle(prompt: Prompt) -> str | None:
        try:
            answer = await lane.client.call("POST", *prompt.request(options))
        except HttpError as error:
            if error.status == 413 or error.code == "context_length_exceeded":
                return too_long
            if error.status == 400:
                return f"the server refuses ({error!s:.200})"
            raise
        return too_long if answer["usage"]["prompt_tokens"] + max_tokens > limit else None

    fitting, notes = [], Notes()
    for prompt, cause in zip(prompts, await send_each(prompts, _CONCURRENCY, obstacle), strict=True):
        if cause:
            notes.add(f"Skipped a prompt that {cause}", prompt.place)
        else:
            fitting.append(prompt)
    if not fitting:
        raise UsageError(" ".join(["No prompt is left.", *notes.sentences()]))
    notes.warn()
    return fitting
