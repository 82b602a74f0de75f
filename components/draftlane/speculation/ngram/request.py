"""One request's state. Its prompt and prediction are copied and indexed in slices, so that no step waits."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from draftlane.speculation.ngram.chain import CHAIN
from draftlane.speculation.ngram.corpus import CONTEXT, KEY, NO_TOKEN, Corpus, corpus_at, insert
from draftlane.speculation.ngram.native import Record, address_of, entry_point, record_at, reserve, struct
from draftlane.speculation.ngram.source import MEMORY, OWN_TEXT, PREDICTION, SOURCE, SOURCES

REQUEST = struct(
    sources=(SOURCE, SOURCES),
    chain=CHAIN,
    length=np.int64,  # of the answer so far
    max_length=np.int64,
    remembered=np.int64,  # how much of the answer is in the memory
)
request_at = record_at(REQUEST)

_MAX_ANSWER = 1 << 22
_TABLE_BYTES_PER_TOKEN = 512
_MAX_TABLE_BYTES = 12 << 20
"""Holds the newest 100,000 tokens or more."""


@entry_point
def _index(corpus_address: int, key: Record, start: int, stop: int) -> None:
    for position in range(start, stop):
        insert(corpus_at(corpus_address), key[0], position)


@dataclass
class _Backlog:
    """The part of a text, from `start` to `stop`, that is not in its corpus yet."""

    corpus: Corpus
    key: Record
    tokens: Sequence[int]
    start: int
    stop: int
    newest_first: bool

    def index(self, budget: int) -> int:
        count = min(budget, self.stop - self.start)
        if self.newest_first:
            self.stop -= count
            first = self.stop
        else:
            first = self.start
            self.start += count
        copy_from = max(0, first - CONTEXT)
        piece = array("i", self.tokens[copy_from : first + count])
        self.corpus.text[CONTEXT + copy_from : CONTEXT + first + count] = piece
        if not self.newest_first:
            self.corpus.end_at(first + count)
        _index(self.corpus.address, self.key, CONTEXT + first, CONTEXT + first + count)
        return count


class Request:
    """Owns the memory behind one REQUEST record."""

    def __init__(
        self,
        prompt: Sequence[int],
        prediction: Sequence[int],
        resumed: int,
        max_tokens: int,
        key: tuple[int, int],
        memory: Corpus | None,
    ) -> None:
        max_tokens, self._resumed = min(max_tokens, _MAX_ANSWER), resumed
        self._record = np.zeros(1, REQUEST)
        self.address = address_of(self._record)
        record = self._record[0]
        record["length"] = record["remembered"] = resumed
        record["max_length"] = resumed + max_tokens

        # The memory and the prediction are matched against the answer alone, so it has a copy of its own.
        self._answer = reserve(4 * (CONTEXT + resumed + max_tokens + 1)).view(np.int32)
        self._answer[:CONTEXT] = NO_TOKEN
        recent = min(resumed, CONTEXT)
        self._answer[CONTEXT + resumed - recent : CONTEXT + resumed] = prompt[len(prompt) - recent :]
        keys = np.array([key], KEY)
        sources = record["sources"]
        sources["key"] = keys[0]
        sources["context"] = address_of(self._answer) + 4 * CONTEXT

        self._own_text = _corpus_for(len(prompt) + max_tokens)
        self._own_text.end_at(len(prompt))
        sources[OWN_TEXT]["corpus"] = self._own_text.address
        sources[OWN_TEXT]["context"] = address_of(self._own_text.text) + 4 * (CONTEXT + len(prompt) - resumed)
        self.backlog = [_Backlog(self._own_text, keys, prompt, 0, len(prompt), newest_first=True)]

        if memory:
            sources[MEMORY]["corpus"] = memory.address
        if prediction:
            self._prediction = _corpus_for(len(prediction))
            sources[PREDICTION]["corpus"] = self._prediction.address
            self.backlog.append(
                _Backlog(self._prediction, keys, prediction, 0, len(prediction), newest_first=False)
            )

    def index(self, budget: int) -> int:
        """Indexes up to `budget` more tokens of the prompt and the prediction, and returns how many."""
        share = budget // len(self.backlog)
        indexed = sum(text.index(share) for text in self.backlog)
        self.backlog = [text for text in self.backlog if text.start < text.stop]
        return indexed

    def written(self) -> NDArray[np.int32]:
        """A copy of the part of the answer that this drafter has seen being written."""
        return self._answer[CONTEXT + self._resumed : CONTEXT + self._record[0]["length"]].copy()


def _corpus_for(tokens: int) -> Corpus:
    return Corpus(CONTEXT + tokens + 1, min(tokens * _TABLE_BYTES_PER_TOKEN, _MAX_TABLE_BYTES))
