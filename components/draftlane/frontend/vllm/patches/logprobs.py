"""Gives logprobs the true bytes of a token that is part of a character and, in a chat, the token's id."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
"""How SentencePiece spells a byte."""
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + number): byte for number, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}
"""How byte-level BPE spells each byte."""


def adapt(chat: Any, responses: Any, tokenizer: Any) -> None:
    """`chat` and `responses` are what serves those routes in vLLM."""
    of_chat, of_response = chat._create_chat_logprobs, responses._create_response_logprobs

    def create_for_chat(token_ids: Sequence[int], top_logprobs: Sequence[Any], **options: Any) -> Any:
        logprobs = of_chat(token_ids=token_ids, top_logprobs=top_logprobs, **options)
        logprobs.refusal = None
        for entry, token, candidates in zip(logprobs.content, token_ids, top_logprobs, strict=True):
            entry.token_id = token
            _correct_bytes(entry, token, candidates, tokenizer)
        return logprobs

    def create_for_response(token_ids: Sequence[int], logprobs: Sequence[Any], **options: Any) -> Any:
        entries = of_response(token_ids=token_ids, logprobs=logprobs, **options)
        for entry, token, candidates in zip(entries, token_ids, logprobs, strict=True):
            _correct_bytes(entry, token, candidates, tokenizer)
        return entries

    chat._create_chat_logprobs, responses._create_response_logprobs = create_for_chat, create_for_response


def _correct_bytes(entry: Any, token: int, candidates: Iterable[int], tokenizer: Any) -> None:
    for each, each_token in ((entry, token), *zip(entry.top_logprobs, candidates, strict=False)):
        if not each.token or not each.token.isascii():
            each.bytes = _partial_character(tokenizer, each_token) or each.bytes


def _partial_character(tokenizer: Any, token: int) -> list[int] | None:
    """The token's bytes, if they are not text by themselves."""
    if "\ufffd" not in tokenizer.decode([token]):
        return None
    (piece,) = tokenizer.convert_ids_to_tokens([token])
    if isinstance(piece, bytes):
        return list(piece)
    if byte := _BYTE_TOKEN.fullmatch(piece):
        return [int(byte[1], 16)]
    if set(piece) <= _BYTE_OF.keys():
        return [_BYTE_OF[character] for character in piece]
    return None
