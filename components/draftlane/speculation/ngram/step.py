"""What the drafter does for a whole batch in each step: draft, and learn from the tokens that came.

Drafting works on a copy of each request, and can first carry that past tokens which are yet to be learnt.
So only prediction has to stand between one step and the next.
"""

import numpy as np
from numpy.typing import NDArray

from draftlane.speculation.ngram.chain import advance_chain, expected_token, start_chain
from draftlane.speculation.ngram.corpus import NO_TOKEN, corpus_at, insert
from draftlane.speculation.ngram.memory import PASSAGE, remember
from draftlane.speculation.ngram.mixer import learn, mixer_at, predict
from draftlane.speculation.ngram.native import Record, entry_point, kernel
from draftlane.speculation.ngram.request import request_at
from draftlane.speculation.ngram.source import MEMORY, OWN_TEXT, SOURCES, context_of, follow, look_up, prepare

_MIN_SAVING, _MAX_SAVING = 0.1, 0.75


@kernel
def _append(request: Record, token: int) -> None:
    own_text = context_of(request.sources[OWN_TEXT], request.length)
    own_text[0] = token
    own_text[1] = NO_TOKEN
    context_of(request.sources[MEMORY], request.length)[0] = token
    request.length += 1
    advance_chain(request.chain, token)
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
def learn_batch(
    mixer: int,
    requests: NDArray[np.int64],
    counts: NDArray[np.int32],
    tokens: NDArray[np.int64],
    chain_depth: int,
    chains: NDArray[np.int64],
    confidences: NDArray[np.float32],
    tried: NDArray[np.int64],
    right: NDArray[np.int64],
) -> None:
    """The arrays are those of a `Sampled`. An address of 0 is skipped.

    Writes how many tokens of each request's last chain the new ones have `tried`, and how many were `right`.
    """
    for row in range(len(requests)):
        _prepare_row(requests, row + 1)
        tried[row] = right[row] = 0
        if not requests[row] or not counts[row]:
            continue
        request = request_at(requests[row])
        for offset in range(min(counts[row], request.max_length - request.length)):
            tried[row] += expected_token(request.chain) != NO_TOKEN
            _observe(mixer_at(mixer), request, tokens[row, offset])
        right[row] = request.chain.position
        start_chain(request.chain, row, chain_depth, chains, confidences)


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


@kernel
def _skip(mixer: Record, ahead: Record, token: int) -> None:
    """Moves a copy of a request and its cursors past a token, and neither learns nor indexes it."""
    for index in range(SOURCES):
        if ahead.sources[index].corpus:
            look_up(ahead.sources[index], ahead.length, mixer.matches[index])
    _append(ahead, token)


@entry_point
def propose_batch(
    mixer: int,
    requests: NDArray[np.int64],
    counts: NDArray[np.int32],
    tokens: NDArray[np.int64],
    chain_depth: int,
    chains: NDArray[np.int64],
    confidences: NDArray[np.float32],
    price: float,
    limit: int,
    scratch: NDArray[np.void],
    lengths: NDArray[np.int64],
    drafts: NDArray[np.int64],
    survival: NDArray[np.float32],
) -> None:
    """Drafts what follows the tokens of a `Sampled`. The last three arrays start as zeros, for the result.

    `lengths` is [request, 2]: the draft's, and that of its start which is the model's chain.
    """
    ahead = scratch[0]
    for row in range(len(requests)):
        _prepare_row(requests, row + 1)
        if not requests[row]:  # Nothing is known of its text, so the model's chain is all that there is.
            start_chain(ahead.chain, row, min(chain_depth, limit) if counts[row] else 0, chains, confidences)
            lengths[row, 0] = lengths[row, 1] = ahead.chain.length
            for depth in range(ahead.chain.length):
                drafts[row, depth] = ahead.chain.tokens[depth]
            continue
        request = request_at(requests[row])
        # A step yields one token beyond its draft, so the last of `max_tokens` needs none.
        room = min(limit, request.max_length - request.length - counts[row] - 1)
        if room <= 0:
            continue
        scratch[0] = request
        for offset in range(counts[row]):
            _skip(mixer_at(mixer), ahead, tokens[row, offset])
        if counts[row]:
            start_chain(ahead.chain, row, chain_depth, chains, confidences)
        length = _draft(mixer_at(mixer), ahead, price, drafts[row, :room], survival[row])
        context_of(request.sources[OWN_TEXT], request.length)[0] = NO_TOKEN
        lengths[row, 0], lengths[row, 1] = length, min(length, ahead.chain.position)
        for depth in range(length, room):
            survival[row, depth] = 0
