"""What one corpus has to say about a request's next token: its matching contexts, and a copy cursor."""

import numpy as np

from draftlane.speculation.ngram.corpus import (
    CONTEXT,
    KEY,
    NO_TOKEN,
    ORDERS,
    corpus_at,
    extend_hash,
    find,
    is_leaf,
    match_length,
    prefetch_short_contexts,
    slot_at,
    token_at,
)
from draftlane.speculation.ngram.native import Record, Tokens, kernel, struct, tokens_at

OWN_TEXT, MEMORY, PREDICTION = range(3)
SOURCES = 3

CURSOR = struct(
    position=np.int64,  # of the token that it expects next; 0 if it has no place
    anchor=np.int64,  # where its last solid run ended
    run=np.int32,  # tokens matched in a row
    drift=np.int32,  # tokens since `anchor`
    credit=np.int32,  # rises with each match, falls with each miss
)
"""Follows a passage that the answer is copying, and keeps its place through a mismatch."""

SOURCE = struct(
    corpus=np.int64,  # address; 0 if the request has no such source
    context=np.int64,  # address of the answer's first token, in a text that this source may match
    key=KEY,
    cursor=CURSOR,
)
MATCHES = struct(
    levels=np.int64,  # how many of ORDERS matched
    slots=(np.int64, len(ORDERS)),  # their addresses
    longest_token=np.int64,  # what last followed the longest context
    longest_length=np.int64,
    longest_position=np.int64,
    cursor_token=np.int64,
)

_SOLID_RUN = 3
_MAX_DRIFT = 16
_SEARCH_AHEAD = 8


@kernel
def context_of(source: Record, length: int) -> Tokens:
    return tokens_at(source.context + 4 * length)


@kernel
def prepare(source: Record, length: int) -> None:
    """Starts loading what `look_up` will need."""
    prefetch_short_contexts(corpus_at(source.corpus), source.key, context_of(source, length))


@kernel
def _match_contexts(source: Record, context: Tokens, matches: Record) -> None:
    context_hash = source.key.seed
    matches.levels = hashed = 0
    for level in range(len(ORDERS)):
        for back in range(hashed, ORDERS[level]):
            context_hash = extend_hash(context_hash, context[-1 - back])
        hashed = ORDERS[level]
        address = find(corpus_at(source.corpus), source.key, context_hash)
        if not address:
            return
        matches.slots[level] = address
        matches.levels = level + 1
        if is_leaf(slot_at(address), level):
            return


@kernel
def look_up(source: Record, length: int, matches: Record) -> None:
    """Fills `matches` for an answer of `length` tokens. The cursor moves if they beat its credit."""
    corpus, cursor, context = corpus_at(source.corpus), source.cursor, context_of(source, length)
    _match_contexts(source, context, matches)
    if cursor.position and cursor.anchor >= corpus.oldest:
        matches.cursor_token = token_at(corpus, cursor.position)
    else:
        matches.cursor_token = NO_TOKEN
        cursor.position = 0
    matches.longest_token = NO_TOKEN
    if not matches.levels:
        return

    position = slot_at(matches.slots[matches.levels - 1]).position
    matches.longest_position = position
    matches.longest_token = token_at(corpus, position)
    if position == cursor.position and cursor.run:
        matches.longest_length = min(cursor.run, CONTEXT)
    else:
        matches.longest_length = match_length(corpus, position, context)
    if matches.cursor_token == NO_TOKEN or matches.longest_length > max(cursor.run, cursor.credit):
        cursor.position = cursor.anchor = position
        cursor.run = cursor.credit = matches.longest_length
        cursor.drift = 0
        matches.cursor_token = matches.longest_token


@kernel
def follow(source: Record, length: int) -> None:
    """Moves the cursor past the last of the answer's `length` tokens."""
    corpus, cursor, context = corpus_at(source.corpus), source.cursor, context_of(source, length)
    if not cursor.position:
        return
    cursor.drift += 1
    expected = token_at(corpus, cursor.position)
    if expected == context[-1] and expected != NO_TOKEN:
        cursor.position += 1
        cursor.run += 1
        cursor.credit = min(cursor.credit + 1, CONTEXT)
        if cursor.run >= _SOLID_RUN:
            cursor.anchor, cursor.drift = cursor.position, 0
        return

    cursor.run = 0
    cursor.credit = cursor.credit * 13 // 16
    if cursor.drift > _MAX_DRIFT:
        cursor.position = 0
        return
    # Assume a substitution, unless the token is found nearby, as after an insertion or a deletion.
    if expected != NO_TOKEN:
        cursor.position += 1
    for position in range(cursor.anchor, cursor.anchor + _SEARCH_AHEAD):
        token = token_at(corpus, position)
        if token == NO_TOKEN:  # what lies beyond may be another tenant's
            break
        if token == context[-1]:
            run = match_length(corpus, position + 1, context)
            if run > cursor.run:
                cursor.position, cursor.run = position + 1, run
