"""Drafts from a request's own text, its `prediction`, and its tenant's earlier answers."""

import secrets
from collections.abc import Sequence
from itertools import accumulate, chain, pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from draftlane.speculation.ngram.memory import MIN_BYTES, new_memory, tenant_key
from draftlane.speculation.ngram.mixer import Mixer
from draftlane.speculation.ngram.request import REQUEST, Request
from draftlane.speculation.ngram.step import finish, observe_batch, propose_batch

_TOKENS_INDEXED_ON_ADD = 256
_TOKENS_INDEXED_PER_STEP = 2048
_MAX_REQUESTS_INDEXED_PER_STEP = 8


class Drafts(NamedTuple):
    tokens: list[list[int]]
    """For each request asked, in order. A draft may be empty."""
    gain: float
    """The time that these drafts should save over plain decoding, net of their price, in request-steps."""
    survival: NDArray[np.float32]
    """[request, position]: the chance that a draft holds that far. The next call overwrites it."""


class NgramDrafter:
    """Serves one scheduler, from one thread. Creating it compiles the kernels, or loads them from disk.

    `secret` keys the hashes. It is random unless given, which only a replay that must repeat should do.
    """

    def __init__(self, memory_bytes: int, max_depth: int, *, secret: bytes | None = None) -> None:
        if memory_bytes and memory_bytes < MIN_BYTES:
            raise ValueError(
                f"An n-gram memory of {memory_bytes} bytes is too small; use 0, or at least 64 KiB"
            )
        self._max_depth = max_depth
        self._secret = secret or secrets.token_bytes(32)
        self._memory = new_memory(memory_bytes) if memory_bytes else None
        self._mixer = Mixer()
        self._requests: dict[str, Request] = {}
        self._addresses: dict[str, int] = {}
        self._indexing: dict[str, Request] = {}
        self._scratch = np.zeros(1, REQUEST)
        self._reserve_rows(1)

        self.add("warm-up", [0], max_tokens=1)
        self.observe([], [])
        self.propose([], 0.0, 0)
        self.remove("warm-up")

    def add(
        self,
        request_id: str,
        prompt: Sequence[int],
        *,
        max_tokens: int,
        tenant: str | None = None,
        prediction: Sequence[int] = (),
        resumed: int = 0,
    ) -> None:
        """Starts a request that may produce `max_tokens` tokens after `prompt`.

        The last `resumed` tokens of the prompt are the answer so far, as in a migrated stream. A long prompt
        or prediction is read during later steps, so the tokens that it has now must not change.
        """
        self.remove(request_id)
        key = tenant_key(self._secret, tenant)
        resumed = min(max(resumed, 0), len(prompt))
        request = Request(prompt, prediction, resumed, max(max_tokens, 0), key, self._memory)
        request.index(_TOKENS_INDEXED_ON_ADD)
        self._requests[request_id] = request
        self._addresses[request_id] = request.address
        if request.backlog:
            self._indexing[request_id] = request

    def remove(self, request_id: str) -> None:
        """Remembers the rest of the request's answer, and frees its state. An unknown id is no error."""
        if request_id in self._requests:
            finish(self._addresses.pop(request_id))
            del self._requests[request_id]
            self._indexing.pop(request_id, None)

    def observe(self, request_ids: Sequence[str], sampled: Sequence[Sequence[int]]) -> None:
        """Learns from the tokens that a step produced, and indexes a slice of these requests' long prompts.

        Call it in every step. Unknown ids, and tokens past `max_tokens`, are ignored.
        """
        if self._indexing:
            self._index_backlog(request_ids)
        counts = np.fromiter(map(len, sampled), np.int64, len(request_ids))
        tokens = np.fromiter(chain.from_iterable(sampled), np.int64)
        observe_batch(self._mixer.address, self._addresses_of(request_ids), counts, tokens)

    def propose(self, request_ids: Sequence[str], price: float, limit: int) -> Drafts:
        """Drafts as deep as pays, up to `limit`, and changes no request. Unknown ids get no draft.

        `price` is the cost of verifying one token, as a share of that request's step. At 0, a draft ends
        only where the candidates do.
        """
        rows = len(request_ids)
        if rows > len(self._depths):
            self._reserve_rows(2 * rows)
        gain = propose_batch(
            self._mixer.address,
            self._addresses_of(request_ids),
            float(price),
            min(limit, self._max_depth),
            self._scratch,
            self._depths,
            self._tokens,
            self._survival,
        )
        bounds = list(accumulate(self._depths[:rows].tolist(), initial=0))
        tokens = self._tokens[: bounds[-1]].tolist()
        return Drafts([tokens[start:stop] for start, stop in pairwise(bounds)], gain, self._survival[:rows])

    def is_indexing(self, request_id: str) -> bool:
        """Whether part of the request's prompt or prediction has yet to be read."""
        return request_id in self._indexing

    def _addresses_of(self, request_ids: Sequence[str]) -> NDArray[np.int64]:
        return np.array([self._addresses.get(request_id, 0) for request_id in request_ids], np.int64)

    def _reserve_rows(self, rows: int) -> None:
        self._depths = np.zeros(rows, np.int64)
        self._tokens = np.zeros(rows * self._max_depth, np.int64)
        self._survival = np.zeros((rows, self._max_depth), np.float32)

    def _index_backlog(self, request_ids: Sequence[str]) -> None:
        """Shares one step's budget among the running requests. One that is only queued takes no table yet."""
        waiting = [request_id for request_id in request_ids if request_id in self._indexing]
        del waiting[_MAX_REQUESTS_INDEXED_PER_STEP:]
        for request_id in waiting:
            request = self._indexing[request_id]
            request.index(_TOKENS_INDEXED_PER_STEP // len(waiting))
            if not request.backlog:
                del self._indexing[request_id]
