"""A checkpoint without weights that has the shape and the tokenizer of Llama 3.1 8B, and an EAGLE-3 head."""

import json
from importlib.util import find_spec
from pathlib import Path

from draftlane.errors import UsageError

FOLDER = Path.home() / ".cache" / "draftlane" / "benchmark"
"""vLLM's cache of compiled code goes by the model's path, so that is the same in every run."""
SHAPE = {
    "model_type": "llama",
    "transformers_version": "5.17.0",  # Without one, transformers takes the tokenizer for Mistral's.
    "dtype": "bfloat16",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 128256,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": False,
    "bos_token_id": 128000,
    "eos_token_id": 128009,
}
TARGET = SHAPE | {"architectures": ["LlamaForCausalLM"], "num_hidden_layers": 32}
HEAD = SHAPE | {
    "architectures": ["Eagle3LlamaForCausalLM"],
    "num_hidden_layers": 1,
    "draft_vocab_size": 32000,
}

_BEGIN, _END_OF_TURN = "<|begin_of_text|>", "<|eot_id|>"
_NAMED = {0: _BEGIN, 1: "<|end_of_text|>", 6: "<|start_header_id|>", 7: "<|end_header_id|>", 9: _END_OF_TURN}
_TEMPLATE = (
    "{% macro header(role) %}<|start_header_id|>{{ role }}<|end_header_id|>\n\n{% endmacro %}{{ bos_token }}"
    "{% for message in messages %}{{ header(message.role) + message.content + eos_token }}{% endfor %}"
    "{{ header('assistant') if add_generation_prompt }}"
)


def write() -> tuple[Path, Path]:
    """The target's folder and the head's. They load with `--load-format dummy`."""
    target, head = FOLDER / "random-llama-8b", FOLDER / "random-head"
    if not (target / "tokenizer.json").exists():
        _write_tokenizer(target)
    head.mkdir(exist_ok=True)
    (target / "config.json").write_text(json.dumps(TARGET))
    (head / "config.json").write_text(json.dumps(HEAD))
    return target, head


def _write_tokenizer(folder: Path) -> None:
    from transformers import PreTrainedTokenizerFast
    from transformers.convert_slow_tokenizer import TikTokenConverter

    package = find_spec("llama_models")
    if package is None:
        raise UsageError("Llama 3's tokenizer is missing. Run `pip install --no-deps llama-models tiktoken`.")
    ranks = Path(*package.submodule_search_locations, "llama3", "tokenizer.model")
    special = [_NAMED.get(number, f"<|reserved_special_token_{number}|>") for number in range(256)]
    converted = TikTokenConverter(str(ranks), extra_special_tokens=special).converted()
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=converted, bos_token=_BEGIN, eos_token=_END_OF_TURN, chat_template=_TEMPLATE
    )
    tokenizer.save_pretrained(folder)
