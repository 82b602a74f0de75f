"""What a request must keep to before any costly work is done for it. Pure."""

from collections.abc import Sequence
from typing import Any

from pydantic_core import to_json

from draftlane.frontend.http.errors import ApiError
from draftlane.frontend.http.limits import MAX_ENTRIES, MAX_PHRASE_BYTES, Limits
from draftlane.frontend.http.schema import Object
from draftlane.frontend.request.fields import PredictionField, SpeculationField

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
RESPONSES, MESSAGES, COUNT_TOKENS = "/v1/responses", "/v1/messages", "/v1/messages/count_tokens"

COMPLETION_MAX_TOKENS = 16
"""The default of `/v1/completions`, at OpenAI and in vLLM."""
GUIDED = ("guided_json", "guided_regex", "guided_choice", "guided_grammar", "guided_whitespace_pattern")
"""The older spelling of `structured_outputs`."""

_NO_EFFECT: dict[str, Any] = {
    "echo": False,
    "best_of": 1,
    "suffix": "",
    "modalities": ["text"],
    "use_beam_search": False,
    "length_penalty": 1,
    "background": False,
    "truncation": "disabled",
}
"""The one value of each that asks for nothing. Clients send those."""
_EMPTY_MEANS_UNSET = ("stop", "stop_sequences", "stop_token_ids", "tools", "logit_bias", "bad_words")
_IMAGES = {"image_url", "image", "input_image"}
_OTHER_MEDIA = {"image_embeds", "audio_url", "input_audio", "video_url", "file", "input_file", "document"}
_RENDERED = ("messages", "input", "system", "instructions", "tools", "documents", "chat_template_kwargs")
_STRUCTURED = ("response_format", "structured_outputs", "text", "output_config", *GUIDED)


def without_unset(sent: Object) -> Object:
    return {name: value for name, value in sent.items() if not _is_unset(name, value)}


def _is_unset(name: str, value: Any) -> bool:
    if name in _EMPTY_MEANS_UNSET:
        return value in (None, "", [], {})
    return value is None or value == _NO_EFFECT.get(name)


def check_sizes(payload: Object, limits: Limits) -> None:
    """Before the fields are validated, which takes time for each of their entries."""
    for field, value in payload.items():
        if field in MAX_ENTRIES and isinstance(value, list | dict) and len(value) > MAX_ENTRIES[field]:
            raise ApiError(
                400, f"`{field}` has {len(value)} entries, and may have {MAX_ENTRIES[field]}.", field
            )
        if field in ("bad_words", "stop", "stop_sequences") and len(to_json(value)) > MAX_PHRASE_BYTES:
            raise ApiError(400, f"`{field}` may take {MAX_PHRASE_BYTES} bytes in all. Shorten it.", field)
        if field in _STRUCTURED and len(to_json(value)) > limits.max_schema_bytes:
            problem = f"`{field}` is larger than {limits.max_schema_bytes} bytes"
            raise ApiError.over_limit(400, problem, "max_schema_bytes", field)


def image_parts(payload: Object) -> dict[str, Object]:
    """By their place in the request, in any of the three APIs. Other media are refused."""
    found: dict[str, Object] = {}
    for field in ("messages", "input", "system"):
        _collect_images(payload.get(field), field, found)
    return found


def _collect_images(parts: Any, field: str, found: dict[str, Object]) -> None:
    for index, part in enumerate(parts if isinstance(parts, list) else ()):
        if not isinstance(part, dict):
            continue
        # vLLM knows a part that has no type by its key.
        kinds = [part["type"]] if isinstance(part.get("type"), str) else part
        for kind in _OTHER_MEDIA.intersection(kinds):
            message = f"`{field}.{index}` is `{kind}`, which is not supported. Send text or images."
            raise ApiError(400, message, f"{field}.{index}", "unsupported_parameter")
        if _IMAGES.intersection(kinds):
            found[f"{field}.{index}"] = part
        for inner in ("content", "output"):
            _collect_images(part.get(inner), f"{field}.{index}.{inner}", found)


def prompts_in(payload: Object) -> Sequence[object]:
    """A completion may bring several. A conversation is one, with all that its template renders."""
    prompt = payload.get("prompt", payload.get("tokens"))
    if prompt is None or "messages" in payload or "input" in payload:
        return [[payload.get(name) for name in _RENDERED]]
    if isinstance(prompt, list) and prompt and not isinstance(prompt[0], int):
        return prompt
    return [prompt]


def prompt_bytes(payload: Object) -> int:
    """Of all that is tokenised for the longest prompt."""
    return max(len(to_json(prompt)) for prompt in prompts_in(payload))


def count_choices(n: int, payload: Object, limits: Limits) -> int:
    choices = n * len(prompts_in(payload))
    if choices > limits.max_choices:
        problem = f"The request asks for {choices} choices, and may ask for {limits.max_choices}"
        raise ApiError.over_limit(400, problem, "max_choices", "n" if n > 1 else "prompt")
    return choices


def check_report(path: str, speculation: SpeculationField, payload: Object) -> None:
    if not speculation.report:
        return
    if path not in (CHAT, COMPLETIONS):
        raise ApiError.unsupported("speculation.report", f"Use {CHAT} or {COMPLETIONS}.")
    if len(prompts_in(payload)) > 1:
        raise ApiError(400, "`speculation.report` covers one prompt. Send each alone.", "speculation.report")


def prediction_text(prediction: PredictionField | None, payload: Object, limits: Limits) -> str:
    if prediction is None:
        return ""
    text = "".join(part.text for part in prediction.content)
    if len(text.encode()) > limits.max_prediction_bytes:
        problem = f"`prediction` is larger than {limits.max_prediction_bytes} bytes"
        raise ApiError.over_limit(400, problem, "max_prediction_bytes", "prediction")
    if text and len(prompts_in(payload)) > 1:
        raise ApiError(400, "`prediction` covers one prompt. Send each alone.", "prediction")
    return text
