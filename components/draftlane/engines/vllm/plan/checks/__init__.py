"""Will this target, drafter and hardware work? The conditions are those in the source of `context.vllm`.

A rule is for what vLLM would get wrong silently, or only after it has loaded weights. What it refuses at once
is left to it, unless `auto` or `train` must know, or the launch does not fit the model, machine or release.

A false refusal is as bad as a miss, so a rule that cannot be sure warns, or says nothing.
"""

from collections.abc import Callable, Sequence

from draftlane.engines.vllm.plan.checks import (
    architecture,
    connectors,
    drafter_class,
    limits,
    loading,
    lora,
    ngram,
    options,
    pairing,
    platform,
    quantization,
    release,
    weights,
)
from draftlane.engines.vllm.plan.context import CheckContext
from draftlane.planning.finding import Finding, Findings, Severity

Rule = Callable[[CheckContext], Findings]

RULES: list[Rule] = [
    architecture.known_to_vllm,
    pairing.target_is_a_model,
    architecture.target_generates,
    loading.unread_drafters,
    drafter_class.vllm_can_load,
    architecture.drafter_suits_method,
    architecture.vllm_keeps_method,
    architecture.target_exposes_aux_layers,
    pairing.lookup_on_hybrid,
    architecture.prefix_cache_loss,
    pairing.hidden_size,
    loading.vocabulary,
    pairing.aux_layers_exist,
    loading.aux_layers_are_distinct,
    loading.aux_layers_are_counted,
    pairing.trained_on_as_many_layers,
    pairing.fusion_width,
    pairing.mask_token,
    loading.has_weights,
    weights.every_layer,
    weights.embedding_shape,
    weights.head_tensors,
    loading.native_mtp,
    weights.native_dspark,
    pairing.block_size,
    limits.fixed_block,
    limits.sampler_depth,
    limits.batch_budget,
    limits.served_context,
    limits.drafter_context,
    quantization.mtp_layer_is_excluded,
    platform.heads_divide,
    platform.draft_tensor_parallel,
    platform.enough_devices,
    platform.enough_memory,
    platform.context_fits,
    platform.model_runner,
    platform.pipeline_stages,
    platform.connector_is_installed,
    platform.rocm_draft_attention,
    platform.cpu_block_drafter,
    release.known_version,
    release.has_method,
    release.has_keys,
    release.heeds_settings,
    options.flags_are_valid,
    options.flags_take_effect,
    options.plugins_exist,
    options.logits_processors,
    options.belong_to_method,
    options.stays_lossless,
    options.withheld_from_recipe,
    options.recipe_turns_images_off,
    options.async_scheduling,
    options.adaptive_verification,
    lora.adapters_load,
    lora.adapters_keep_apart,
    ngram.falls_back,
    ngram.suffix_ignores_salt,
    connectors.suits_hardware,
    connectors.state_layout,
    connectors.moriio_suits_settings,
    connectors.moriio_suits_model,
    connectors.can_offload,
    connectors.same_drafter_on_both_sides,
]


def check(context: CheckContext, rules: Sequence[Rule] = RULES) -> list[Finding]:
    """Every finding of every rule, the gravest first."""
    findings = [finding for rule in rules for finding in rule(context)]
    return sorted(findings, key=lambda finding: list(Severity).index(finding.severity))
