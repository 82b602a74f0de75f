"""vLLM's MoRI-IO connector, less two faults of its READ mode in 0.32.

It takes a request that was preempted for one whose KV is about to arrive, and so never recomputes it. And it
counts the blocks that decode holds for drafts as the prompt's. That shifts a sliding window's KV by a block,
and kills the engine when a deep lookup drafter needs two.
"""

from dataclasses import replace
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.moriio import moriio_connector
from vllm.utils.math_utils import cdiv
from vllm.v1.kv_cache_interface import AttentionSpec


class MoRIIOConnector(moriio_connector.MoRIIOConnector):  # type: ignore[misc]
    """vLLM finds it by `kv_connector_module_path`, under the name of its own."""

    def get_num_new_matched_tokens(self, request: Any, num_computed_tokens: int) -> Any:
        if not (request.kv_transfer_params or {}).get("do_remote_prefill"):
            return 0, False
        return super().get_num_new_matched_tokens(request, num_computed_tokens)

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> Any:
        blocks = replace(blocks, blocks=self._of_prompt(request, blocks.blocks))
        return super().update_state_after_alloc(request, blocks, num_external_tokens)

    def _of_prompt(self, request: Any, groups: Any) -> tuple[Any, ...]:
        """Each KV cache group's blocks, without those that only drafts use. A recurrent state has none."""
        specs = (group.kv_cache_spec for group in self._kv_cache_config.kv_cache_groups)
        return tuple(
            blocks[: cdiv(request.num_prompt_tokens, spec.block_size)] if _grows(spec) else blocks
            for spec, blocks in zip(specs, groups, strict=True)
        )


def _grows(spec: Any) -> bool:
    """Layers that differ only in width share a group, whose spec then holds theirs."""
    layers = getattr(spec, "kv_cache_specs", {"": spec})
    return all(isinstance(each, AttentionSpec) for each in layers.values())
