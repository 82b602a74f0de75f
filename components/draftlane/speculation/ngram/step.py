"""What the drafter does for a whole batch in each step: learn from its tokens, then draft."""

import numpy as np
from numpy.typing import NDArray

from draftlane.speculation.ngram.corpus import NO_TOKEN, corpus_at, insert
from draftlane.speculation.ngram.memory import PASSAGE, remember
from draftlane.speculation.ngram.mixer import learn, mixer_at, predict
from draftlane.speculation.ngram.native import Record, entry_point, kernel
from draftlane.speculation.ngram.request import request_at
from draftlane.speculation.ngram.source import MEMORY, OWN_TEXT, SOURCES, context_of, follow, prepare

_MIN_SAVING, _MAX_SAVING = 0.1, 0.75


@kernel
def _append(request: Record, token: int) -> None:
    own_text = context_of(request.sources[OWN_TEXT], request.length)
    own_text[0] = token
    own_text[1] = NO_TOKEN
    context_of(request.sources[MEMORY], request.length)[0] = token
    request.length += 1
    for index in range(SOURCES):
        if request.sources[index].corpus:
            prepare(request.sources[index], request.length)
            follow(request.sources[index], request.length)


@kernel
def _observe(mixer: Record, request: Record, token: int) -> None:
    predict(mixer, request)
    learn(mixer, token)
    source = request.sources[OWN_TEXT]
    own_text = corpus_at(source.corpus)
    _append(request, token)
    insert(own_text, source.key, own_text.end)
    own_text.end += 1
    if request.length - request.remembered >= PASSAGE:
        remember(request)


@kernel
def _prepare_row(requests: NDArray[np.int64], row: int) -> None:
    if row < len(requests) and requests[row]:
        request = request_at(requests[row])
        for index in range(SOURCES):
            if request.sources[index].corpus:
                prepare(request.sources[index], request.length)


@entry_point
def observe_batch(
    mixer: int, requests: NDArray[np.int64], counts: NDArray[np.int64], tokens: NDArray[np.int64]
) -> None:
    """`tokens` holds `counts[row]` new tokens of each request in turn. An address of 0 is skipped."""
    start = 0
    for row in range(len(requests)):
        _prepare_row(requests, row + 1)
        if requests[row]:
            request = request_at(requests[row])
            for offset in range(min(counts[row], request.max_length - request.length)):
                _observe(mixer_at(mixer), request, tokens[start + offset])
        start += counts[row]


@entry_point
def finish(request: int) -> None:
    remember(request_at(request))


@kernel
def _worth(price: float, next_probability: float) -> float:
    """The time, in steps, that one more accepted token saves.

    It saves most of a step if the token after it is hard to guess. If that one is easy, the next step would
    have drafted past both anyway, so it saves little more than its own price.
    """
    saving = _MAX_SAVING - (_MAX_SAVING - _MIN_SAVING) * next_probability
    return min(1.0, price + (1 - price) * saving)


@kernel
def _draft(
    mixer: Record, ahead: Record, price: float, tokens: NDArray[np.int64], survival: NDArray[np.float32]
) -> int:
    """Extends a copy of the request with its likeliest tokens, and returns the depth that pays best."""
    depth = best_depth = 0
    profit = best_profit = 0.0
    token, chance = predict(mixer, ahead)
    while token != NO_TOKEN and profit + chance * _worth(price, 0.0) - price >= best_profit:
        tokens[depth], survival[depth] = token, chance
        depth += 1
        _append(ahead, token)
        token, probability = predict(mixer, ahead) if depth < len(tokens) else (NO_TOKEN, 0.0)
        profit += chance * _worth(price, probability) - price
        chance *= probability
        if profit >= best_profit:
            best_depth, best_profit = depth, profit
    return best_depth


@entry_point
def propose_batch(
    mixer: int,
    requests: NDArray[np.int64],
    price: float,
    limit: int,
    scratch: NDArray[np.void],
    depths: NDArray[np.int64],
    tokens: NDArray[np.int64],
    survival: NDArray[np.float32],
) -> float:
    """Writes each request's depth and survival, and all drafts end to end in `tokens`. Returns the gain."""
    gain = 0.0
    drafted = 0
    for row in range(len(requests)):
        depths[row] = 0
        if not requests[row]:
            continue
        request = request_at(requests[row])
        # A step yields one token beyond its draft, so the last of `max_tokens` needs none.
        room = min(limit, request.max_length - request.length - 1)
        if room <= 0:
            continue
        scratch[0] = request
        depths[row] = _draft(
            mixer_at(mixer), scratch[0], price, tokens[drafted : drafted + room], survival[row]
        )
        context_of(request.sources[OWN_TEXT], request.length)[0] = NO_TOKEN
        drafted += depths[row]
        for depth in range(depths[row]):
            gain += survival[row, depth] - price
    return gain
