"""Targets that recite the alphabet and sometimes jump. Each function returns the folder that it wrote."""

from pathlib import Path
from typing import Any

import numpy as np

from tests.support.checkpoints.tokenizer import write_tokenizer
from tests.support.checkpoints.weights import (
    CONFIG,
    HEAD,
    HIDDEN,
    Weights,
    embedding,
    gemma_layer,
    head,
    layer,
    nested,
    ones,
    save,
)

LAYERS = 4

GEMMA_CONFIG = {
    **{key: value for key, value in CONFIG.items() if key not in ("hidden_act", "rope_theta")},
    "model_type": "gemma4_text",
    "global_head_dim": HEAD,
    "sliding_window": 32,
    "hidden_size_per_layer_input": 0,
    "vocab_size_per_layer_input": 0,
}


def llama(root: Path) -> str:
    config = {**CONFIG, "architectures": ["LlamaForCausalLM"], "model_type": "llama"}
    return causal_lm(root / "tiny-llama", config, _layers())


def mimo(root: Path) -> str:
    """Computes the same function as `llama`, and carries its own MTP layer."""
    config = {
        **CONFIG,
        "architectures": ["MiMoForCausalLM"],
        "model_type": "qwen2",
        "num_nextn_predict_layers": 1,
    }
    biases = {
        f"self_attn.{name}_proj.bias": np.zeros(size)
        for name, size in (("q", HIDDEN), ("k", HEAD), ("v", HEAD))
    }
    mtp = {
        **layer("mtp", attention=0.1, mlp=0.1),
        **biases,
        **ones("token_layernorm", "hidden_layernorm", "final_layernorm"),
        # Its input is the previous hidden state, then the token's embedding.
        "input_proj.weight": np.hstack([0.1 * np.eye(HIDDEN), np.eye(HIDDEN)]),
    }
    layers = [{**weights, **biases} for weights in _layers()]
    return causal_lm(root / "tiny-mimo", config, layers, nested("model.mtp_layers.0", mtp))


def gemma4(root: Path) -> str:
    config = {
        **GEMMA_CONFIG,
        "architectures": ["Gemma4ForCausalLM"],
        "layer_types": ["sliding_attention", "full_attention"] * (LAYERS // 2),
    }
    layers = [gemma_layer(f"gemma.{index}", attention=0.75, mlp=0.2) for index in range(LAYERS)]
    # Gemma multiplies its embeddings by the root of the hidden size.
    return causal_lm(
        root / "tiny-gemma4", config, layers, {"model.embed_tokens.weight": embedding() / HIDDEN**0.5}
    )


def causal_lm(
    folder: Path, config: dict[str, Any], layers: list[Weights], extra: Weights | None = None
) -> str:
    weights = {"model.embed_tokens.weight": embedding(), "lm_head.weight": head(), **ones("model.norm")}
    for index, weights_of_layer in enumerate(layers):
        weights |= nested(f"model.layers.{index}", weights_of_layer)
    saved = save(folder, {**config, "num_hidden_layers": len(layers)}, weights | (extra or {}))
    write_tokenizer(folder)
    return saved


def _layers() -> list[Weights]:
    return [layer(f"llama.{index}", attention=1.2, mlp=0.3) for index in range(LAYERS)]
