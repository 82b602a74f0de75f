"""Describes a candidate token by a few dozen small categories, each of which selects one weight."""

import math
from typing import NamedTuple

import numpy as np

from draftlane.speculation.ngram.corpus import CONTEXT, ORDERS, extend_hash, slot_at
from draftlane.speculation.ngram.native import Record, kernel
from draftlane.speculation.ngram.source import MEMORY, OWN_TEXT, SOURCES, context_of


class Table(NamedTuple):
    """A block of weights, indexed by up to four categories."""

    start: int
    shape: tuple[int, int, int, int]

    @property
    def stop(self) -> int:
        return self.start + math.prod(self.shape)


_tables: list[Table] = []


def _table(a: int, b: int = 1, c: int = 1, d: int = 1) -> Table:
    _tables.append(Table(_tables[-1].stop if _tables else 0, (a, b, c, d)))
    return _tables[-1]


def _bins(*edges: int) -> np.ndarray[tuple[int], np.dtype[np.uint8]]:
    return np.searchsorted(edges, np.arange(256), side="right").astype(np.uint8)


_LENGTH_BIN, _LENGTHS = _bins(1, 2, 3, 4, 6, 8, 12, 16, 24, CONTEXT, 96), 12
_TOTAL_BIN, _TOTALS = _bins(2, 3, 5, 10, 30), 6
_LEVELS = len(ORDERS) + 1
_CHANCES = 12
_COUNTS = _TOTALS * 6 * 2
_BACKERS = 1 << SOURCES
_TOKEN_BITS = 17

# These start from `priors.py`.
BY_BACKERS = _table(_BACKERS)
BY_CHANCE = _table(SOURCES, _CHANCES)
BY_LONGEST_MATCH = _table(SOURCES, _LENGTHS)
BY_CURSOR_RUN = _table(SOURCES, _LENGTHS + 1)
BY_CURSOR_CREDIT = _table(SOURCES, _LENGTHS + 1)
# These start at zero, and learn what is particular to the model and its traffic.
_BY_BEST_CONTEXT = _table(SOURCES, _LEVELS, 4, _COUNTS)
_BY_SHORT_CONTEXT = _table(SOURCES, 2, _COUNTS + 1)
_BY_CURSOR_HISTORY = _table(SOURCES, 4, 64)
_BY_AGE = _table(SOURCES, _LEVELS, 8)
_BY_LEVELS = _table(_LEVELS, _LEVELS, 2, 2)
_BY_CHANCES = _table(_CHANCES, _CHANCES)
_BY_MISS_RATE = _table(_BACKERS, 8, 4)
_BY_TOKEN = _table(1 << _TOKEN_BITS)

WEIGHTS = _tables[-1].stop
MAX_FEATURES = 9 * SOURCES + 7
_ESCAPE = 1.5


@kernel
def _add(candidate: Record, table: Table, a: int, b: int, c: int, d: int) -> None:
    _, size_b, size_c, size_d = table.shape
    candidate.features[candidate.feature_count] = table.start + ((a * size_b + b) * size_c + c) * size_d + d
    candidate.feature_count += 1


@kernel
def _length_bin(length: int) -> int:
    return int(_LENGTH_BIN[min(length, 255)])


@kernel
def _count_of(slot: Record, token: int) -> int:
    return int((token == slot.first) * slot.first_count + (token == slot.second) * slot.second_count)


@kernel
def _counts_bin(slot: Record, token: int) -> int:
    """How often a context was seen, what share of that went to the token, and whether the last time did."""
    count = _count_of(slot, token)
    share = 1 + int(np.float32(4 * count) / np.float32(slot.total)) if count else 0
    was_latest = token == slot.first and slot.streak > 0
    return int((_TOTAL_BIN[slot.total] * 6 + share) * 2 + was_latest)


@kernel
def _describe_source(candidate: Record, index: int, cursor: Record, matches: Record) -> tuple[int, int]:
    """Returns the level of the longest context that the token has followed, and its chance's bin."""
    token = candidate.token
    level = 0
    chance = 0.0
    for shorter in range(matches.levels):
        slot = slot_at(matches.slots[shorter])
        count = _count_of(slot, token)
        chance = (count + _ESCAPE * chance) * (1.0 / (slot.total + _ESCAPE))
        if count:
            level = shorter + 1
    chance_bin = min(int(math.sqrt(chance) * _CHANCES), _CHANCES - 1)
    _add(candidate, BY_CHANCE, index, chance_bin, 0, 0)

    best_counts = _counts_bin(slot_at(matches.slots[level - 1]), token) if level else 0
    _add(candidate, _BY_BEST_CONTEXT, index, level, min(matches.levels - level, 3), best_counts)
    for shorter in range(min(2, matches.levels)):
        counts = _counts_bin(slot_at(matches.slots[shorter]), token)
        _add(candidate, _BY_SHORT_CONTEXT, index, shorter, counts, 0)

    is_longest = token == matches.longest_token
    if is_longest:
        _add(candidate, BY_LONGEST_MATCH, index, _length_bin(matches.longest_length), 0, 0)
        age_bin = _length_bin(matches.longest_age >> 4) * 2 // 3
        _add(candidate, _BY_AGE, index, level, age_bin, 0)
    is_expected = token == matches.cursor_token
    if is_expected:
        _add(candidate, BY_CURSOR_RUN, index, _length_bin(cursor.run), 0, 0)
        _add(candidate, BY_CURSOR_CREDIT, index, _length_bin(cursor.credit), 0, 0)
    _add(candidate, _BY_CURSOR_HISTORY, index, 2 * is_expected + is_longest, cursor.history & 63, 0)
    if is_expected or is_longest:
        candidate.backers |= 1 << index
    return level, chance_bin


@kernel
def _add_hashed(candidate: Record, state: np.uint64, value: int) -> None:
    _add(
        candidate, _BY_TOKEN, int(np.int64(extend_hash(state, value) >> np.uint64(64 - _TOKEN_BITS))), 0, 0, 0
    )


@kernel
def describe(candidate: Record, request: Record, matches: Record) -> None:
    """Fills in a candidate's features."""
    candidate.feature_count = candidate.backers = 0
    own_level = own_chance = memory_level = memory_chance = 0
    for index in range(SOURCES):
        source = request.sources[index]
        if not source.corpus:
            continue
        level, chance = _describe_source(candidate, index, source.cursor, matches[index])
        if index == OWN_TEXT:
            own_level, own_chance = level, chance
        elif index == MEMORY:
            memory_level, memory_chance = level, chance
    backers = candidate.backers
    own_is_best = own_level == matches[OWN_TEXT].levels
    memory_is_best = memory_level == matches[MEMORY].levels
    _add(candidate, BY_BACKERS, backers, 0, 0, 0)
    _add(candidate, _BY_LEVELS, own_level, memory_level, int(own_is_best), int(memory_is_best))
    _add(candidate, _BY_CHANCES, own_chance, memory_chance, 0, 0)
    _add(
        candidate,
        _BY_MISS_RATE,
        backers,
        int(request.miss_rate * 7.99),
        min(max(own_level, memory_level) // 2, 3),
        0,
    )

    # Token ids are hashed with the tenant's seed, so what one tenant teaches is only noise to another.
    source = request.sources[OWN_TEXT]
    previous = context_of(source, request.length)[-1]
    token_hash = extend_hash(source.key.seed, candidate.token)
    previous_hash = extend_hash(~source.key.seed, previous)
    _add_hashed(candidate, token_hash, -1 - backers)
    _add_hashed(candidate, previous_hash, backers)
    _add_hashed(candidate, token_hash, previous)
