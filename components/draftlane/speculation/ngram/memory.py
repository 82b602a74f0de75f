"""Earlier answers of every tenant, in one corpus whose text is a ring.

An answer is appended in passages while it is being written. Each passage repeats the tokens before it as
context and ends in NO_TOKEN, so neither a match nor a cursor can run from one passage into the next.
Tenants differ only in the keys of their contexts, so a tenant costs nothing but its text.
"""

import hashlib

from draftlane.speculation.ngram.corpus import CONTEXT, NO_TOKEN, Corpus, corpus_at, insert
from draftlane.speculation.ngram.native import Record, kernel, tokens_at
from draftlane.speculation.ngram.source import MEMORY, context_of, prepare
from draftlane.speculation.ngram.state import TENANT_BYTES

PASSAGE = 64
MIN_BYTES = 1 << 16
_MIN_BYTES_PER_TOKEN = 80
"""About the least that the table needs. The ring is sized by it, so that the table is what fills first."""


def capacity(size: int) -> int:
    """The most tokens that a memory of `size` bytes can recall."""
    return size // _MIN_BYTES_PER_TOKEN


def new_memory(size: int) -> Corpus:
    """A corpus of `size` bytes in all."""
    text_length = capacity(size) * (CONTEXT + PASSAGE + 1) // PASSAGE
    ring_length = 1 << text_length.bit_length()
    return Corpus(ring_length, size - 4 * ring_length, ring=True)


def tenant_digest(tenant: str) -> bytes:
    """How the drafter and its saved state know a tenant."""
    return hashlib.blake2b(ascii(tenant).encode(), digest_size=TENANT_BYTES).digest()


def tenant_key(secret: bytes, tenant: bytes) -> tuple[int, int]:
    """The seed and tag of a tenant's contexts: 96 bits that nobody can compute without the secret."""
    digest = hashlib.blake2b(tenant, key=secret, digest_size=12).digest()
    return int.from_bytes(digest[:8]), int.from_bytes(digest[8:])


@kernel
def remember(request: Record) -> None:
    """Appends the part of the answer that the memory does not have yet."""
    source = request.sources[MEMORY]
    count = request.length - request.remembered
    if not source.corpus or not count:
        return
    memory = corpus_at(source.corpus)
    ring = tokens_at(memory.text)
    passage = context_of(source, request.remembered)
    start = memory.end + CONTEXT
    for offset in range(-CONTEXT, count):
        ring[(start + offset) & memory.text_mask] = passage[offset]
    ring[(start + count) & memory.text_mask] = NO_TOKEN
    memory.end = start + count + 1
    memory.oldest = max(memory.oldest, memory.end - memory.text_mask + CONTEXT)
    for offset in range(count):
        prepare(source, request.remembered + min(offset + 2, count))
        insert(memory, source.key, start + offset)
    request.remembered = request.length
