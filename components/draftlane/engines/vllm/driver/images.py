"""The worker's half of vLLM's renderer: it decodes a prompt's images, and gives them their tokens."""

import asyncio
import time
from collections.abc import Sequence
from typing import Any

from vllm.model_executor.model_loader import get_model_cls
from vllm.renderers.chat_utils import parse_chat_messages

from draftlane.cluster.inputs import IMAGE_NUMBER, ImageSupport
from draftlane.engines.base import ImagePrompt

_UNLIKELY_NUMBER = 987654321


def image_support(llm: Any) -> ImageSupport | None:
    model, processor = llm.model_config, llm.renderer.mm_processor
    limits = processor.info.allowed_mm_limits if processor else {}
    limit = limits.get("image") or limits.get("vision_chunk")
    if not limit or model.is_encoder_decoder:
        return None
    placeholder = get_model_cls(model).get_placeholder_str("image", _UNLIKELY_NUMBER)
    settings = model.multimodal_config
    return ImageSupport(
        limit=limit,
        placeholder=placeholder and placeholder.replace(str(_UNLIKELY_NUMBER), IMAGE_NUMBER),
        processing=repr((settings.mm_processor_kwargs, settings.media_io_kwargs)),
        allowed_domains=tuple(model.allowed_media_domains or ()),
        allowed_folder=model.allowed_local_media_path,
    )


async def read_images(llm: Any, prompt: list[int], urls: Sequence[str]) -> ImagePrompt:
    parts = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    _, images, _ = await asyncio.to_thread(
        parse_chat_messages, [{"role": "user", "content": parts}], llm.model_config, "openai"
    )
    # vLLM's other cache assumes that the engine core gets whatever was processed. We may yet refuse it.
    inputs = await llm.renderer.process_for_engine_async(
        {"prompt_token_ids": prompt, "multi_modal_data": images}, time.time(), skip_mm_cache=True
    )
    return ImagePrompt(inputs["prompt_token_ids"], inputs)
