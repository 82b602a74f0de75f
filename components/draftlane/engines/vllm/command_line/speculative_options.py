"""The keys of vLLM's speculative config that an operator may set, and what each takes.

These are the keys of every known release. `checks.release` holds a launch to those of its own. As in vLLM,
a number or a switch may be given as text.
"""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from draftlane.errors import UsageError
from draftlane.planning.spelling import suggest

# Like vLLM, these take 3.0 and "3". By way of text, they do not take `true` for 1.
_Whole = Annotated[int | None, BeforeValidator(str)]
_Positive = Annotated[_Whole, Field(ge=1, description="a whole number from 1 up")]
_Count = Annotated[_Whole, Field(ge=0, description="a whole number from 0 up")]
_Number = Annotated[float | None, Field(ge=0, description="a number from 0 up")]
_Probability = Annotated[float | None, Field(ge=0, le=1, description="a number from 0 to 1")]
_Switch = Annotated[bool | None, Field(description="true or false")]
_Text = Annotated[str | None, Field(min_length=1, description="a string")]
_List = Annotated[list[Any] | None, Field(description="a list")]
_Object = Annotated[dict[str, Any] | None, Field(description="an object")]
_CHOICES = {
    "draft_lm_head_quantization": ("fp8", "nvfp4"),
    "draft_sample_method": ("greedy", "probabilistic"),
    "rejection_sample_method": ("standard", "synthetic", "block", "fly"),
}


class SpeculativeOptions(BaseModel):
    model_config = ConfigDict(extra="allow")

    attention_backend: _Text = None
    code_revision: _Text = None
    disable_eagle_block_drop: _Switch = None
    disable_padded_drafter_batch: _Switch = None
    draft_decode_context_parallel_size: _Positive = None
    draft_enable_eplb: _Switch = None
    draft_lm_head_quantization: _Text = None
    draft_load_config: _Object = None
    draft_model_config: _Object = None
    draft_sample_method: _Text = None
    draft_temperature_scale: _Number = None
    draft_tensor_parallel_size: _Positive = None
    dspark_draft_topk: _Positive = None
    enable_adaptive_verification: _Switch = None
    enforce_eager: _Switch = None
    fly_entropy_threshold: _Number = None
    fly_entropy_top_k: _Positive = None
    fly_window_size: _Positive = None
    index_share_for_mtp_iteration: _Switch = None
    kv_cache_dtype: _Text = None
    max_model_len: _Positive = None
    method: _Text = None
    model: _Text = None
    moe_backend: _Text = None
    num_speculative_tokens: _Positive = None
    num_speculative_tokens_per_batch_size: _List = None
    parallel_drafting: _Switch = None
    prefill_context_kv_only: _Switch = None
    prefill_skip_draft_verification: _Switch = None
    prompt_lookup_max: _Positive = None
    prompt_lookup_min: _Positive = None
    quantization: _Text = None
    rejection_sample_method: _Text = None
    revision: _Text = None
    speculator_options: _Object = None
    subfolder: _Text = None
    suffix_decoding_corpus_tokens: _Count = None
    suffix_decoding_max_cached_requests: _Count = None
    suffix_decoding_max_spec_factor: _Number = None
    suffix_decoding_max_tree_depth: _Positive = None
    suffix_decoding_min_token_prob: _Probability = None
    synthetic_acceptance_length: _Number = None
    synthetic_acceptance_rates: _List = None
    use_heterogeneous_vocab: _Switch = None
    use_local_argmax_reduction: _Switch = None
    xpress_topc: _Count = None


def validated(config: Mapping[str, Any]) -> dict[str, Any]:
    """The config with underscores in its keys and without its nulls, which mean the default."""
    fields = SpeculativeOptions.model_fields
    given = {key.replace("-", "_"): value for key, value in config.items()}
    given = {key: value for key, value in given.items() if value is not None or key not in fields}
    try:
        options = SpeculativeOptions.model_validate(given).model_dump()
    except ValidationError as error:
        key = str(error.errors()[0]["loc"][0])
        problem = f"{key} is {given[key]!r}; give {fields[key].description}"
        raise UsageError(f"--speculative-config: {problem}") from None
    return {key: options[key] for key in given}


def unknown(options: Mapping[str, Any]) -> Iterator[tuple[str, str, str]]:
    """The key, the problem and the fix, for each key or value that no known release takes."""
    fields = SpeculativeOptions.model_fields
    for key, value in options.items():
        if key not in fields:
            yield key, f"--speculative-config has no key {key!r}", suggest(key, fields)
        elif key in _CHOICES and value not in _CHOICES[key]:
            yield key, f"--speculative-config: {key} is {value!r}", f"give {' or '.join(_CHOICES[key])}"
