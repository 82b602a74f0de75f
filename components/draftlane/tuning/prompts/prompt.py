"""What the reader is given, and what it gives back."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

Message = dict[str, Any]
"""As OpenAI's chat API has it. `content` is always text."""


@dataclass(frozen=True)
class PromptFile:
    path: Path
    """Of a file or a folder."""
    field: str | None = None
    """The field or column that holds the prompt. None: the first of the documented ones."""
    raw: bool = False


@dataclass(frozen=True)
class Prompt:
    place: str
    """Where its file has it, such as "line 3"."""
    messages: tuple[Message, ...]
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


@dataclass(frozen=True)
class Conversation(Prompt):
    """A prompt whose `messages` go on to the model's answers."""

    answers: Sequence[int] = ()
    """The indices of the messages that count as answers."""
    is_verbatim: bool = False
    """The answer is the very text that the model wrote, with its markup."""
    prediction: str = ""
    """For the last answer."""
    tenant: str | None = None
    trace: str | None = None
    """Its id in the log."""
