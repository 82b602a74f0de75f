"""Drafts from a request's text, its `prediction`, its tenant's earlier answers, and a model's chain."""

import itertools
import secrets
from collections import deque
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from draftlane.speculation.governor.plan import ChainOutcomes, DraftRequest, Outlook
from draftlane.speculation.ngram.corpus import CONTEXT, NO_TOKEN
from draftlane.speculation.ngram.memory import MIN_BYTES, new_memory, tenant_digest, tenant_key
from draftlane.speculation.ngram.mixer import Mixer
from draftlane.speculation.ngram.native import address_of
from draftlane.speculation.ngram.request import REQUEST, Request
from draftlane.speculation.ngram.sampled import Sampled
from draftlane.speculation.ngram.source import MEMORY
from draftlane.speculation.ngram.state import Answers, State
from draftlane.speculation.ngram.step import finish, learn_batch, propose_batch
from draftlane.speculation.ngram.store import Saver, StateFile

_TOKENS_INDEXED_ON_ADD = 256
_TOKENS_INDEXED_PER_STEP = 2048
_MAX_REQUESTS_INDEXED_PER_STEP = 8


class Drafts(NamedTuple):
    """A row for each request asked, in order."""

    lengths: NDArray[np.int64]
    """[request, 2]: the draft's, which may be 0, and that of its start which came from the model drafter."""
    padded: NDArray[np.int64]
    """[request, position]. Past its length a row has guesses that were not worth their price, then zeros."""
    survival: NDArray[np.float32]
    """[request, position]: the chance that a draft holds that far. It is 0 past the draft's end."""
    known: int
    """How many of the requests the drafter has been told of."""

    @property
    def tokens(self) -> list[list[int]]:
        rows = zip(self.padded.tolist(), self.lengths.tolist(), strict=True)
        return [tokens[:length] for tokens, (length, _) in rows]

    def gain(self, price: float) -> float:
        """What these drafts should save over plain decoding, net of their price, in request-steps."""
        return float(self.survival.sum() - price * np.count_nonzero(self.survival))

    def outlook(self) -> Outlook | None:
        if not self.known:
            return None
        length = np.count_nonzero(self.survival) / self.known
        return Outlook(self.survival.sum(axis=0) / self.known, float(length), self.known)


class NgramDrafter:
    """Serves one engine, from one thread. Creating it compiles the kernels, or loads them from disk.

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
        self._tenants: dict[str, bytes] = {}
        self._strangers = itertools.count()
        self._saver: Saver | None = None
        self._unsaved: deque[tuple[bytes, NDArray[np.int32]]] = deque()

        self.add("warm-up", [0], max_tokens=1)
        self.observe([], [])
        self.propose([], 0.0, 0)
        self.remove("warm-up")

    def keep_state(self, file: StateFile) -> None:
        """Takes up what the file has, and saves to it from now until `close`. Call it before any request."""
        if (state := file.load()) is not None:
            self._restore(state)
        self._saver = Saver(file, self._take_news)

    def close(self) -> None:
        for request_id in list(self._requests):
            self.remove(request_id)
        saver, self._saver = self._saver, None
        if saver is not None:
            saver.close()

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
        A request without a `tenant` neither reads nor writes the memory.
        """
        self.remove(request_id)
        if tenant is None:  # A key of its own, since the weights learn tokens by key.
            key, memory = tenant_key(self._secret, b"%d" % next(self._strangers)), None
        else:
            self._tenants[request_id] = tenant_digest(tenant)
            key, memory = tenant_key(self._secret, self._tenants[request_id]), self._memory
        resumed = min(max(resumed, 0), len(prompt))
        request = Request(prompt, prediction, resumed, max(max_tokens, 0), key, memory)
        request.index(_TOKENS_INDEXED_ON_ADD)
        self._requests[request_id] = request
        self._addresses[request_id] = request.address
        if request.backlog:
            self._indexing[request_id] = request

    def add_all(self, requests: Iterable[DraftRequest]) -> None:
        for request_id, max_tokens, prompt, tenant, prediction, resumed in requests:
            self.add(
                request_id,
                prompt,
                max_tokens=max_tokens,
                tenant=tenant,
                prediction=prediction,
                resumed=resumed,
            )

    def remove(self, request_id: str) -> None:
        """Remembers the rest of the request's answer, and frees its state. An unknown id is no error."""
        if request_id in self._requests:
            finish(self._addresses.pop(request_id))
            request, tenant = self._requests.pop(request_id), self._tenants.pop(request_id, None)
            self._indexing.pop(request_id, None)
            if self._saver and tenant and len(answer := request.written()):
                self._unsaved.append((tenant, answer))

    def learn(self, step: Sampled) -> ChainOutcomes:
        """Learns from the tokens that a step produced, and indexes a slice of these requests' long prompts.

        Call it once for every step. Unknown ids, and tokens past `max_tokens`, are ignored.
        """
        if self._indexing:
            self._index_backlog(step.request_ids)
        tried, right = np.empty((2, len(step.request_ids)), np.int64)
        learn_batch(self._mixer.address, self._addresses_of(step.request_ids), *step[1:], tried, right)
        if not tried.any():
            return ChainOutcomes()
        return ChainOutcomes(tried[tried > 0].tolist(), right[tried > 0].tolist())

    def propose_after(self, step: Sampled, price: float, limit: int) -> Drafts:
        """Drafts what follows a step that `learn` has yet to see, as deep as pays, and changes no request.

        `price` is the cost of verifying one token, as a share of that request's step. At 0, a draft ends
        only at `limit`, or where the candidates do. An unknown id gets the model's chain as it is.
        """
        addresses = self._addresses_of(step.request_ids)
        rows, limit = len(addresses), min(limit, self._max_depth)
        lengths, tokens = np.zeros((rows, 2), np.int64), np.zeros((rows, limit), np.int64)
        survival = np.zeros((rows, limit), np.float32)
        propose_batch(
            self._mixer.address,
            addresses,
            *step[1:],
            float(price),
            limit,
            self._scratch,
            lengths,
            tokens,
            survival,
        )
        return Drafts(lengths, tokens, survival, int(np.count_nonzero(addresses)))

    def observe(self, request_ids: Sequence[str], sampled: Sequence[Sequence[int]]) -> None:
        """`learn`, for a step without a model drafter."""
        self.learn(Sampled.of(request_ids, sampled))

    def propose(self, request_ids: Sequence[str], price: float, limit: int) -> Drafts:
        """`propose_after`, when every step has been learnt."""
        rows = len(request_ids)
        nothing_new = Sampled(request_ids, np.zeros(rows, np.int32), np.zeros((rows, 0), np.int64))
        return self.propose_after(nothing_new, price, limit)

    def is_indexing(self, request_id: str) -> bool:
        """Whether part of the request's prompt or prediction has yet to be read."""
        return request_id in self._indexing

    def _take_news(self) -> State:
        """It runs in the saver's thread. Weights copied in the middle of a step are as good as any."""
        finished = [self._unsaved.popleft() for _ in range(len(self._unsaved))]
        return State(self._secret, self._mixer.pairs.copy(), Answers.of(finished))

    def _restore(self, state: State) -> None:
        """Remembers each answer as that of a request which has just ended."""
        if state.weights.shape == self._mixer.pairs.shape:  # Else a release with other features wrote them.
            self._secret, self._mixer.pairs[:] = state.secret, state.weights
        if self._memory is None:
            return
        text = np.full(CONTEXT + state.answers.lengths.max(initial=0), NO_TOKEN, np.int32)
        record = np.zeros(1, REQUEST)
        request, address = record[0], address_of(record)
        source = request["sources"][MEMORY]
        source["corpus"], source["context"] = self._memory.address, address_of(text) + 4 * CONTEXT
        for tenant, tokens in state.answers:
            text[CONTEXT : CONTEXT + len(tokens)] = tokens
            source["key"] = tenant_key(self._secret, tenant)
            request["remembered"], request["length"] = 0, len(tokens)
            finish(address)

    def _addresses_of(self, request_ids: Sequence[str]) -> NDArray[np.int64]:
        return np.array([self._addresses.get(request_id, 0) for request_id in request_ids], np.int64)

    def _index_backlog(self, request_ids: Sequence[str]) -> None:
        """Shares one step's budget among the running requests. One that is only queued takes no table yet."""
        waiting = [request_id for request_id in request_ids if request_id in self._indexing]
        del waiting[_MAX_REQUESTS_INDEXED_PER_STEP:]
        for request_id in waiting:
            request = self._indexing[request_id]
            request.index(_TOKENS_INDEXED_PER_STEP // len(waiting))
            if not request.backlog:
                del self._indexing[request_id]
