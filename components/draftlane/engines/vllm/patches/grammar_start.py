"""Brings a request's grammar to where its answer stands, before the request is scheduled.

- With a reasoning parser, vLLM holds the grammar back until a thought ends. An answer that never thinks is
  then never constrained. Here its first token must either open a thought or obey the grammar, and it
  cannot end within a thought.
- The grammar of a stream that has moved here takes the answer so far.
"""

import copy
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any

import numpy as np

from draftlane.engines.thinking import ends_in_thought
from draftlane.engines.vllm.patches.resume import answer_so_far


def grammar_init(begin_compiling: Callable[..., None], manager: Any, request: Any) -> None:
    begin_compiling(manager, request)
    structured = request.structured_output_request
    if structured is not None and (manager.reasoner_cls or answer_so_far(request)):
        structured.grammar = manager.executor.submit(_prepare, manager, request, structured._grammar)


def fill_bitmasks(fill: Callable[..., None], manager: Any, rows: Sequence[Any]) -> None:
    fill(manager, rows)
    for grammar, row, is_constrained, *_ in rows:
        if not is_constrained:
            for token in getattr(grammar, "barred_in_thought", ()):
                _set_allowed(manager._grammar_bitmask[row], token, False)


def _prepare(manager: Any, request: Any, compiled: Future[Any]) -> Any:
    """It works on a copy, because the scheduler takes the request as soon as it has a grammar."""
    answer, trial = answer_so_far(request), copy.copy(request)
    trial.prompt_token_ids = request.prompt_token_ids[: request.num_prompt_tokens - len(answer)]
    state = trial.structured_output_request = copy.copy(request.structured_output_request)
    grammar = state.grammar = compiled.result()

    opener = None
    if marks := _marks_of_awaited_thought(manager, trial):
        (start, end), vocabulary = marks, manager.tokenizer.get_vocab()
        if end in vocabulary:  # Else vLLM may miss it, and the answer could never end.
            size = manager.vllm_config.model_config.get_vocab_size()
            stop_tokens = request.sampling_params.all_stop_token_ids
            grammar.barred_in_thought = [token for token in stop_tokens if 0 <= token < size]
        if not ends_in_thought(trial.prompt_token_ids, manager.tokenizer, start, end):
            opener = vocabulary.get(start)
            state.reasoning_ended = answer[:1] != [opener]
    if not manager.accept_tokens(trial, answer):
        raise ValueError("The answer so far does not fit the grammar")

    structured = request.structured_output_request
    structured.reasoning_ended, structured.reasoner = state.reasoning_ended, state.reasoner
    if opener is None or answer:
        return grammar
    return _GrammarOrThought(grammar, opener, structured)


def _marks_of_awaited_thought(manager: Any, request: Any) -> tuple[str, str] | None:
    """None if vLLM applies the grammar at once, or if the parser has no such marks, as Harmony's has not."""
    if manager._get_constraint_bounds(request, ()).constraint_start == 0:
        return None
    reasoner = request.structured_output_request.reasoner
    start, end = reasoner.reasoning_start_str, reasoner.reasoning_end_str
    return (start, end) if start and end else None


def _set_allowed(mask: Any, token: int, is_allowed: bool) -> None:
    words, bit = mask.numpy().view(np.uint32), np.uint32(1 << token % 32)
    if is_allowed:
        words[token // 32] |= bit
    else:
        words[token // 32] &= ~bit


class _GrammarOrThought:
    """Stands in for a grammar until the first token, which no draft precedes, and also allows `opener`."""

    def __init__(self, grammar: Any, opener: int, structured: Any) -> None:
        self._grammar, self._opener, self._structured = grammar, opener, structured

    def __getattr__(self, name: str) -> Any:
        return getattr(self._grammar, name)

    def fill_bitmask(self, bitmask: Any, row: int) -> None:
        self._grammar.fill_bitmask(bitmask, row)
        _set_allowed(bitmask[row], self._opener, True)

    def accept_tokens(self, request_id: str, tokens: list[int]) -> bool:
        self._structured.grammar = self._grammar
        if tokens[0] == self._opener:
            self._structured.reasoning_ended = False
            return True
        return bool(self._grammar.accept_tokens(request_id, tokens))
