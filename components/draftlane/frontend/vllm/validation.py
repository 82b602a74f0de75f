"""Holds a request to the frontend's limits, takes Draftlane's fields out, and restates the rest for vLLM."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, StrictInt, StrictStr, ValidationError
from pydantic_core import to_json

from draftlane.cluster.messages import CONTEXT_EXCEEDED, Lane, RequestOptions, RoutingFeatures
from draftlane.frontend.http.body import let_the_loop_run, parse_object
from draftlane.frontend.http.errors import ApiError
from draftlane.frontend.http.limits import Limits
from draftlane.frontend.http.schema import FAIL_FAST, Many, Object
from draftlane.frontend.request import checks, history, restate
from draftlane.frontend.request.checks import CHAT, COMPLETIONS, COUNT_TOKENS, MESSAGES, RESPONSES
from draftlane.frontend.request.features import routing_features
from draftlane.frontend.request.fields import PredictionField, SpeculationField
from draftlane.frontend.request.images import Images
from draftlane.frontend.retry import refused
from draftlane.frontend.teams.fair_queue import Ticket
from draftlane.frontend.teams.team import Caller, Tenant
from draftlane.frontend.vllm import errors
from draftlane.frontend.vllm.routes import ROUTES, Route, route_for

_QUICK_BYTES = 2**13
"""A body of this size is rendered in a few milliseconds."""
_LOGPROB_FIELDS = ("logprobs", "top_logprobs", "prompt_logprobs", "logprob_token_ids")
_HARMLESS = {
    "user",
    "metadata",
    "store",
    "service_tier",
    "safety_identifier",
    "cache_control",
    "stream_options",
}
_HARMLESS |= {"prompt_cache_key", "prompt_cache_retention", "speculation"}
"""They cannot change an answer, so ignoring them is no news."""
_REFUSED = {
    "kv_transfer_params": "Draftlane pairs prefill and decode workers itself.",
    "ec_transfer_params": "Draftlane has no encoder workers.",
    "prompt_embeds": "Send text or token ids.",
    "background": "Responses are not stored.",
    "previous_response_id": "Responses are not stored, so send the whole conversation.",
    "conversation": "Responses are not stored, so send all of its turns.",
}


class _Outline(BaseModel):
    """The fields that the frontend reads, as leniently as vLLM does.

    The long ones are here to stop at their first wrong entry. vLLM would make an error of each.
    """

    model_config = ConfigDict(allow_inf_nan=False)

    model: str | None = None
    stream: bool = False
    n: Annotated[int, Field(gt=0)] = 1
    seed: int | None = None
    temperature: float | None = None
    min_tokens: int = 0
    priority: int | None = None
    cache_salt: str | None = None
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    max_output_tokens: int | None = None
    speculation: SpeculationField = SpeculationField()
    prediction: PredictionField | None = None

    messages: Annotated[Many[Object], Field(min_length=1)] | None = None
    input: str | Many[Object] | None = None
    tools: Many[Object] | None = None
    prompt: str | Many[StrictInt] | Many[StrictStr] | Many[Many[StrictInt]] | None = None
    tokens: Many[int] | None = None
    logit_bias: Annotated[dict[int, float], FAIL_FAST] | None = None
    allowed_token_ids: Many[int] | None = None
    logprob_token_ids: Many[int] | None = None
    text: Object | None = None
    output_config: Object | None = None
    thinking: Object | None = None
    chat_template_kwargs: Object | None = None
    structured_outputs: Object | None = None


_NUMBERS = {"n", "seed", "temperature", "max_tokens", "max_completion_tokens", "max_output_tokens"}


@dataclass(frozen=True)
class Request:
    path: str
    route: Route
    payload: Object
    """What vLLM gets of the body."""
    stream: bool
    features: RoutingFeatures
    options: RequestOptions
    """As far as the body alone settles them."""
    body_bytes: int
    prompt_bytes: int
    ignored: Collection[str]
    """The names of the fields, and the types of the tools, that were left out."""
    images: Images
    tenant: Tenant
    choices: int

    @property
    def is_much_work(self) -> bool:
        """For vLLM's serving code, which would hold up every stream with it."""
        has_all_logprobs_at_once = not self.stream and any(map(self.payload.get, _LOGPROB_FIELDS))
        brings_template = "chat_template" in self.payload
        return self.body_bytes > _QUICK_BYTES or has_all_logprobs_at_once or brings_template

    @property
    def holds_whole_answer(self) -> bool:
        """A stream of the Responses API repeats all of it at the end."""
        return not self.stream or self.path == RESPONSES

    @property
    def searches_beams(self) -> bool:
        return "use_beam_search" in self.payload

    @property
    def size_class(self) -> int:
        """Each spans a factor of 4."""
        return self.body_bytes.bit_length() // 2

    def ticket(self, lanes: tuple[str, ...], arrived: float) -> Ticket:
        team, priority = self.tenant.caller.team, self.options.priority
        all_prompts = min(self.choices * self.prompt_bytes, self.body_bytes)
        return Ticket(team, lanes, priority, arrived, self.choices, all_prompts)

    def check_size(self, context_length: int, limits: Limits) -> None:
        """Tokenizing takes a hundred times a prompt's size in memory, only for it to be refused."""
        may_overflow = not self.route.generates or "truncate_prompt_tokens" in self.payload
        limit = limits.prompt_bytes(context_length, may_overflow or self.payload.get("truncation") == "auto")
        if self.prompt_bytes > limit:
            raise refused(
                f"{CONTEXT_EXCEEDED} {context_length} tokens. However, your prompt contains "
                f"{self.prompt_bytes} bytes. Please reduce the length of the input prompt. "
                f"The frontend's --max-prompt-bytes allows {limit}."
            )

    def check_max_tokens(self, lane: Lane) -> None:
        max_tokens = self.features.max_tokens or 0
        if self.route.generates and max_tokens > lane.context_length:
            raise refused(
                f"{CONTEXT_EXCEEDED} {lane.context_length} tokens, but `max_tokens` asks for {max_tokens}. "
                "Ask for fewer, or leave it out."
            )

    def for_vllm(self, lane: Lane) -> Any:
        """A new one each time, since vLLM changes it."""
        payload = dict(self.payload)
        if lane.adapter(self.features.model) is None:
            payload["model"] = lane.model
        if self.path in (COMPLETIONS, MESSAGES):  # vLLM has no way to leave these open.
            payload.setdefault("max_tokens", lane.context_length)
        try:
            return self.route.schema.model_validate(payload)
        except Exception as error:  # Its validators assume the shape that they have yet to check.
            raise errors.invalid_body(error) from None


def validate(path: str, body: bytes, limits: Limits, models: Collection[str], caller: Caller) -> Request:
    """A request may leave `model` out if `models`, those that are served, has just one."""
    sent = parse_object(body, limits)
    payload = checks.without_unset(sent)
    route = route_for(path, payload)
    ignored = _drop_unknown_fields(path, route, payload)
    checks.check_sizes(payload, limits)
    try:
        outline = _Outline.model_validate(payload)
    except ValidationError as error:
        raise ApiError.from_validation(error) from None
    let_the_loop_run(body)
    payload |= outline.model_dump(include=_NUMBERS, exclude_unset=True)
    payload["model"] = model = outline.model or _only_model(models)
    for field in _REFUSED.keys() & {*payload, *_object(payload.get("vllm_xargs"))}:
        raise ApiError.unsupported(field, _REFUSED[field])
    images = Images(payload, limits)
    choices = checks.count_choices(outline.n, payload, limits)
    checks.check_report(path, outline.speculation, payload)
    prediction = checks.prediction_text(outline.prediction, payload, limits)

    if path == COMPLETIONS and "max_tokens" not in sent:
        payload["max_tokens"] = max(checks.COMPLETION_MAX_TOKENS, outline.min_tokens)
    if not outline.stream:
        payload.pop("stream_options", None)
    thinking_budget = None
    restate.guided_fields(payload)
    if path == CHAT:
        history.chat_turns(payload)
        ignored += restate.chat(payload)
    elif path == RESPONSES:
        ignored += history.responses_items(payload) + restate.responses(payload)
    elif path in (MESSAGES, COUNT_TOKENS):
        ignored += history.anthropic_turns(payload) + restate.anthropic_tools(payload)
        thinking_budget = restate.anthropic_thinking(payload)

    tenant = Tenant(caller, outline.cache_salt or None, _end_user(sent))
    features = routing_features(model, outline.speculation, payload, bool(prediction), tenant.digest)
    if images.parts:
        features = features.model_copy(update={"images": len(images.parts)})
    if thinking_budget:  # It is no longer in the payload.
        features = features.model_copy(update={"fields": features.fields | {"thinking.budget_tokens"}})
    if not route.generates:  # Any lane can count tokens.
        features = features.model_copy(update={"fields": frozenset()})
    options = RequestOptions(
        drafts=outline.speculation.enabled,
        report=bool(outline.speculation.report),
        kind=features.kind,
        thinking_budget=thinking_budget,
        prediction=prediction,
        priority=caller.team.priority_of(outline.priority),
    )
    prompt_bytes = checks.prompt_bytes(payload) - images.url_bytes
    let_the_loop_run(body)
    payload = {name: value for name, value in payload.items() if name in route.fields}
    payload.pop("cache_salt", None)  # vLLM would refuse some characters, which do no harm once hashed.
    return Request(
        path=path,
        route=route,
        payload=payload,
        stream=outline.stream,
        features=features,
        options=options,
        body_bytes=len(body),
        prompt_bytes=prompt_bytes,
        ignored=ignored,
        images=images,
        tenant=tenant,
        choices=choices,
    )


def _drop_unknown_fields(path: str, route: Route, payload: Object) -> list[str]:
    known = {*route.fields, "speculation"}
    expected = _HARMLESS
    if path in (CHAT, COMPLETIONS):
        known |= {"prediction", *checks.GUIDED}
    elif path == RESPONSES:
        known.add("conversation")
    elif path == COUNT_TOKENS:  # Clients send the request whose tokens they want counted.
        expected = _HARMLESS | ROUTES[MESSAGES].fields
    unknown = [name for name in payload if name not in known]
    for name in unknown:
        del payload[name]
    return [name for name in unknown if name not in expected]


def _end_user(sent: Object) -> str | None:
    """A gateway may name itself in one of these fields, and its user in another."""
    names = [sent.get("safety_identifier"), sent.get("user"), _object(sent.get("metadata")).get("user_id")]
    return to_json(names).decode() if any(name not in (None, "") for name in names) else None


def _only_model(models: Collection[str]) -> str:
    if len(models) > 1:
        raise ApiError(400, f"`model` is missing. Served here: {', '.join(models)}.", "model")
    return next(iter(models), "")


def _object(value: Any) -> Object:
    return value if isinstance(value, dict) else {}
