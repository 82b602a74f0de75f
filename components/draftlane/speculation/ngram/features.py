"""Describes a candidate token by a dozen or so small categories, each of which selects one weight."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from draftlane.speculation.ngram.chain import CONFIDENCES, expected_token
from draftlane.speculation.ngram.corpus import (
    CONTEXT,
    NO_TOKEN,
    ORDERS,
    corpus_at,
    extend_hash,
    find,
    prefetch_context,
    slot_at,
)
from draftlane.speculation.ngram.native import Record, kernel
from draftlane.speculation.ngram.source import MEMORY, OWN_TEXT, SOURCES, context_of


class Table(NamedTuple):
    """A block of weights, indexed by three categories."""

    start: int
    shape: tuple[int, int, int]

    @property
    def stop(self) -> int:
        return self.start + math.prod(self.shape)


_tables: list[Table] = []


def _table(*shape: int) -> Table:
    blocks, rows, columns = (1, 1, *shape)[-3:]
    _tables.append(Table(_tables[-1].stop if _tables else 0, (blocks, rows, columns)))
    return _tables[-1]


def _bins(*edges: int) -> NDArray[np.uint8]:
    """For each number up to 255, how many of the edges it has reached."""
    return np.searchsorted(edges, np.arange(256), side="right").astype(np.uint8)


_LENGTH_BIN, _LENGTHS = _bins(1, 2, 3, 4, 6, 8, 12, 16, 24, CONTEXT), 11
_COUNT_BIN, _COUNTS = _bins(1, 2, 4, 10), 5
_AGE_BIN, _AGES = _bins(1, 3, 6, 12, 24, 48, 128), 8
_AGE_UNIT = 16
_CHANCES = 12
_POSITIONS = 8
_TOKEN_BITS = 17

# These start from `priors.py`, which says what their rows and columns mean.
BY_BACKERS = _table(1 << SOURCES)
BY_CHANCE = _table(SOURCES, _CHANCES)
BY_STREAK = _table(SOURCES, 3, 5)
BY_LONGEST_MATCH = _table(SOURCES + 1, _LENGTHS)
BY_CURSOR_RUN = _table(SOURCES, 2, _LENGTHS)
BY_CURSOR_CREDIT = _table(SOURCES, _LENGTHS)
BY_OWN_COUNT = _table(2, _COUNTS)
BY_OWN_AGE = _table(2, _AGES)
MODEL_BY_BACKERS = _table(1 << SOURCES)
MODEL_BY_CONFIDENCE = _table(CONFIDENCES)
# These start at zero, and learn what is particular to the model and its traffic.
_BY_MATCH_AGE = _table(SOURCES, len(ORDERS) + 1, _AGES)
_MODEL_BY_POSITION = _table(2, _POSITIONS)
_RIVAL_BY_CONFIDENCE = _table(2, CONFIDENCES)
_BY_TOKEN = _table(1 << _TOKEN_BITS)

WEIGHTS = _tables[-1].stop
MAX_FEATURES = 6 * SOURCES + 9

_ESCAPE = 3.0
"""In a context's smoothed counts, the next shorter context weighs as much as this many occurrences."""
_RECIPROCAL = 1 / (np.arange(256) + _ESCAPE)


@kernel
def _add(candidate: Record, table: Table, block: int, row: int, column: int) -> None:
    _, rows, columns = table.shape
    candidate.features[candidate.feature_count] = table.start + (block * rows + row) * columns + column
    candidate.feature_count += 1


@kernel
def _bin(bins: NDArray[np.uint8], value: int) -> int:
    return int(bins[min(value, 255)])


@kernel
def _describe_counts(candidate: Record, index: int, matches: Record) -> int:
    """Returns the token's level: which of ORDERS, counted from 1, is the longest that it has followed."""
    level = 0
    chance = 0.0
    for shorter in range(matches.levels):
        slot = slot_at(matches.slots[shorter])
        count = 0
        if candidate.token == slot.first:
            count = slot.first_count
        if candidate.token == slot.second:
            count = slot.second_count
        if count:
            level = shorter + 1
        chance = (count + _ESCAPE * chance) * _RECIPROCAL[slot.total]
    _add(candidate, BY_CHANCE, 0, index, min(int(math.sqrt(chance) * _CHANCES), _CHANCES - 1))
    if level:
        slot = slot_at(matches.slots[level - 1])
        streak = slot.streak if candidate.token == slot.first else 0
        column = 0 if slot.total == 1 else 1 + min(streak, 3)
        _add(candidate, BY_STREAK, index, min(level - 1, 2), column)
    return level


@kernel
def _describe_copy(candidate: Record, index: int, request: Record, matches: Record, level: int) -> None:
    is_longest = candidate.token == matches.longest_token
    if is_longest:
        age = corpus_at(request.sources[index].corpus).end - matches.longest_position
        in_own_answer = index == OWN_TEXT and age <= request.length
        row = SOURCES if in_own_answer else index
        _add(candidate, BY_LONGEST_MATCH, 0, row, _bin(_LENGTH_BIN, matches.longest_length))
        _add(candidate, _BY_MATCH_AGE, index, level, _bin(_AGE_BIN, max(age, 0) // _AGE_UNIT))
        candidate.backers |= 1 << index
    if candidate.token == matches.cursor_token:
        cursor = request.sources[index].cursor
        _add(candidate, BY_CURSOR_RUN, index, int(is_longest), _bin(_LENGTH_BIN, cursor.run))
        _add(candidate, BY_CURSOR_CREDIT, 0, index, _bin(_LENGTH_BIN, cursor.credit))
        candidate.backers |= 1 << index


@kernel
def _describe_own_use(candidate: Record, request: Record, token_hash: np.uint64, own_level: int) -> None:
    """How much the request has used the token at all. A name from another answer is unlikely in this one."""
    source = request.sources[OWN_TEXT]
    own_text = corpus_at(source.corpus)
    address = find(own_text, source.key, token_hash)
    row = min(own_level, 1)
    _add(candidate, BY_OWN_COUNT, 0, row, _bin(_COUNT_BIN, slot_at(address).total if address else 0))
    if address:
        age = own_text.end - slot_at(address).position
        if age <= request.length:
            _add(candidate, BY_OWN_AGE, 0, row, _bin(_AGE_BIN, age // 4))


@kernel
def _describe_model(candidate: Record, chain: Record) -> None:
    """The token is the model drafter's, or a rival of it."""
    confidence, is_backed = chain.confidences[chain.position], int(candidate.backers > 0)
    if candidate.token == expected_token(chain):
        _add(candidate, MODEL_BY_BACKERS, 0, 0, candidate.backers)
        _add(candidate, MODEL_BY_CONFIDENCE, 0, 0, confidence)
        _add(candidate, _MODEL_BY_POSITION, 0, is_backed, min(chain.position, _POSITIONS - 1))
        candidate.backers |= 1 << SOURCES
    else:
        _add(candidate, _RIVAL_BY_CONFIDENCE, 0, is_backed, confidence)


@kernel
def _add_hashed(candidate: Record, state: np.uint64, value: int) -> None:
    column = np.int64(extend_hash(state, value) >> np.uint64(64 - _TOKEN_BITS))
    _add(candidate, _BY_TOKEN, 0, 0, int(column))


@kernel
def describe(candidate: Record, request: Record, matches: Record) -> None:
    """Fills in a candidate's features."""
    candidate.feature_count = candidate.backers = 0
    # Token ids are hashed with the tenant's seed, so what one tenant teaches is only noise to another.
    source = request.sources[OWN_TEXT]
    token_hash = extend_hash(source.key.seed, candidate.token)
    previous_hash = extend_hash(~source.key.seed, context_of(source, request.length)[-1])
    prefetch_context(corpus_at(source.corpus), token_hash)

    own_level = memory_level = 0
    for index in range(SOURCES):
        if request.sources[index].corpus:
            level = _describe_counts(candidate, index, matches[index])
            _describe_copy(candidate, index, request, matches[index], level)
            if index == OWN_TEXT:
                own_level = level
            elif index == MEMORY:
                memory_level = level
    _add(candidate, BY_BACKERS, 0, 0, candidate.backers)
    if expected_token(request.chain) != NO_TOKEN:
        _describe_model(candidate, request.chain)
    levels = 4 * min(own_level, 3) + min(memory_level, 3)
    _describe_own_use(candidate, request, token_hash, own_level)
    _add_hashed(candidate, token_hash, levels)
    _add_hashed(candidate, ~token_hash, candidate.backers)
    _add_hashed(candidate, previous_hash, levels)
