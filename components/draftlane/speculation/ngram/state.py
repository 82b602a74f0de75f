"""What the drafter keeps across a restart, and its bytes on disk. Pure.

The file holds plain answers and weights, and none of the drafter's tables. Those are built again from the
answers. So no address or offset comes from a file, and the tables can change from one release to the next.

    draftlane-ngram VERSION CHECKSUM   a line; the checksum is the SHA-256 of all that follows it
    HEADER                             a line of JSON
    weights, tenants, lengths, tokens  little-endian arrays
"""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple, Self

import msgspec
import numpy as np
from numpy.typing import NDArray

FORMAT_VERSION = 1
TENANT_BYTES = 16

_MAGIC = b"draftlane-ngram"
_FLOAT, _INT, _TENANT = np.dtype("<f4"), np.dtype("<i4"), np.dtype(f"V{TENANT_BYTES}")
_ANSWER_OVERHEAD = 32
"""What an answer costs the memory beside its own tokens, in tokens."""

_Count = Annotated[int, msgspec.Meta(ge=0, lt=2**40)]


class UnusableState(Exception):
    """Its text continues a sentence that begins with the file's name."""


class Vocabulary(NamedTuple):
    digest: str
    size: int


@dataclass(frozen=True)
class Answers:
    """From the oldest to the newest."""

    tenants: NDArray[np.void]
    """The digest of each answer's tenant."""
    lengths: NDArray[np.int32]
    tokens: NDArray[np.int32]
    """Of all the answers, end to end."""

    @classmethod
    def of(cls, answers: Sequence[tuple[bytes, NDArray[np.int32]]]) -> Self:
        return cls(
            np.frombuffer(b"".join(tenant for tenant, _ in answers), _TENANT),
            np.array([len(tokens) for _, tokens in answers], _INT),
            np.concatenate([np.empty(0, _INT), *(tokens for _, tokens in answers)]),
        )

    def __iter__(self) -> Iterator[tuple[bytes, NDArray[np.int32]]]:
        start = 0
        for tenant, length in zip(self.tenants.tolist(), self.lengths.tolist(), strict=True):
            yield tenant, self.tokens[start : start + length]
            start += length

    def __add__(self, newer: "Answers") -> "Answers":
        return Answers(
            np.concatenate([self.tenants, newer.tenants]),
            np.concatenate([self.lengths, newer.lengths]),
            np.concatenate([self.tokens, newer.tokens]),
        )

    def newest(self, capacity: int) -> "Answers":
        """As many whole answers as a memory of `capacity` tokens holds."""
        fits = self.lengths.astype(np.int64) + _ANSWER_OVERHEAD <= capacity
        if not fits.all():  # One that could never fit must not push out all before it.
            tokens = self.tokens[np.repeat(fits, self.lengths)]
            return Answers(self.tenants[fits], self.lengths[fits], tokens).newest(capacity)
        costs = np.cumsum(self.lengths[::-1] + _ANSWER_OVERHEAD, dtype=np.int64)
        first = len(costs) - int(np.searchsorted(costs, capacity, side="right"))
        return Answers(self.tenants[first:], self.lengths[first:], self.tokens[self.lengths[:first].sum() :])


@dataclass(frozen=True)
class State:
    secret: bytes
    """It keys the hashes by which the weights know a tenant's tokens."""
    weights: NDArray[np.float32]
    """[weight, 2]: its value, and AdaGrad's sum of squares."""
    answers: Answers


class _Header(msgspec.Struct):
    vocabulary: str
    secret: Annotated[bytes, msgspec.Meta(max_length=64)]
    weights: _Count
    answers: _Count
    tokens: _Count


def encode(state: State, vocabulary: Vocabulary) -> list[Any]:
    """The file's parts, in order. The large ones are not copied, since that would hold the GIL."""
    answers = state.answers
    counts = len(state.weights), len(answers.lengths), len(answers.tokens)
    header = msgspec.json.encode(_Header(vocabulary.digest, state.secret, *counts)) + b"\n"
    parts: list[Any] = [header, state.weights, answers.tenants, answers.lengths, answers.tokens]
    checksum = hashlib.sha256()
    for part in parts:
        checksum.update(part)
    return [b"%s %d %s\n" % (_MAGIC, FORMAT_VERSION, checksum.hexdigest().encode()), *parts]


def decode(data: bytes, vocabulary: Vocabulary) -> State:
    try:
        return _decode(data, vocabulary)
    except (ValueError, msgspec.DecodeError) as error:
        raise UnusableState(f"is damaged ({error})") from None


def _decode(data: bytes, vocabulary: Vocabulary) -> State:
    header_at = data.find(b"\n", 0, 256) + 1
    words = data[:header_at].split()
    if len(words) < 3 or words[0] != _MAGIC:
        raise ValueError("it does not begin as such a file does")
    if int(words[1]) != FORMAT_VERSION:
        raise UnusableState(f"has format {int(words[1])}, and this release reads {FORMAT_VERSION}")
    if hashlib.sha256(memoryview(data)[header_at:]).hexdigest().encode() != words[2]:
        raise ValueError("its checksum is wrong")
    offset = data.index(b"\n", header_at) + 1
    header = msgspec.json.decode(data[header_at:offset], type=_Header)
    if header.vocabulary != vocabulary.digest:
        raise UnusableState("is from another tokenizer")

    def take(dtype: np.dtype[Any], count: int) -> NDArray[Any]:
        nonlocal offset
        array = np.frombuffer(data, dtype, count, offset)
        offset += array.nbytes
        return array

    weights = take(_FLOAT, 2 * header.weights).reshape(-1, 2)
    answers = Answers(take(_TENANT, header.answers), take(_INT, header.answers), take(_INT, header.tokens))
    if not (np.isfinite(weights).all() and (weights[:, 1] > 0).all()):
        raise ValueError("a weight is out of range")
    if answers.lengths.min(initial=0) < 0 or answers.lengths.sum() != header.tokens:
        raise ValueError("its answers do not add up")
    if answers.tokens.min(initial=0) < 0 or answers.tokens.max(initial=0) >= vocabulary.size:
        raise ValueError("a token is not in the model's vocabulary")
    return State(header.secret, weights, answers)
