"""What a checkpoint says about itself: its config, and the names and shapes of its tensors."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

from draftlane.errors import DraftlaneError

_DECODER_KEYS = ("transformer_layer_config", "thinker_config", "text_config", "llm_config", "language_config")
_CONTEXT_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length", "max_sequence_length")
_LENGTH_KEYS = (*_CONTEXT_KEYS, "model_max_length")
_ROPE_ALREADY_SCALED = ("su", "longrope", "llama3", "yarn", "deepseek_yarn", "deepseek_llama_scaling")
_RECURRENT_KEYS = (
    "full_attention_interval",
    "full_attn_idxs",
    "hybrid_override_pattern",
    "layer_group_size",
    "linear_attn_config",
    "mamba_d_state",
    "ssm_state_size",
    "state_size",
)
_PLAIN_WIDTHS = {"F32": 4, "F16": 2, "BF16": 2}
_RECURRENT_LAYER = re.compile("linear|mamba|conv")


class Tensor(NamedTuple):
    dtype: str
    """As safetensors spells it: BF16, F8_E4M3, U8."""
    shape: tuple[int, ...]
    size: int
    """Bytes on disk. Where one tensor stands for its like in every expert of a layer, their sum."""

    @property
    def is_plain(self) -> bool:
        """Not quantised: its shape is the layer's, and the engine casts it to the model's dtype."""
        return self.dtype in _PLAIN_WIDTHS

    def loaded_size(self, width: int) -> int:
        """Bytes in memory, where a plain element takes `width`."""
        return self.size * width // _PLAIN_WIDTHS[self.dtype] if self.is_plain else self.size


@dataclass(frozen=True)
class Checkpoint:
    """Every property is None where the config does not say. A rule then has nothing to object to."""

    name: str
    """A hub name or a folder."""
    config: Mapping[str, Any] = field(default_factory=dict)
    """Empty for a source that only vLLM can read, such as GGUF or object storage."""
    tensors: Mapping[str, Tensor] | None = None
    """Empty when there are no weights. None when they were not read, or are not safetensors."""
    pools: bool = False
    """It is a Sentence Transformers model, which pools its states into an embedding."""

    def get(self, key: str) -> Any:
        """A key of the language model's own config, wherever it is nested, or else of the whole."""
        value = self._decoder.get(key)
        return self.config.get(key) if value is None else value

    def integer(self, *keys: str) -> int | None:
        """The first of `keys` that is set. A list has a value for each layer, and counts as unknown."""
        for key in keys:
            value = self.get(key)
            if value is None or isinstance(value, list):
                continue
            # Models with config classes of their own get away with a length such as 1e6.
            is_length = isinstance(value, float) and value.is_integer() and key in _LENGTH_KEYS
            if type(value) is not int and not is_length:
                raise self.malformed(key, value, "a whole number, without quotes or a decimal point")
            return int(value)
        return None

    def section(self, key: str) -> Mapping[str, Any]:
        value = self.get(key) or {}
        if not isinstance(value, Mapping):
            raise self.malformed(key, value, "an object")
        return value

    def strings(self, key: str) -> tuple[str, ...]:
        value = self.config.get(key) or self._decoder.get(key) or []
        if not isinstance(value, list):
            raise self.malformed(key, value, "a list")
        return tuple(map(str, value))

    def malformed(self, key: str, value: Any, expected: str) -> DraftlaneError:
        return DraftlaneError(f"{self.name}: {key} in config.json is {value!r}; it must be {expected}")

    def overridden(self, overrides: Mapping[str, Any]) -> Self:
        """After vLLM's `--hf-overrides`, which reaches the target and never the drafter."""
        return replace(self, config=_merged(self.config, overrides))

    @property
    def architecture(self) -> str | None:
        return next(iter(self.strings("architectures")), None)

    @property
    def model_type(self) -> str:
        return str(self.config.get("model_type") or "")

    @property
    def hidden_size(self) -> int | None:
        return self.integer("hidden_size", "n_embd", "d_model")

    @property
    def vocab_size(self) -> int | None:
        return self.integer("vocab_size")

    @property
    def layers(self) -> int | None:
        return self.integer("num_hidden_layers", "n_layer")

    @property
    def heads(self) -> int | None:
        return self.integer("num_attention_heads", "n_head")

    @property
    def kv_heads(self) -> int | None:
        return self.integer("num_key_value_heads") or self.heads

    @property
    def quantization(self) -> str | None:
        method = self.section("quantization_config").get("quant_method")
        return str(method).lower() if method else None

    @property
    def context(self) -> int | None:
        """The longest sequence, derived as vLLM derives it."""
        limits = [limit for key in _CONTEXT_KEYS if (limit := self.integer(key))]
        limit = self.integer("model_max_length") or min(limits, default=None)
        rope = self.section("rope_scaling") or self.section("rope_parameters")
        if isinstance(rope.get("full_attention"), Mapping):  # one entry for each kind of layer
            rope = rope["full_attention"]
        factor, kind = rope.get("factor"), rope.get("rope_type") or rope.get("type")
        is_scaled = kind not in _ROPE_ALREADY_SCALED and "gemma3" not in self.model_type
        return int(limit * factor) if limit and is_scaled and isinstance(factor, int | float) else limit

    @property
    def is_hybrid(self) -> bool:
        """Some layers keep a recurrent state instead of a KV cache: Mamba, or linear attention."""
        if kinds := self.strings("layer_types") or self.strings("layers_block_type"):
            return any(_RECURRENT_LAYER.search(kind) for kind in kinds)
        return any(self.get(key) for key in _RECURRENT_KEYS)

    @cached_property
    def _decoder(self) -> Mapping[str, Any]:
        config = self.config
        for key in _DECODER_KEYS:
            if isinstance(nested := config.get(key), Mapping):
                config = nested
        return config


def _merged(config: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(config)
    for key, value in overrides.items():
        both_nested = isinstance(value, Mapping) and isinstance(config.get(key), Mapping)
        merged[key] = _merged(config[key], value) if both_nested else value
    return merged
