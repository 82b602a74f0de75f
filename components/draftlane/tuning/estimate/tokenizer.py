"""Turns conversations into the tokens that a model would have read and written.

`transformers` would import torch, so this renders the chat template itself, with the same helpers.
"""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import date
from os.path import commonprefix
from pathlib import Path
from typing import Any, NoReturn

from huggingface_hub import snapshot_download
from huggingface_hub.utils import disable_progress_bars  # type: ignore[attr-defined]
from jinja2 import TemplateError
from jinja2.ext import Extension
from jinja2.nodes import Node
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from tokenizers import Tokenizer

from draftlane.errors import DraftlaneError, UsageError
from draftlane.planning.checkpoints.folders import read_json
from draftlane.tuning.prompts import Conversation, Message
from draftlane.tuning.prompts.messages import with_parsed_arguments

_TOKENIZER, _CONFIG, _TEMPLATE = "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"
_NO_TEMPLATE = "{{ raise_exception('the model has no chat template') }}"


@dataclass(frozen=True)
class Turn:
    """One request, and the answer that it got."""

    prompt: list[int]
    answer: list[int]
    prediction: list[int]
    tenant: str | None = None


class ChatTokenizer:
    def __init__(self, model: str, template: str | None = None) -> None:
        """`model` is a folder or a hub name. `template` replaces its chat template."""
        folder = _tokenizer_folder(model)
        try:
            self._tokenizer = Tokenizer.from_file(str(folder / _TOKENIZER))
        except Exception as error:  # the library raises nothing narrower
            raise DraftlaneError(
                f"Cannot read {_TOKENIZER} of {model} ({error}). Name a model that has one."
            ) from None
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        config = read_json(folder / _CONFIG) if (folder / _CONFIG).exists() else {}
        self._special_tokens = {
            name: token["content"] if isinstance(token, dict) else token
            for name, token in config.items()
            if name.endswith("_token") and isinstance(token, str | dict)
        }
        template = template or _own_template(folder, config) or _NO_TEMPLATE
        self._renders_tool_calls = "tool_calls" in template
        try:
            self._template = _environment().from_string(template)
        except TemplateError as error:
            raise UsageError(
                f"The chat template is not valid ({error}). Give one with --chat-template FILE."
            ) from None

    def turns(self, conversation: Conversation) -> Iterator[Turn]:
        """Each answer, as a request whose prompt is all that came before it. Raises `TemplateError`."""
        messages = [with_parsed_arguments(message) for message in conversation.messages]
        if not self._renders_tool_calls:
            messages = [_with_tool_calls_as_text(message) for message in messages]
        earlier, tokens = "", list[int]()
        for index in conversation.answers:
            if conversation.raw:
                prompt = messages[index - 1]["content"]
            else:
                prompt = self._render(conversation, messages[:index], add_generation_prompt=True)
            if not prompt.startswith(earlier):  # Otherwise only what is new needs the tokenizer.
                earlier, tokens = "", []
            earlier, tokens = prompt, tokens + self._encode(prompt.removeprefix(earlier))
            answer = self._answer(conversation, messages[: index + 1], prompt)
            prediction = conversation.prediction if index == conversation.answers[-1] else ""
            yield Turn(tokens, self._encode(answer), self._encode(prediction), conversation.tenant)

    def _answer(self, conversation: Conversation, messages: list[Message], prompt: str) -> str:
        content: str = messages[-1]["content"]
        if conversation.is_verbatim:
            return content
        whole = self._render(conversation, messages, add_generation_prompt=False)
        shared = prompt if whole.startswith(prompt) else commonprefix([prompt, whole])  # noqa: RUF071
        answer = whole.removeprefix(shared).rstrip()
        reasoning = messages[-1].get("reasoning_content", "")
        # Templates drop thinking, or rewrite it, but the model did write it.
        if "</think>" in content and "</think>" not in answer:
            return content.partition("</think>")[0] + "</think>" + answer
        return answer if reasoning.strip() in answer else f"{reasoning}\n{answer}"

    def _encode(self, text: str) -> list[int]:
        whole = text.encode(errors="replace").decode()  # A tool call may hold half of a surrogate pair.
        return list(self._tokenizer.encode(whole, add_special_tokens=False).ids)

    def _render(
        self, conversation: Conversation, messages: list[Message], add_generation_prompt: bool
    ) -> str:
        try:
            return self._template.render(
                messages=messages,
                tools=list(conversation.tools) or None,
                add_generation_prompt=add_generation_prompt,
                **self._special_tokens,
            )
        except (TypeError, ValueError) as error:
            raise TemplateError(str(error)) from None


def _tokenizer_folder(model: str) -> Path:
    folder = Path(model).expanduser()
    if folder.is_dir():
        return folder
    try:
        with disable_progress_bars():
            return Path(snapshot_download(model, allow_patterns=[_TOKENIZER, _CONFIG, _TEMPLATE]))
    except Exception as error:  # the client's transport errors share no base class across its versions
        reason = str(error).strip().partition("\n")[0]
        raise DraftlaneError(
            f"{model} is no folder here, and reading its tokenizer from the hub failed ({reason}). "
            "Check the spelling, and set HF_TOKEN if the model is gated."
        ) from None


def _own_template(folder: Path, config: dict[str, Any]) -> str | None:
    if (folder / _TEMPLATE).exists():
        return (folder / _TEMPLATE).read_text(encoding="utf-8")
    template = config.get("chat_template")
    if isinstance(template, list):
        return next((each["template"] for each in template if each["name"] == "default"), None)
    return template


def _environment() -> ImmutableSandboxedEnvironment:
    def raise_exception(message: str) -> NoReturn:
        raise TemplateError(message)

    def to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
        return json.dumps(value, ensure_ascii=ensure_ascii, **options)

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _GenerationTag]
    )
    environment.filters["tojson"] = to_json
    environment.globals.update(raise_exception=raise_exception, strftime_now=date.today().strftime)
    return environment


class _GenerationTag(Extension):
    """`{% generation %}` marks answers for training, and renders as its body."""

    tags = {"generation"}  # noqa: RUF012 (Jinja's own attribute)

    def parse(self, parser: Parser) -> list[Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _with_tool_calls_as_text(message: Message) -> Message:
    """In the Hermes format, for a template that has none of its own."""
    calls = [
        f"<tool_call>\n{json.dumps(call['function'], ensure_ascii=False)}\n</tool_call>"
        for call in message.get("tool_calls", ())
    ]
    return message | {"content": message["content"] + "\n".join(calls)}
