"""vLLM's API server for one model, as a lane's workers were launched: its template, parsers and defaults."""

import asyncio
import copy
import json
import logging
from argparse import Namespace
from dataclasses import dataclass, field
from functools import cache
from operator import attrgetter
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from typing import Any, NoReturn, Self

from pydantic import BaseModel
from pydantic_core import to_json
from starlette.datastructures import State
from vllm.config import VllmConfig
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.entrypoints.launchers.api_server.app_state import init_app_state
from vllm.entrypoints.serve.engine.protocol import ErrorResponse
from vllm.entrypoints.serve.utils.request_logger import RequestLogger
from vllm.entrypoints.serve.utils.sse_keep_alive import with_sse_keep_alive
from vllm.renderers import renderer_from_config

from draftlane.cluster.messages import Lane
from draftlane.engines.vllm.command_line.serve_parser import serve_parser
from draftlane.engines.vllm.driver.adapters import lora_requests
from draftlane.frontend.dynamo.card import ModelCard
from draftlane.frontend.request.checks import CHAT
from draftlane.frontend.vllm import answers, errors
from draftlane.frontend.vllm.chunks import Chunks, chunks
from draftlane.frontend.vllm.client import LaneClient
from draftlane.frontend.vllm.patches import logprobs, messages, override, parsers
from draftlane.frontend.vllm.patches.placeholders import leave_images_to_workers
from draftlane.frontend.vllm.patches.rendering import render_small_prompts_at_once
from draftlane.frontend.vllm.roles import check_roles
from draftlane.frontend.vllm.routes import ROUTES, TOKENIZE_CHAT
from draftlane.frontend.vllm.text_chunks import TextChunks, is_one_text
from draftlane.planning.adapters import Adapter

log = logging.getLogger(__name__)

_DEFAULTS = ("--enable-prompt-tokens-details", "--language-model-only", "--disable-log-stats")


@dataclass(frozen=True)
class ServingSettings:
    """Lanes that have the same share a server."""

    model: str
    context_length: int
    checksums: tuple[str, ...]
    chat_template: str | None
    model_flags: tuple[str, ...]
    api_flags: tuple[str, ...]
    adapters: tuple[Adapter, ...]
    folder: Path = field(compare=False)

    @classmethod
    def of(cls, lane: Lane, card: ModelCard) -> Self:
        return cls(
            lane.model,
            lane.context_length,
            card.checksums,
            card.chat_template,
            lane.model_flags,
            lane.api_flags,
            lane.adapters,
            card.folder,
        )

    def shares_renderer_with(self, other: "ServingSettings") -> bool:
        """That holds the tokenizer, and so most of a server's memory.

        From vLLM 0.36 it also holds the chat template and the flags that say how to apply it.
        """
        held = attrgetter("checksums", "model_flags", "chat_template", "api_flags")
        return bool(held(self) == held(other))


class _RenderConfig(VllmConfig):  # type: ignore[misc]
    def __post_init__(self) -> None:
        """vLLM would check here that this node could run the model, and set variables for it."""


class Serving:
    def __init__(self, settings: ServingSettings, renderer: Any | None) -> None:
        """It loads files for seconds, so make it in a thread."""
        args = _parse_args(settings)
        self.model_config = _model_config(args, settings)
        config = _RenderConfig(model_config=self.model_config)
        if renderer is None:
            renderer = renderer_from_config(config)
            render_small_prompts_at_once(renderer)
        self.renderer = renderer
        self.input_processor = SimpleNamespace(  # What beam search reads of it.
            generation_config_fields=self.model_config.try_get_generation_config(),
            resolve_watermarking=lambda params: False,
        )
        self._keep_alive_seconds = float(args.sse_keep_alive_interval)
        self._logs_outputs = bool(args.enable_log_outputs)
        engine = SimpleNamespace(  # What vLLM reads of its engine at the start.
            vllm_config=config,
            model_config=self.model_config,
            renderer=renderer,
            input_processor=self.input_processor,
        )
        parsers.choose(args, self.model_config.hf_config.model_type, renderer.tokenizer)
        self._state = self._state_for_tools = _app_state(engine, args, settings)
        if not args.tool_call_parser:
            # A forced call is structured output, but vLLM wants a parser even so. One slows every chunk.
            args = copy.copy(args)
            args.tool_call_parser = parsers.FORCED_CALLS
            self._state_for_tools = _app_state(engine, args, settings)

    async def answer(self, client: LaneClient) -> bytes | Chunks:
        """The whole body, or a stream."""
        request = client.attempt.request
        state = self._state_for_tools if "tools" in request.payload else self._state
        handler = copy.copy(getattr(state, request.route.handler))
        handler.engine_client = client
        if request.images.parts:
            leave_images_to_workers(handler, client)
        with errors.restated():
            asked = request.for_vllm(client.attempt.lane)
            if request.route in (ROUTES[CHAT], TOKENIZE_CHAT):
                await check_roles(asked.messages, state.serving_tokenization)
            answer = await getattr(handler, request.route.method)(asked, None)
        task = asyncio.current_task()
        if task is not None and task.cancelling():  # vLLM has made an error response of that.
            raise asyncio.CancelledError
        if isinstance(answer, ErrorResponse):
            raise errors.from_response(answer)
        if isinstance(answer, BaseModel):
            return to_json(answers.whole(answer, client.attempt))
        is_plain_text = self._passes_text_on(handler) and is_one_text(request.path, request.payload)
        events = with_sse_keep_alive(answer, self._keep_alive_seconds)
        return chunks(events, client, TextChunks() if is_plain_text else None)

    def _passes_text_on(self, handler: Any) -> bool:
        """Whether a stream is its text as it comes: no parser changes it, and vLLM need not log it."""
        parser = getattr(handler, "parser_cls", None)
        return parser is None and not self._keep_alive_seconds and not self._logs_outputs


def _parse_args(settings: ServingSettings) -> Namespace:
    flags = [*_DEFAULTS, *settings.model_flags, *settings.api_flags]  # The last of a name counts.
    args: Namespace = copy.deepcopy(_parser().parse_args(["--model", str(settings.folder), *flags]))
    args.served_model_name = [settings.model]
    # vLLM takes a template without any Jinja for the name of a file.
    args.chat_template = settings.chat_template and "{#- -#}" + settings.chat_template
    if args.enable_log_requests:
        _show_request_log()
    return args


def _show_request_log() -> None:
    """It is at INFO, and unless the operator says otherwise only vLLM's warnings are shown."""
    logger = logging.getLogger(RequestLogger.__module__)
    if not logger.isEnabledFor(logging.INFO):
        logger.setLevel(logging.INFO)
        logger.handlers, logger.propagate = list(logging.root.handlers), False


@cache
def _parser() -> Any:
    def refuse(message: str) -> NoReturn:
        raise ValueError(message)

    parser = serve_parser()
    parser.error = refuse
    return parser


def _model_config(args: Namespace, settings: ServingSettings) -> Any:
    try:
        model_config = AsyncEngineArgs.from_cli_args(args).create_model_config()
    except (ValueError, OSError) as error:
        # Another engine, or a later vLLM, may run what this one does not know. Its tokenizer is enough here.
        cause = str(error).strip()[:200]
        log.warning(
            "vLLM cannot read the config of %s, so it is served as a text model: %s", settings.model, cause
        )
        model_config = _text_model_config(args, settings.folder)
    model_config.max_model_len = settings.context_length
    return model_config


def _text_model_config(args: Namespace, folder: Path) -> Any:
    own = json.loads((folder / "config.json").read_bytes())
    own = own.get("text_config", {}) | own
    config = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "bos_token_id": None}
    config |= {"vocab_size": own.get("vocab_size", 2**20), "eos_token_id": own.get("eos_token_id")}
    with TemporaryDirectory(prefix="draftlane-") as stand_in:
        Path(stand_in, "config.json").write_text(json.dumps(config))
        engine_args = AsyncEngineArgs.from_cli_args(args)
        engine_args.model, engine_args.tokenizer, engine_args.hf_overrides = stand_in, str(folder), {}
        model_config = engine_args.create_model_config()
    model_config.model = str(folder)  # For its generation config.
    return model_config


def _app_state(client: Any, args: Namespace, settings: ServingSettings) -> State:
    args.enable_auto_tool_choice = bool(args.tool_call_parser)
    state = State()
    asyncio.run(init_app_state(client, state, args, ("generate",)))
    state.openai_serving_models.lora_requests |= lora_requests(settings.adapters)
    chat, responses = state.openai_serving_chat, state.openai_serving_responses
    anthropic = state.anthropic_serving_messages
    state.online_renderer.parser = parsers.for_requests(state.online_renderer.parser)
    parser = parsers.for_answers(chat.parser_cls, args.tool_call_parser, args.reasoning_parser)
    override(chat, "parser_cls", parser)
    override(anthropic, "parser_cls", parser)
    override(responses, "parser", parser)
    logprobs.adapt(chat, responses, client.renderer.tokenizer)
    messages.adapt(anthropic)
    return state
