"""Refuses a message whose role the chat template would pass over without a word."""

from typing import Any

from vllm.entrypoints.serve.tokenize.protocol import TokenizeChatRequest

from draftlane.frontend.http.errors import ApiError
from draftlane.frontend.http.schema import Object

_USUAL = ("system", "developer", "user", "assistant", "tool")
"""vLLM makes `developer` a system message where the template lacks it."""
MAX_OTHER_ROLES = 8
"""Each is tried on the template."""


async def check_roles(messages: list[Object], tokenization: Any) -> None:
    """`tokenization` is what answers vLLM's `/tokenize`."""
    places = {
        str(each.get("role")): index for index, each in enumerate(messages) if each.get("role") not in _USUAL
    }
    for role, index in list(places.items())[:MAX_OTHER_ROLES]:
        one, other = [await _tokens(role, content, tokenization) for content in ("one", "another")]
        if one is not None and one == other:
            message = f"The model's chat template would leave out `messages.{index}`, whose role is `{role}`."
            raise ApiError(400, f"{message} Use system, user, assistant or tool.", f"messages.{index}.role")


async def _tokens(role: str, content: str, tokenization: Any) -> list[int] | None:
    """None if the template raises, which it will also do for the request if that is at fault."""
    try:
        messages = [{"role": "user", "content": "hi"}, {"role": role, "content": content}]
        answer = await tokenization.create_tokenize(TokenizeChatRequest(messages=messages), None)
    except Exception:
        return None
    return getattr(answer, "tokens", None)
