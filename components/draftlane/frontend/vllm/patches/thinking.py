"""vLLM's `qwen3` parser takes an answer that never thinks for reasoning. Dynamo's has always known better."""

from collections.abc import Sequence
from typing import Any

_START, _END = "<think>", "</think>"
_PROMPT_TAIL = 256
"""The tokens in which to look for thinking that a template or a client has begun."""


def optional(thinking: Any, plain: Any) -> Any:
    """A parser that is `thinking` if the prompt or the answer opens a thought, and otherwise `plain`."""

    class Parser(thinking):  # type: ignore[misc]
        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **options)
            self._plain = plain(*args, **options)
            self._prompt: Sequence[int] = ()
            self._thinks: bool | None = None
            self._held_text = ""
            self._held_tokens: list[int] = []

        def set_prompt_token_ids(self, prompt_token_ids: Sequence[int]) -> None:
            super().set_prompt_token_ids(prompt_token_ids)
            self._prompt = prompt_token_ids

        def parse(self, model_output: str, *args: Any, **options: Any) -> Any:
            self._thinks = _END in model_output or self._opens(model_output)
            chosen: Any = super() if self._thinks else self._plain
            return chosen.parse(model_output, *args, **options)

        def parse_delta(self, delta_text: str, delta_token_ids: list[int], *args: Any, **options: Any) -> Any:
            if self._thinks is None:
                self._held_text += delta_text
                self._held_tokens += delta_token_ids
                delta_text, delta_token_ids = self._held_text, self._held_tokens
                if _START.startswith(delta_text.lstrip()) and not options["finished"]:
                    return None
                self._prompt = options.get("prompt_token_ids") or ()
                self._thinks = self._opens(delta_text)
            chosen: Any = super() if self._thinks else self._plain
            return chosen.parse_delta(delta_text, delta_token_ids, *args, **options)

        def count_reasoning_tokens(self, token_ids: Sequence[int]) -> int:
            return int(super().count_reasoning_tokens(token_ids)) if self._thinks else 0

        def _opens(self, answer: str) -> bool:
            tail: str = self.model_tokenizer.decode(self._prompt[-_PROMPT_TAIL:])
            return answer.lstrip().startswith(_START) or tail.rfind(_START) > tail.rfind(_END)

    return Parser
