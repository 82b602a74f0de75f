"""What the drafter does for a whole batch in each step: learn from its tokens, then draft."""

import numpy as np
from numpy.typing import NDArray

from draftlane.speculation.ngram.corpus import NO_TOKEN, corpus_at, insert
from draftlane.speculation.ngram.memory import PASSAGE, remember
from draftlane.speculation.ngram.mixer import learn, mixer_at, predict
from draftlane.speculation.ngram.native import Record, entry_point, kernel
from draftlane.speculation.ngram.request import request_at
from draftlane.speculation.ngram.source import MEMORY, OWN_TEXT, SOURCES, context_of, follow

_MISS_RATE_SMOOTHING = 1 / 16


@kernel
def _append(request: Record, token: int) -> None:
    own_text = context_of(request.sources[OWN_TEXT], request.length)
    own_text[0] = token
    own_text[1] = NO_TOKEN
    context_of(request.sources[MEMORY], request.length)[0] = token
    request.length += 1
    for index in range(SOURCES):
        if request.sources[index].corpus:
            follow(request.sources[index], request.length)


@kernel
def _observe(mixer: Record, request: Record, token: int) -> None:
    guess, _ = predict(mixer, request)
    learn(mixer, token)
    request.miss_rate += _MISS_RATE_SMOOTHING * ((guess != token) - request.miss_rate)
    source = request.sources[OWN_TEXT]
    own_text = corpus_at(source.corpus)
    position = (source.context - own_text.text) // 4 + request.length
    _append(request, token)
    own_text.end = position + 1
    insert(own_text, source.key, position)
    if request.length - request.remembered >= PASSAGE:
        remember(request)


@entry_point
def observe_batch(
    mixer: int, requests: NDArray[np.int64], counts: NDArray[np.int64], tokens: NDArray[np.int64]
) -> None:
    """`tokens` holds `counts[row]` new tokens of each request in turn. An address of 0 is skipped."""
    start = 0
    for row in range(len(requests)):
        if requests[row]:
            request = request_at(requests[row])
            for offset in range(min(counts[row], request.max_length - request.length)):
                _observe(mixer_at(mixer), request, tokens[start + offset])
        start += counts[row]


@entry_point
def finish(request: int) -> None:
    remember(request_at(request))


@kernel
def _token_worth(request: Record, price: float, limit: int) -> float:
    """The time, in steps, that one more accepted token saves.

    It saves a whole step only if the token after it would have been missed. Otherwise the next step would
    have drafted that far anyway, and it saves only the price of one token.
    """
    miss_rate = max(0.5 * request.miss_rate + 0.25, 1 / (limit + 1))
    return float(miss_rate + (1 - miss_rate) * min(price, 1.0))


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
        scratch[0] = request
        ahead = scratch[0]
        min_survival = price / _token_worth(request, price, limit)
        chance = 1.0
        # The step yields one token beyond the draft, so the last of `max_tokens` needs none.
        for depth in range(min(limit, request.max_length - request.length - 1)):
            token, probability = predict(mixer_at(mixer), ahead)
            chance *= probability
            if token == NO_TOKEN or chance < min_survival:
                break
            tokens[drafted] = token
            survival[row, depth] = chance
            drafted += 1
            depths[row] += 1
            gain += chance - price
            _append(ahead, token)
        context_of(request.sources[OWN_TEXT], request.length)[0] = NO_TOKEN
    return gain
