"""Restates what clients send, and vLLM would refuse or pass over. Each function edits the payload. Pure."""

from pydantic_core import from_json

from draftlane.frontend.http.errors import ApiError
from draftlane.frontend.http.schema import Object
from draftlane.frontend.request.checks import GUIDED

_CLIENT_TOOLS = ("function", "custom", "namespace", None)
"""Agents also offer tools that only a vendor can run. A tool without a type is vLLM's to judge."""
_INCLUDED = ("message.output_text.logprobs",)
"""All else that `include` can name concerns what a response here never has."""


def guided_fields(payload: Object) -> None:
    structure = {
        name: value for name, value in payload.pop("structured_outputs", {}).items() if value is not None
    }
    if structure.get("json_object") is False:
        del structure["json_object"]
    for field in GUIDED:
        if field in payload:
            value = payload.pop(field)
            if structure.setdefault(field.removeprefix("guided_"), value) != value:
                raise ApiError(400, f"`{field}` contradicts another field. Keep one.", field)
    if structure.get("choice") == []:
        field = "structured_outputs.choice"
        raise ApiError(400, f"`{field}` is empty, so no answer could match it.", field)
    for name in ("json", "structural_tag"):
        if isinstance(structure.get(name), str):
            _check_json_text(f"structured_outputs.{name}", structure[name])
    if structure.keys() == {"whitespace_pattern"}:
        structure |= _stand_in_for_format(payload)
    if structure:
        payload["structured_outputs"] = structure


def _check_json_text(field: str, text: str) -> None:
    """The checks of the body saw only a string. One that says `null` would constrain nothing."""
    try:
        parsed = from_json(text, allow_inf_nan=False)
    except ValueError as error:
        raise ApiError(400, f"`{field}` is not valid JSON: {error}.", field) from None
    if not isinstance(parsed, dict):
        raise ApiError(400, f"`{field}` must be a JSON object.", field)


def _stand_in_for_format(payload: Object) -> Object:
    """vLLM wants a constraint in `structured_outputs`, and puts that of `response_format` over it."""
    match payload.get("response_format"):
        case {"type": "json_schema"}:
            return {"json": {"type": "object"}}
        case {"type": "json_object"}:
            return {"json_object": True}
    return {}


def chat(payload: Object) -> list[str]:
    """Returns the names of what it left out."""
    if payload.get("continue_final_message"):
        payload.setdefault("add_generation_prompt", False)
    if "tools" not in payload and payload.get("tool_choice") == "auto":
        del payload["tool_choice"]
    ignored = _keep_client_tools(payload)
    if not payload.get("logprobs") and payload.get("top_logprobs"):  # vLLM would refuse that.
        del payload["top_logprobs"]
        ignored.append("top_logprobs")
    return ignored


def responses(payload: Object) -> list[str]:
    """Returns the names of what it left out."""
    if isinstance(payload.get("include"), list):
        payload["include"] = [name for name in _INCLUDED if name in payload["include"]]
    ignored = _keep_client_tools(payload)
    for tool in _tools(payload):
        if tool.get("type") == "function":
            tool.setdefault("parameters", None)
        elif tool.get("type") == "custom" and isinstance(tool.get("format"), dict):
            _describe_grammar(tool)
    return ignored


def _describe_grammar(tool: Object) -> None:
    """vLLM cannot hold a custom tool's input to a grammar, but the model can read it."""
    if tool["format"].get("type") == "grammar":
        grammar = tool.pop("format")
        rule = f"The input must follow this {grammar.get('syntax')} grammar:\n{grammar.get('definition')}"
        tool["description"] = f"{tool.get('description') or ''}\n\n{rule}".lstrip()


def anthropic_tools(payload: Object) -> list[str]:
    """Those that Anthropic defines have a type and no schema. Returns the names of what it left out."""
    return _keep_tools(payload, ["input_schema" in tool or _is_clients(tool) for tool in _tools(payload)])


def _keep_client_tools(payload: Object) -> list[str]:
    return _keep_tools(payload, [_is_clients(tool) for tool in _tools(payload)])


def _is_clients(tool: Object) -> bool:
    return tool.get("type") in _CLIENT_TOOLS


def _tools(payload: Object) -> list[Object]:
    tools: list[Object] = payload.get("tools", [])
    return tools


def _keep_tools(payload: Object, wanted: list[bool]) -> list[str]:
    if all(wanted):
        return []
    tools = payload.pop("tools")
    if any(wanted):
        payload["tools"] = [tool for tool, keep in zip(tools, wanted, strict=True) if keep]
    else:
        payload.pop("tool_choice", None)
    return [f"tools.{tool.get('type')}" for tool, keep in zip(tools, wanted, strict=True) if not keep]


def anthropic_thinking(payload: Object) -> int | None:
    """Returns the budget. Clients send one to any model, and only its worker knows whether it can think."""
    thinking = payload.get("thinking", {})
    if thinking.get("type") not in ("enabled", "adaptive"):
        return None
    payload["thinking"] = {"type": "adaptive"}
    payload["chat_template_kwargs"] = {"enable_thinking": True, **payload.get("chat_template_kwargs", {})}
    budget = thinking.get("budget_tokens")
    if budget is not None and (type(budget) is not int or not 0 <= budget < 2**32):
        raise ApiError(400, "`thinking.budget_tokens` must be a count of tokens.", "thinking.budget_tokens")
    return budget
