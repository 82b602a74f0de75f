"""Makes vLLM's renderer stop at an image's placeholder, and leave the image itself to a worker.

vLLM would load the model's code and its processor here, and pass on tensors many times the file's size.
"""

import copy
import sys
from typing import Any, NoReturn

from vllm.renderers import chat_utils

from draftlane.cluster.inputs import IMAGE_NUMBER
from draftlane.frontend.http.errors import ApiError
from draftlane.frontend.vllm.client import LaneClient
from draftlane.frontend.vllm.patches import override


def _refuse() -> NoReturn:
    raise ApiError(400, "A part of a message is neither text nor an image. Correct its `type`.")


class _UrlTracker(chat_utils.AsyncMultiModalItemTracker):  # type: ignore[misc]
    """Collects the URLs of a conversation's images, in the order of their placeholders."""

    def __init__(self, model_config: Any, *arguments: Any, **options: Any) -> None:
        super().__init__(model_config, *arguments, **options)
        self._attempt = getattr(model_config, "draftlane_attempt", None)
        self._urls: list[str] = []

    def add(self, modality: str, item: Any) -> str | None:
        """`item` is the call that would fetch the image. Only those that we have checked may pass."""
        attempt, url = self._attempt, item.args[0]
        if (
            not attempt
            or modality != "image"
            or all(url != part.url for part in attempt.request.images.parts)
        ):
            _refuse()
        self._urls.append(url)
        placeholder: str | None = attempt.lane.images.placeholder
        return placeholder and placeholder.replace(IMAGE_NUMBER, str(len(self._urls)))

    async def resolve_items(self) -> tuple[dict[str, list[str]] | None, None]:
        return ({"image": self._urls} if self._urls else None), None


override(
    sys.modules[chat_utils.parse_chat_messages_async.__module__], "AsyncMultiModalItemTracker", _UrlTracker
)


def leave_images_to_workers(handler: Any, client: LaneClient) -> None:
    """Gives one request's handler a renderer of its own, whose engine input has the URLs under `images`."""

    async def process(tokens: list[int], media: dict[str, list[str]], **_: Any) -> dict[str, Any]:
        prompt = {"type": "token", "prompt_token_ids": tokens, "images": media["image"]}
        if not client.attempt.request.route.generates:
            prompt["prompt_token_ids"] = await client.tokens_with_images(prompt)
        return prompt

    online = copy.copy(handler.online_renderer)
    renderer = copy.copy(online.renderer)
    renderer.model_config = copy.copy(renderer.model_config)
    renderer.model_config.draftlane_attempt = client.attempt
    override(renderer, "_process_multimodal_async", process)
    handler.online_renderer, online.renderer = online, renderer
