"""A hybrid model's block size is part of its lane's name, and vLLM's releases round it differently."""

from types import SimpleNamespace
from unittest.mock import patch

import pytest

from draftlane.engines.vllm.plan.capabilities import V0_32, installed
from draftlane.worker.former_names import former_block_sizes

ON_0_32 = {(2, 32): 1056, (4, 48): 784}
"""By KV heads and linear value heads, which are those of Qwen3.5-35B-A3B and 27B, without a drafter."""


def block_size_on_a_gpu(kv_heads, value_heads):
    import torch
    from vllm.config import CacheConfig, VllmConfig
    from vllm.model_executor.layers.mamba import abstract
    from vllm.model_executor.layers.mamba.mamba_utils import MambaStateShapeCalculator
    from vllm.model_executor.models import ModelRegistry
    from vllm.platforms.interface import Platform
    from vllm.third_party.flash_linear_attention.ops.utils import FLA_CHUNK_SIZE
    from vllm.v1.attention.backend import MultipleOf

    shapes = MambaStateShapeCalculator.gated_delta_net_state_shape(1, 16, value_heads, 128, 128, 4)
    model_class = SimpleNamespace(
        get_mamba_state_shape_from_config=lambda _: shapes,
        get_mamba_state_dtype_from_config=lambda _: (torch.bfloat16, torch.float32),
    )
    backend = SimpleNamespace(
        customize_spec=lambda spec: spec, get_supported_kernel_block_sizes=lambda: [MultipleOf(16)]
    )
    config = VllmConfig()
    config.cache_config = CacheConfig(block_size=16, enable_prefix_caching=True)
    config.model_config = SimpleNamespace(
        **{"architecture": "", "dtype": torch.bfloat16, "use_mla": False},
        get_num_kv_heads=lambda _: kv_heads,
        get_head_size=lambda: 256,
    )
    with (
        patch.object(ModelRegistry, "resolve_model_cls", lambda *_, **__: (model_class, "")),
        patch.object(Platform, "_find_non_ssm_backends", lambda _: [backend]),
        # What the linear layers say on a GPU. Only the newer release asks them.
        patch.object(
            abstract, "get_mamba_prefill_checkpoint_alignment", lambda _: FLA_CHUNK_SIZE, create=True
        ),
        patch("vllm.config.vllm.set_current_vllm_config"),
    ):
        Platform._align_hybrid_block_size(config, backend)
    return config.cache_config.block_size


@pytest.mark.parametrize("heads", ON_0_32, ids=str)
def test_the_former_block_size_is_among_those_that_are_tried(heads):
    former, size = ON_0_32[heads], block_size_on_a_gpu(*heads)
    assert size == former + -former % (16 if installed() is V0_32 else 64)
    assert former in (size, *former_block_sizes(size))
