"""The routes of vLLM's server that a frontend has. None changes or profiles a server, or fetches a URL."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from openai.types.responses import ResponseOutputMessage, ResponseReasoningItem
from vllm.entrypoints.anthropic.protocol import AnthropicCountTokensRequest, AnthropicMessagesRequest
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.openai.completion.protocol import CompletionRequest
from vllm.entrypoints.openai.responses.protocol import ResponsesRequest
from vllm.entrypoints.serve.tokenize.protocol import (
    DetokenizeRequest,
    TokenizeChatRequest,
    TokenizeCompletionRequest,
)

from draftlane.frontend.http.schema import Object
from draftlane.frontend.request.checks import CHAT, COMPLETIONS, COUNT_TOKENS, MESSAGES, RESPONSES
from draftlane.frontend.vllm.patches.validators import bound_validator

TOKENIZE, DETOKENIZE = "/tokenize", "/detokenize"


@dataclass(frozen=True)
class Route:
    schema: Any
    """vLLM's model of the request."""
    handler: str
    """The object in vLLM's app state that answers it."""
    method: str
    generates: bool = True

    @cached_property
    def fields(self) -> frozenset[str]:
        return frozenset(field.alias or name for name, field in self.schema.model_fields.items())


ROUTES = {
    CHAT: Route(ChatCompletionRequest, "openai_serving_chat", "create_chat_completion"),
    COMPLETIONS: Route(CompletionRequest, "openai_serving_completion", "create_completion"),
    RESPONSES: Route(ResponsesRequest, "openai_serving_responses", "create_responses"),
    MESSAGES: Route(AnthropicMessagesRequest, "anthropic_serving_messages", "create_messages"),
    COUNT_TOKENS: Route(
        AnthropicCountTokensRequest, "anthropic_serving_messages", "count_tokens", generates=False
    ),
    TOKENIZE: Route(TokenizeCompletionRequest, "serving_tokenization", "create_tokenize", generates=False),
    DETOKENIZE: Route(DetokenizeRequest, "serving_tokenization", "create_detokenize", generates=False),
}
TOKENIZE_CHAT = Route(TokenizeChatRequest, "serving_tokenization", "create_tokenize", generates=False)

for _route in (*ROUTES.values(), TOKENIZE_CHAT):
    bound_validator(_route.schema)
for _item in (ResponseOutputMessage, ResponseReasoningItem):  # vLLM validates these apart.
    bound_validator(_item)


def route_for(path: str, payload: Object) -> Route:
    if path == TOKENIZE and "messages" in payload:
        return TOKENIZE_CHAT
    return ROUTES[path]
