"""Which of a recording's requests are sent again, and in what form."""

import logging
from bisect import bisect_right
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec

from draftlane.cluster.recording import RecordedRequest
from draftlane.cluster.status import LaneStatus
from draftlane.errors import UsageError
from draftlane.tuning.notes import Notes, list_places
from draftlane.tuning.progress import duration
from draftlane.tuning.prompts import PromptFile
from draftlane.tuning.prompts.formats import read_files

log = logging.getLogger(__name__)

DEFAULT_SECONDS = 300

_CHAT, _COMPLETIONS, _MESSAGES = "/v1/chat/completions", "/v1/completions", "/v1/messages"
_LENGTH_FIELDS = {
    _CHAT: "max_completion_tokens",
    _COMPLETIONS: "max_tokens",
    _MESSAGES: "max_tokens",
    "/v1/responses": "max_output_tokens",
}


def read_recording(paths: Sequence[Path], model: str | None) -> list[RecordedRequest]:
    """In the order of arrival. Where it has requests for `model`, those for other models are skipped."""
    found, notes = [], Notes()
    for _, place, record in read_files([PromptFile(path) for path in paths], notes):
        try:
            found.append(_recorded_request(record))
        except (ValueError, msgspec.ValidationError) as error:
            notes.add(f"Skipped a record ({error})", place)
    if not found:
        problem = (
            f"{', '.join(map(str, paths))} holds no traffic from `--record`; --prompts takes other logs."
        )
        raise UsageError(" ".join([problem, *notes.sentences()]))
    models = sorted({_model(each) for each in found} - {""})
    if len(models) > 1 and model in models:
        models.remove(model)
        log.warning("Skipped the requests for other models: %s", list_places(models))
        found = [each for each in found if _model(each) in (model, "")]
    elif len(models) > 1:
        log.warning("One model gets the requests for all of these: %s", list_places(models))
    notes.warn()
    return sorted(found, key=lambda each: each.arrived)


def busiest(requests: Sequence[RecordedRequest], count: int | None) -> Sequence[RecordedRequest]:
    """The `count` in a row that arrived in the shortest time, or else the most within `DEFAULT_SECONDS`."""
    times = [each.arrived for each in requests]
    most = max(bisect_right(times, time + DEFAULT_SECONDS) - index for index, time in enumerate(times))
    size = min(count or most, len(times))
    seconds, start = min((times[at + size - 1] - times[at], at) for at in range(len(times) - size + 1))
    log.info(
        "Each setting gets the busiest %d of %d requests, which arrived in %s; --num-prompts changes that",
        *(size, len(times), duration(seconds)),
    )
    return requests[start : start + size]


def limited(recorded: RecordedRequest, max_tokens: int | None, temperature: float | None) -> RecordedRequest:
    """None leaves the request's own."""
    body = dict(recorded.request)
    if temperature is not None:
        body["temperature"] = temperature
    if max_tokens is not None:
        own = [body.pop(name, None) for name in _LENGTH_FIELDS.values()]
        body[_LENGTH_FIELDS[recorded.path]] = min([max_tokens, *filter(None, own)])
    return msgspec.structs.replace(recorded, request=body)


def body_for(recorded: RecordedRequest, lane: LaneStatus, salt: str) -> dict[str, Any]:
    """As in service, a key has a prefix cache of its own, and a tenant has a drafter's memory of its own."""
    body: dict[str, Any] = recorded.request | {"model": lane.model, "stream": True}
    body["cache_salt"] = f"{salt}-{recorded.key_name or ''}"
    body["speculation"] = (body.get("speculation") or {}) | {"lane": lane.lane}
    if recorded.tenant and recorded.path == _MESSAGES:
        body["metadata"] = {"user_id": recorded.tenant}
    elif recorded.tenant:
        body["user"] = recorded.tenant
    if recorded.path in (_CHAT, _COMPLETIONS):
        body["stream_options"] = {"include_usage": True}
        body["speculation"]["report"] = not isinstance(body.get("prompt"), list)  # It covers one prompt.
    return body


def _recorded_request(record: Any) -> RecordedRequest:
    if isinstance(record, ValueError):
        raise record
    recorded = msgspec.convert(record, RecordedRequest)
    if recorded.path not in _LENGTH_FIELDS:
        raise ValueError(f"its path is none of {', '.join(_LENGTH_FIELDS)}")
    return recorded


def _model(recorded: RecordedRequest) -> str:
    return str(recorded.request.get("model") or "")
