"""Adds to vLLM's answers what is Draftlane's, and some fields that clients expect and vLLM lacks. Pure."""

import re
import time
from typing import Any

from pydantic_core import from_json, to_json

from draftlane.frontend.http.schema import Object
from draftlane.frontend.request.checks import CHAT, COMPLETIONS, MESSAGES, RESPONSES
from draftlane.frontend.vllm.attempt import Attempt

_REASONING = re.compile(r'"reasoning":("(?:[^"\\]++|\\.)*+")')
"""Text cannot be mistaken for the key, since its quotes are escaped."""
_DATA = "data: "
_ECHOED_SETTINGS = ("prompt_cache_key", "prompt_cache_retention", "safety_identifier")


def whole(answer: Any, attempt: Attempt) -> Object:
    path = attempt.request.path
    if path == RESPONSES:
        return _complete_response(answer.model_dump(mode="json", by_alias=True), attempt)
    body: Object = answer.model_dump(exclude_none=path.startswith(MESSAGES))
    if path == MESSAGES:
        body["usage"].setdefault("cache_creation_input_tokens", 0)
    elif path in (CHAT, COMPLETIONS):
        _add_reports(body, attempt)
    if path == CHAT:
        for message in (choice["message"] for choice in body["choices"]):
            if message["reasoning"] is not None:
                message["reasoning_content"] = message["reasoning"]
    return body


def event(sent: Any, attempt: Attempt) -> str:
    """One of a stream. This runs for every chunk, so it parses only the few that it must."""
    path = attempt.request.path
    if path == CHAT and '"reasoning":"' in sent:
        return _REASONING.sub(r'\g<0>,"reasoning_content":\1', sent)
    if path == MESSAGES and sent.startswith(("event: message_start", "event: message_delta")):
        return _with_anthropic_usage(sent)
    if isinstance(sent, str):
        return sent
    if hasattr(sent, "response"):
        body = sent.model_dump(mode="json", by_alias=True)
        _complete_response(body["response"], attempt)
        data = to_json(body).decode()
    else:
        data = sent.model_dump_json(by_alias=True)
    return f"event: {sent.type}\n{_DATA}{data}\n\n"


def last_events(events: list[str], attempt: Attempt) -> str:
    """Those that follow the last token. The report goes in the last chunk."""
    chunks = [index for index, each in enumerate(events) if each.startswith(_DATA + "{")]
    if chunks:
        chunk = from_json(events[chunks[-1]].removeprefix(_DATA))
        _add_reports(chunk, attempt)
        events[chunks[-1]] = f"{_DATA}{to_json(chunk).decode()}\n\n"
    if attempt.request.path == RESPONSES:  # A client may wait for it.
        events.append(f"{_DATA}[DONE]\n\n")
    return "".join(events)


def _add_reports(body: Object, attempt: Attempt) -> None:
    options, report, usage = attempt.request.options, attempt.report, body.get("usage")
    if options.report:
        body["speculation"] = report and {  # Better none than one of made-up zeros.
            "lane": attempt.lane.name,
            "method": attempt.lane.method,
            **report.spec_decode.summary(),
            "prefill": "remote" if report.transferred_prompt_tokens else "local",
            "transferred_prompt_tokens": report.transferred_prompt_tokens,
        }
    if not usage:
        return
    details = usage["prompt_tokens_details"] = usage.get("prompt_tokens_details") or {}
    details |= {"cached_tokens": min(attempt.cached_tokens, usage["prompt_tokens"]), "audio_tokens": None}
    if options.prediction:
        usage["completion_tokens_details"] = {
            **(usage.get("completion_tokens_details") or {}),
            "accepted_prediction_tokens": report.accepted_prediction_tokens if report else 0,
            "rejected_prediction_tokens": report.rejected_prediction_tokens if report else 0,
        }


def _with_anthropic_usage(sent: str) -> str:
    name, _, data = sent.partition(_DATA)
    body = from_json(data)
    usage = body.get("message", body)["usage"]
    usage.setdefault("cache_creation_input_tokens", 0)
    if "delta" in body:
        usage["total_tokens"] = sum(usage.values())
    return f"{name}{_DATA}{to_json(body).decode()}\n\n"


def _complete_response(response: Object, attempt: Attempt) -> Object:
    request = attempt.request
    response["completed_at"] = int(time.time()) if response["status"] == "completed" else None
    response["max_output_tokens"] = request.features.max_tokens
    response["text"] = {"format": {"type": "text"}} | (response["text"] or {})
    response["top_logprobs"] = response["top_logprobs"] or 0
    response["store"] = False
    for name in ("billing", "conversation", "error", *_ECHOED_SETTINGS):
        response.setdefault(name, request.payload.get(name))
    return response
