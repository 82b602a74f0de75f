"""A prompt, and the file that it comes from."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

Message = Mapping[str, Any]


@dataclass(frozen=True)
class PromptFile:
    path: Path
    field: str | None = None
    """The field or column that holds the prompt. None: the first of the documented ones."""
    raw: bool = False
    legacy: bool = False
    """Read it as Draftlane 0.1 did, mistakes included, for a training run that began there."""


@dataclass(frozen=True)
class Prompt:
    place: str
    """Where its file has it, such as "line 3"."""
    messages: tuple[Message, ...]
    """In OpenAI's form, up to the last turn that awaits an answer."""
    raw: bool = False
    """It is one text to be continued, without a chat template."""
    tools: tuple[Mapping[str, Any], ...] = ()

    def request(self, options: Mapping[str, Any]) -> tuple[str, dict[str, Any]]:
        """The route and the body that ask for its answer."""
        if self.raw:
            return "/v1/completions", {"prompt": self.messages[-1]["content"], **options}
        body = {"messages": self.messages, **options}
        if self.tools:
            body["tools"] = self.tools
        return "/v1/chat/completions", body
