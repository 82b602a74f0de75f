"""What the simulated model says. Each token follows from those before, so any worker can resume a stream."""

import html
import re
import string
import zlib
from array import array
from collections.abc import Iterator, Sequence
from itertools import chain, islice

from tokenizers import Tokenizer

from draftlane.engines.base import EngineRequest

_SCRIPT = re.compile(r"<say>(.*?)</say>", re.DOTALL)


class TextGenerator:
    """Writes endless filler words or, for a prompt that holds `<say>TEXT</say>`, that text HTML-unescaped."""

    def __init__(self, tokenizer: Tokenizer, end_token: int) -> None:
        self._tokenizer = tokenizer
        self._end_token = end_token
        texts = tokenizer.decode_batch([[token] for token in range(min(tokenizer.get_vocab_size(), 2000))])
        words = [token for token, text in enumerate(texts) if re.fullmatch(r" ?[a-z]\w+", text)]
        self._words = words or self.encode(string.ascii_lowercase)  # A tokenizer of bytes has no words.

    def continuations(self, request: EngineRequest) -> list[Iterator[int]]:
        """One for each choice, from where the answer stands."""
        prompt = request.prompt[: len(request.prompt) - request.resumed]
        (text,) = self._tokenizer.decode_batch([prompt])
        script = _SCRIPT.search(text)
        opening = [*self.encode(html.unescape(script[1])), self._end_token] if script else []
        packed = array("I", prompt)
        fillers = (self._filler(zlib.crc32(packed, choice)) for choice in range(request.sampling.get("n", 1)))
        return [islice(chain(opening, filler), request.resumed, None) for filler in fillers]

    def _filler(self, state: int) -> Iterator[int]:
        while True:
            token = self._words[state % len(self._words)]
            yield token
            state = zlib.crc32(array("I", [token]), state)

    def encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        # Only the methods for batches release the GIL.
        (encoding,) = self._tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        return list(encoding.ids)

    def decode(self, tokens: Sequence[int]) -> str:
        text: str = self._tokenizer.decode(list(tokens))
        return text
