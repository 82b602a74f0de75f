"""Many of vLLM's reasoning parsers take an answer that never thinks for reasoning, and find no content.

An answer with a grammar either opens a thought or obeys the grammar at once, so its beginning tells.
Qwen3 always opens its thoughts, so the same holds for all of its answers.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

from draftlane.engines.thinking import ends_in_thought


def optional(thinking: Any, plain: Any, *, always: bool) -> Any:
    """A parser that is `thinking` if the prompt or the answer opens a thought, and otherwise `plain`.

    Unless `always`, it is `thinking` for any request without a grammar.
    """

    class Parser(thinking):  # type: ignore[misc]
        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **options)
            self._new_plain = partial(plain, *args, **options)
            self._start = self.reasoning_parser.reasoning_start_str
            self._end = self.reasoning_parser.reasoning_end_str
            self._prompt: Sequence[int] = ()
            self._chosen: Any = None
            self._thinks = True
            self._held_text = ""
            self._held_tokens: list[int] = []

        def set_prompt_token_ids(self, prompt_token_ids: Sequence[int]) -> None:
            super().set_prompt_token_ids(prompt_token_ids)
            self._prompt = prompt_token_ids

        def parse(self, model_output: str, request: Any, *args: Any, **options: Any) -> Any:
            self._choose(self._is_thought(model_output, request))
            return self._chosen.parse(model_output, request, *args, **options)

        def parse_delta(
            self, delta_text: str, delta_token_ids: list[int], request: Any, **options: Any
        ) -> Any:
            if self._chosen is None:
                self._held_text += delta_text
                self._held_tokens += delta_token_ids
                delta_text, delta_token_ids = self._held_text, self._held_tokens
                may_yet_open = self._can_tell(request) and self._start[:-1].startswith(delta_text.lstrip())
                if may_yet_open and not options["finished"]:
                    return None
                self._prompt = options.get("prompt_token_ids") or ()
                self._choose(self._is_thought(delta_text, request))
            return self._chosen.parse_delta(delta_text, delta_token_ids, request, **options)

        def count_reasoning_tokens(self, token_ids: Sequence[int]) -> int:
            return int(super().count_reasoning_tokens(token_ids)) if self._thinks else 0

        def _choose(self, thinks: bool) -> None:
            self._thinks = thinks
            self._chosen = super() if thinks else self._new_plain()

        def _can_tell(self, request: Any) -> bool:
            return bool(self._start and self._end) and (always or _has_grammar(request))

        def _is_thought(self, answer: str, request: Any) -> bool:
            if not self._can_tell(request) or answer.lstrip().startswith(self._start):
                return True
            if self._end in answer and not _has_grammar(request):
                return True
            return ends_in_thought(self._prompt, self.model_tokenizer, self._start, self._end)

    return Parser


def _has_grammar(request: Any) -> bool:
    return request.extract_structured_outputs() is not None
