"""A text, and a hash table from its contexts (the last 1 to 24 tokens) to the tokens that followed them.

The table is a suffix trie that is expanded lazily. A leaf is a context that was seen once, or a long one that
has had only one successor. It needs no longer contexts below it, since its slot points into the text, which
has them. So a token takes one or two slots instead of nine.
"""

import numpy as np

from draftlane.speculation.ngram.native import (
    Record,
    Tokens,
    address_of,
    kernel,
    prefetch,
    record_at,
    reserve,
    struct,
    tokens_at,
)

ORDERS = (1, 2, 3, 4, 6, 8, 12, 16, 24)
CONTEXT = 32
"""Every indexed token has this many readable tokens before it. No match is measured further back."""
NO_TOKEN = -1
"""Pads the start of a text and marks its end."""

KEY = struct(seed=np.uint64, tag=np.uint32)
"""Whose contexts these are. `seed` starts the hash, and a slot must also hold the same `tag`."""

SLOT = struct(
    hash=np.uint64,
    position=np.int64,  # of the latest successor; 0 in an empty slot
    tag=np.uint32,
    first=np.int32,  # the two commonest successors, as far as two counters can tell
    second=np.int32,
    first_count=np.uint8,
    second_count=np.uint8,
    total=np.uint8,
    streak=np.uint8,  # how many of the latest successors were `first`
)
CORPUS = struct(
    text=np.int64,  # address
    text_mask=np.int64,  # a position's place in the text, which is a ring in the memory
    oldest=np.int64,  # positions before this one are forgotten
    end=np.int64,
    slots=np.int64,  # address
    used_slots=np.int64,
    buckets=np.int64,
    bucket_mask=np.int64,
    max_buckets=np.int64,
)
slot_at = record_at(SLOT)
corpus_at = record_at(CORPUS)

SLOT_BYTES = SLOT.itemsize
_BUCKET_BYTES = 4 * SLOT_BYTES
_MAX_COUNT = 255
_ALWAYS_EXPANDED = 3
"""Contexts up to this long get longer ones below them as soon as they are seen twice."""
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


class Corpus:
    """Owns the memory behind one CORPUS record. A ring's `text_length` is a power of two."""

    def __init__(self, text_length: int, table_bytes: int, *, ring: bool = False) -> None:
        max_buckets = max(1, table_bytes // _BUCKET_BYTES)
        text_offset = max_buckets * _BUCKET_BYTES
        self._bytes = reserve(text_offset + 4 * text_length, huge_pages=ring)
        self.text = self._bytes[text_offset:].view(np.int32)
        self.text[:CONTEXT] = NO_TOKEN
        self._header = np.zeros(1, CORPUS)
        self.address = address_of(self._header)
        header = self._header[0]
        header["slots"] = address_of(self._bytes)
        header["text"] = header["slots"] + text_offset
        header["text_mask"] = text_length - 1 if ring else -1
        header["oldest"] = header["end"] = CONTEXT
        header["buckets"] = 1
        header["max_buckets"] = max_buckets

    def end_at(self, length: int) -> None:
        self.text[CONTEXT + length] = NO_TOKEN
        self._header["end"] = CONTEXT + length


@kernel
def token_at(corpus: Record, position: int) -> int:
    return int(tokens_at(corpus.text)[position & corpus.text_mask])


@kernel
def match_length(corpus: Record, position: int, context: Tokens) -> int:
    """How many tokens before `position` equal the last ones of `context`."""
    length = 0
    while length < CONTEXT and token_at(corpus, position - 1 - length) == context[-1 - length]:
        length += 1
    return length


@kernel
def extend_hash(state: np.uint64, token: int) -> np.uint64:
    mixed = (state ^ np.uint64(token)) * _MULTIPLIER
    return mixed ^ (mixed >> np.uint64(32))


@kernel
def _bucket(corpus: Record, context_hash: np.uint64) -> int:
    index = np.int64(context_hash) & corpus.bucket_mask
    if index >= corpus.buckets:
        index &= corpus.bucket_mask >> 1
    return int(corpus.slots + index * _BUCKET_BYTES)


@kernel
def prefetch_context(corpus: Record, context_hash: np.uint64) -> None:
    bucket = _bucket(corpus, context_hash)
    prefetch(bucket)
    prefetch(bucket + _BUCKET_BYTES // 2)


@kernel
def prefetch_short_contexts(corpus: Record, key: Record, context: Tokens) -> None:
    context_hash = key.seed
    for back in range(_ALWAYS_EXPANDED + 1):
        context_hash = extend_hash(context_hash, context[-1 - back])
        prefetch_context(corpus, context_hash)


@kernel
def is_leaf(slot: Record, level: int) -> bool:
    return bool(slot.total == 1 or (level >= _ALWAYS_EXPANDED and slot.streak >= slot.total))


@kernel
def find(corpus: Record, key: Record, context_hash: np.uint64) -> int:
    """The address of a context's slot, or 0."""
    bucket = _bucket(corpus, context_hash)
    found = 0
    for offset in range(0, _BUCKET_BYTES, SLOT_BYTES):
        if slot_at(bucket + offset).hash == context_hash:
            found = bucket + offset
    if found and slot_at(found).tag == key.tag and slot_at(found).position >= corpus.oldest:
        return found
    return 0


@kernel
def _split_bucket(corpus: Record) -> None:
    """Grows the table by one bucket (linear hashing), so it stays dense and never pauses to rehash."""
    new_index = corpus.buckets
    if new_index > corpus.bucket_mask:
        corpus.bucket_mask = 2 * corpus.bucket_mask + 1
    corpus.buckets += 1
    old_bucket = corpus.slots + (new_index & corpus.bucket_mask >> 1) * _BUCKET_BYTES
    new_bucket = corpus.slots + new_index * _BUCKET_BYTES
    for offset in range(0, _BUCKET_BYTES, SLOT_BYTES):
        old, new = slot_at(old_bucket + offset), slot_at(new_bucket + offset)
        if np.int64(old.hash) & corpus.bucket_mask == new_index:
            new.hash, new.position, new.tag = old.hash, old.position, old.tag
            new.first, new.first_count = old.first, old.first_count
            new.second, new.second_count = old.second, old.second_count
            new.total, new.streak = old.total, old.streak
            old.hash, old.position = 0, 0


@kernel
def _create(corpus: Record, key: Record, context_hash: np.uint64, position: int) -> None:
    """Records a context's first occurrence, in place of its bucket's oldest, unless that is newer."""
    bucket = _bucket(corpus, context_hash)
    oldest = bucket
    for offset in range(0, _BUCKET_BYTES, SLOT_BYTES):
        if slot_at(bucket + offset).hash == context_hash:
            oldest = bucket + offset
            break
        if slot_at(bucket + offset).position < slot_at(oldest).position:
            oldest = bucket + offset
    slot = slot_at(oldest)
    if slot.position > position:
        return
    slot.hash, slot.position, slot.tag = context_hash, position, key.tag
    slot.first, slot.first_count = token_at(corpus, position), 1
    slot.second, slot.second_count = NO_TOKEN, 0
    slot.total, slot.streak = 1, 1
    corpus.used_slots += 1
    if corpus.buckets < min(corpus.used_slots, corpus.max_buckets):
        _split_bucket(corpus)


@kernel
def _count(slot: Record, token: int, position: int) -> None:
    if slot.total == _MAX_COUNT:
        slot.total //= 2
        slot.first_count //= 2
        slot.second_count //= 2
    slot.total += 1
    slot.position = max(slot.position, position)
    if token == slot.first:
        slot.first_count += 1
        slot.streak = min(slot.streak + 1, _MAX_COUNT)
        return
    slot.streak = 0
    if token == slot.second:
        slot.second_count += 1
    elif slot.second_count <= 1:
        slot.second, slot.second_count = token, 1
    elif slot.total % 4 == 0:
        slot.second_count -= 1
    if token == slot.second and slot.second_count >= slot.first_count:
        slot.first, slot.second = slot.second, slot.first
        slot.first_count, slot.second_count = slot.second_count, slot.first_count
        slot.streak = 1


@kernel
def _hash_further(corpus: Record, position: int, state: np.uint64, hashed: int, order: int) -> np.uint64:
    """Extends the hash of the `hashed` tokens before `position` to `order` tokens."""
    for back in range(hashed, order):
        state = extend_hash(state, token_at(corpus, position - 1 - back))
    return state


@kernel
def insert(corpus: Record, key: Record, position: int) -> None:
    """Counts the token at `position` as a successor of each context before it."""
    token = token_at(corpus, position)
    context_hash = key.seed
    hashed = 0
    for level in range(len(ORDERS)):
        order = ORDERS[level]
        context_hash = _hash_further(corpus, position, context_hash, hashed, order)
        hashed = order
        address = find(corpus, key, context_hash)
        if not address:
            _create(corpus, key, context_hash, position)
            return
        slot = slot_at(address)
        earlier = slot.position
        was_leaf = is_leaf(slot, level)
        _count(slot, token, position)
        if is_leaf(slot, level):
            return
        if was_leaf and level + 1 < len(ORDERS):
            # The context now needs longer ones, so its previous occurrence moves one level down.
            longer_hash = _hash_further(corpus, earlier, context_hash, order, ORDERS[level + 1])
            _create(corpus, key, longer_hash, earlier)
