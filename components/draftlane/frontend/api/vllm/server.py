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
from typing import Any, NoReturn, Self

from starlette.datastructures import State
from vllm.config import VllmConfig
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.entrypoints.launchers.api_server.app_state import init_app_state
from vllm.entrypoints.serve.utils.request_logger import RequestLogger
from vllm.renderers import renderer_from_config

from draftlane.cluster.messages import Lane
from draftlane.engines.vllm.command_line import parser_names
from draftlane.engines.vllm.command_line.flags import VllmFlags
from draftlane.engines.vllm.command_line.serve_parser import serve_parser
from draftlane.engines.vllm.driver.adapters import lora_requests
from draftlane.frontend.api.base import ModelCard, TokenPipeline
from draftlane.frontend.api.checks import CHAT
from draftlane.frontend.api.vllm import logprobs, messages, parsers
from draftlane.frontend.api.vllm.client import RoutedClient
from draftlane.frontend.api.vllm.placeholders import leave_images_to_workers
from draftlane.frontend.api.vllm.roles import check_roles
from draftlane.frontend.api.vllm.routes import ROUTES, TOKENIZE_CHAT, Route
from draftlane.frontend.http.limits import Limits
from draftlane.planning.adapters import Adapter

log = logging.getLogger(__name__)

_DEFAULTS = ("--enable-prompt-tokens-details", "--language-model-only", "--disable-log-stats")


@dataclass(frozen=True)
class ServerSettings:
    """Lanes that have the same share a server."""

    model: str
    context_length: int
    checksums: tuple[str, ...]
    chat_template: str | None
    parser_flags: tuple[str, ...]
    model_flags: tuple[str, ...]
    api_flags: tuple[str, ...]
    adapters: tuple[Adapter, ...]
    folder: Path = field(compare=False)

    @classmethod
    def of(cls, lane: Lane, card: ModelCard) -> Self:
        # A worker of an earlier release names its parsers only in the card.
        parser_flags = parser_names.flags(card.tool_call_parser, card.reasoning_parser)
        return cls(
            lane.model,
            lane.context_length,
            card.checksums,
            card.chat_template,
            parser_flags,
            lane.model_flags,
            lane.api_flags,
            lane.adapters,
            card.folder,
        )

    def shares_renderer_with(self, other: "ServerSettings") -> bool:
        """That holds the tokenizer, and so most of a server's memory.

        From vLLM 0.36 it also holds the chat template and the flags that say how to apply it.
        """
        held = attrgetter("checksums", "model_flags", "chat_template", "api_flags")
        return bool(held(self) == held(other))


class _RenderConfig(VllmConfig):  # type: ignore[misc]
    def __post_init__(self) -> None:
        """vLLM would check here that this node could run the model, and set variables for it."""


class Server:
    def __init__(
        self, settings: ServerSettings, renderer: Any | None, pipeline: TokenPipeline, limits: Limits
    ) -> None:
        """It loads files for seconds, so make it in a thread."""
        args = _parse_args(settings)
        config = _RenderConfig(model_config=_model_config(args, settings))
        self.renderer = renderer or renderer_from_config(config)
        self.keep_alive_seconds = float(args.sse_keep_alive_interval)
        self._logs_outputs = bool(args.enable_log_outputs)
        client = RoutedClient(config, self.renderer, pipeline, limits)
        leave_images_to_workers(client)
        parsers.choose(args, config.model_config.hf_config.model_type, self.renderer.tokenizer)
        self._state = self._state_for_tools = _app_state(client, args, settings)
        if not args.tool_call_parser:
            # A forced call is structured output, but vLLM wants a parser even so. One slows every chunk.
            args = copy.copy(args)
            args.tool_call_parser = parsers.FORCED_CALLS
            self._state_for_tools = _app_state(client, args, settings)

    def passes_text_on(self, route: Route, request: Any) -> bool:
        """Whether a stream is its text as it comes: no parser changes it, and vLLM need not log it."""
        state = self._state_for_tools if getattr(request, "tools", None) else self._state
        parser = getattr(getattr(state, route.serving), "parser_cls", None)
        return parser is None and not self.keep_alive_seconds and not self._logs_outputs

    async def answer(self, route: Route, request: Any) -> Any:
        """vLLM's response, its `ErrorResponse`, or a generator of events."""
        state = self._state_for_tools if getattr(request, "tools", None) else self._state
        if route in (ROUTES[CHAT], TOKENIZE_CHAT):
            await check_roles(request.messages, state.serving_tokenization)
        answer = await getattr(getattr(state, route.serving), route.method)(request, None)
        task = asyncio.current_task()
        if task is not None and task.cancelling():  # vLLM has made an error response of that.
            raise asyncio.CancelledError
        return answer


def _parse_args(settings: ServerSettings) -> Namespace:
    flags = (
        VllmFlags.parse([*settings.model_flags, *settings.api_flags])
        .over([*_DEFAULTS, *settings.parser_flags])
        .argv
    )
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


def _model_config(args: Namespace, settings: ServerSettings) -> Any:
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


def _app_state(client: RoutedClient, args: Namespace, settings: ServerSettings) -> State:
    args.enable_auto_tool_choice = bool(args.tool_call_parser)
    state = State()
    asyncio.run(init_app_state(client, state, args, ("generate",)))
    state.openai_serving_models.lora_requests |= lora_requests(settings.adapters)
    chat, responses = state.openai_serving_chat, state.openai_serving_responses
    anthropic = state.anthropic_serving_messages
    state.online_renderer.parser = parsers.for_requests(state.online_renderer.parser)
    parser = parsers.for_answers(chat.parser_cls, args.reasoning_parser)
    chat.parser_cls = anthropic.parser_cls = responses.parser = parser
    logprobs.adapt(chat, responses, client.renderer.tokenizer)
    messages.adapt(anthropic)
    return state
