"""A tokenizer with one token for each byte, whose id is the byte's value, and a ChatML template."""

import json
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

_SPECIAL = ("<|im_start|>", "<|im_end|>", "<|mask|>")
START, END, MASK = range(256, 256 + len(_SPECIAL))
VOCABULARY = 256 + len(_SPECIAL)

_CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\n' + message['content'] + '<|im_end|>\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)


def write_tokenizer(folder: Path) -> None:
    tokenizer = Tokenizer(models.BPE(_byte_vocabulary(), merges=[]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(list(_SPECIAL))
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": "<|im_start|>",
        "eos_token": "<|im_end|>",
        "chat_template": _CHAT_TEMPLATE,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    (folder / "generation_config.json").write_text(json.dumps({"bos_token_id": START, "eos_token_id": END}))


def _byte_vocabulary() -> dict[str, int]:
    """ByteLevel spells a printable byte as itself, and the others, in order, from U+0100 on."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    stand_ins = (character for character in alphabet if ord(character) > 255)
    return {chr(byte) if chr(byte) in alphabet else next(stand_ins): byte for byte in range(256)}
