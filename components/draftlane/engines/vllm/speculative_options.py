"""The keys of vLLM's speculative config that an operator may set, and what each takes."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from draftlane.errors import UsageError
from draftlane.planning.spelling import suggest


@dataclass(frozen=True)
class Kind:
    description: str
    accepts: Callable[[Any], bool]


def _is_whole(value: Any) -> bool:
    # vLLM's pydantic models also take 3.0 and "3".
    return str(value).removesuffix(".0").isdecimal()


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _one_of(*names: str) -> Kind:
    return Kind(" or ".join(names), lambda value: value in names)


_POSITIVE = Kind("a whole number from 1 up", lambda value: _is_whole(value) and float(value) >= 1)
_COUNT = Kind("a whole number from 0 up", _is_whole)
_NUMBER = Kind("a number from 0 up", lambda value: _is_number(value) and value >= 0)
_PROBABILITY = Kind("a number from 0 to 1", lambda value: _is_number(value) and 0 <= value <= 1)
_SWITCH = Kind("true or false", lambda value: isinstance(value, bool))
_TEXT = Kind("a string", lambda value: isinstance(value, str) and value != "")
_LIST = Kind("a list", lambda value: isinstance(value, list))
_OBJECT = Kind("an object", lambda value: isinstance(value, dict))

KEYS = {
    "attention_backend": _TEXT,
    "code_revision": _TEXT,
    "disable_eagle_block_drop": _SWITCH,
    "disable_padded_drafter_batch": _SWITCH,
    "draft_load_config": _OBJECT,
    "draft_sample_method": _one_of("greedy", "probabilistic"),
    "draft_tensor_parallel_size": _POSITIVE,
    "dspark_draft_topk": _POSITIVE,
    "enable_adaptive_verification": _SWITCH,
    "enforce_eager": _SWITCH,
    "index_share_for_mtp_iteration": _SWITCH,
    "kv_cache_dtype": _TEXT,
    "max_model_len": _POSITIVE,
    "method": _TEXT,
    "model": _TEXT,
    "moe_backend": _TEXT,
    "num_speculative_tokens": _POSITIVE,
    "num_speculative_tokens_per_batch_size": _LIST,
    "parallel_drafting": _SWITCH,
    "prompt_lookup_max": _POSITIVE,
    "prompt_lookup_min": _POSITIVE,
    "quantization": _TEXT,
    "rejection_sample_method": _one_of("standard", "synthetic", "block"),
    "revision": _TEXT,
    "suffix_decoding_max_cached_requests": _COUNT,
    "suffix_decoding_max_spec_factor": _NUMBER,
    "suffix_decoding_max_tree_depth": _POSITIVE,
    "suffix_decoding_min_token_prob": _PROBABILITY,
    "synthetic_acceptance_length": _NUMBER,
    "synthetic_acceptance_rates": _LIST,
    "use_heterogeneous_vocab": _SWITCH,
    "use_local_argmax_reduction": _SWITCH,
}


def validated(config: Mapping[str, Any]) -> dict[str, Any]:
    """The config with underscores in its keys and without its nulls, which mean the default."""
    options = {key.replace("-", "_"): value for key, value in config.items()}
    for key, value in options.items():
        if key not in KEYS:
            raise UsageError(f"--speculative-config has no key {key!r}; {suggest(key, KEYS)}")
        if value is not None and not KEYS[key].accepts(value):
            raise UsageError(f"--speculative-config: {key} is {value!r}; give {KEYS[key].description}")
    return {
        key: int(float(value)) if KEYS[key] in (_POSITIVE, _COUNT) else value
        for key, value in options.items()
        if value is not None
    }
