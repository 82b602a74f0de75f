"""Makes the chunks of a stream that hold nothing but text, by filling in one that vLLM has written.

vLLM builds and validates three models for each chunk, which is a fifth of a frontend's work. It still writes
the first chunks and the last, and learns with the last of all the tokens that passed it by.
"""

from uuid import uuid4

from pydantic_core import from_json, to_json

from draftlane.frontend.http.schema import Object
from draftlane.frontend.request.checks import CHAT, COMPLETIONS, prompts_in

_CONSTANT_FIELDS = {"id", "object", "created", "model"}
_EVENTS_TRIED = 2
"""In a chat, the first has the role."""


def is_one_text(path: str, payload: Object) -> bool:
    is_one_choice = payload.get("n", 1) == 1 and len(prompts_in(payload)) == 1
    return path in (CHAT, COMPLETIONS) and is_one_choice and not {"echo", "use_beam_search"} & payload.keys()


class TextChunks:
    def __init__(self) -> None:
        self._tries_left = _EVENTS_TRIED
        self._before = self._after = b""

    def learn(self, event: str) -> bool:
        """Whether it is a template. One that also has logprobs, token ids, usage or anything else is none."""
        if not self._tries_left or not event.startswith("data: {"):
            return False
        self._tries_left -= 1
        chunk, mark = from_json(event.removeprefix("data: ")), uuid4().hex
        if chunk.keys() - _CONSTANT_FIELDS != {"choices"}:
            return False
        (choice,) = chunk["choices"]
        fields = {name for name, value in choice.items() if value is not None}
        if fields == {"index", "text"}:
            choice["text"] = mark
        elif fields == {"index", "delta"} and choice["delta"].keys() == {"content"}:
            choice["delta"]["content"] = mark
        else:
            return False
        self._before, self._after = (b"data: " + to_json(chunk) + b"\n\n").split(to_json(mark))
        self._tries_left = 0
        return True

    def chunk(self, text: str) -> bytes:
        return self._before + to_json(text) + self._after
