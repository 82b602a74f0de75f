"""Drafters that recite the alphabet. Each function returns the folder that it wrote."""

from pathlib import Path
from typing import Any

import numpy as np

from tests.support.checkpoints.targets import GEMMA_CONFIG, causal_lm
from tests.support.checkpoints.tokenizer import MASK, VOCABULARY
from tests.support.checkpoints.weights import (
    ALPHABET,
    CONFIG,
    CONSTANT,
    HEAD,
    HIDDEN,
    ROPE_THETA,
    Weights,
    embedding,
    gemma_layer,
    head,
    layer,
    nested,
    noise,
    ones,
    save,
)

BLOCK_SIZE = 8


def draft(root: Path) -> str:
    config = {**CONFIG, "architectures": ["LlamaForCausalLM"], "model_type": "llama"}
    return causal_lm(root / "tiny-draft", config, [layer("draft", attention=0.1, mlp=0.1)])


def eagle3(root: Path, aux_layers: tuple[int, ...] = (1, 2, 3)) -> str:
    """Has a reduced vocabulary, as published ones do: the letters alone."""
    letters = np.array(sorted(ALPHABET))
    config = {
        **CONFIG,
        "architectures": ["Eagle3LlamaForCausalLM"],
        "model_type": "llama",
        "draft_vocab_size": len(letters),
        "eagle_aux_hidden_state_layer_ids": list(aux_layers),
        # Keeps the last letter, which the residual stream still holds, quieter than the next.
        "norm_before_residual": True,
    }
    # The token gets in only through attention, whose input is its embedding, then the hidden state.
    attention = _look_back(range(2), width=2 * HIDDEN)
    weights = {
        **nested("midlayer", {**layer("eagle3", attention=0, mlp=0.1), **attention, **ones("hidden_norm")}),
        **ones("norm"),
        "fc.weight": noise("eagle3.fc", HIDDEN, len(aux_layers) * HIDDEN),
        "lm_head.weight": head()[letters],
        "d2t": letters - np.arange(len(letters)),
    }
    return save(root / "tiny-eagle3", config, weights)


def dflash(root: Path) -> str:
    """The mask that stands k places after the last real token predicts the k-th letter after it."""
    config, weights = _block_drafter(range(1, BLOCK_SIZE + 1))
    return save(root / "tiny-dflash", {**config, "architectures": ["DFlashDraftModel"]}, weights)


def dflash2(root: Path) -> str:
    """As `dflash`. Its convolutions pass their input on, and its selector keeps the likeliest candidate."""
    config, weights = _block_drafter(range(1, BLOCK_SIZE + 1))
    taps, group, rank = 2, 16, 8
    config["dflash_config"] |= {"conv_kernel_size": taps, "conv_group_size": group}
    config["dflash_config"] |= {"selector_rank": rank, "selector_top_k": 4}
    kernel = np.zeros((2, taps, HIDDEN))
    kernel[:, 0] = 1
    convolution = {
        "base_kernel": kernel,
        "kernel_projection.weight": np.zeros((2 * taps * HIDDEN // group, HIDDEN)),
    }
    weights |= nested("layers.0.attention_conv", convolution) | nested("layers.0.mlp_conv", convolution)
    selector = dict.fromkeys(("predecessor_codebook", "successor_codebook"), np.zeros((VOCABULARY, rank)))
    weights |= nested("candidate_selector", selector | {"hidden_projection.weight": np.zeros((rank, HIDDEN))})
    return save(root / "tiny-dflash2", {**config, "architectures": ["DFlash2DraftModel"]}, weights)


def xpress(root: Path) -> str:
    """As `dflash`. Its refiner adds nothing to the logits."""
    config, weights = _block_drafter(range(1, BLOCK_SIZE + 1))
    rank, wide = 16, 64  # Its kernel reads the MLP in unmasked tiles of 64.
    config |= {"xpress_block_size": BLOCK_SIZE, "xpress_rank": rank, "xpress_mlp_hidden": wide}
    config |= {"xpress_topc": 16, "xpress_num_passes": 1, "xpress_compile_head": False}
    shapes = {"w1": (VOCABULARY, rank), "w2": (VOCABULARY, rank), "in_proj": (rank, 3 * rank)}
    shapes |= {"down_h": (rank, HIDDEN), "down_g": (rank, HIDDEN), "mlp.down_proj": (rank, wide)}
    shapes |= {"mlp.gate_proj": (wide, rank), "mlp.up_proj": (wide, rank)}
    refiner = {f"{name}.weight": np.zeros(shape) for name, shape in shapes.items()}
    weights |= nested("xpress_head", refiner | {"mix.L": np.zeros((rank, BLOCK_SIZE, BLOCK_SIZE))})
    return save(root / "tiny-xpress", {**config, "architectures": ["Qwen3XPressModel"]}, weights)


def dflash_variant(root: Path, architecture: str, settings: dict[str, Any]) -> str:
    """With the config of another kind of DFlash, but not its head's weights. Load it in the dummy format."""
    config, weights = _block_drafter(range(1, BLOCK_SIZE + 1))
    config["dflash_config"] |= settings
    return save(root / architecture, {**config, **settings, "architectures": [architecture]}, weights)


def dspark(root: Path) -> str:
    """As `dflash`, but every position predicts the one after it, and a Markov head votes too."""
    config, weights = _block_drafter(range(BLOCK_SIZE))
    config |= {"architectures": ["Qwen3DSparkModel"], "markov_rank": HIDDEN}
    weights |= {"markov_head.markov_w1.weight": embedding(), "markov_head.markov_w2.weight": head() / 4}
    return save(root / "tiny-dspark", config, weights)


def gemma4_assistant(root: Path) -> str:
    layer_types = ["sliding_attention", "full_attention"]
    config = {
        "architectures": ["Gemma4AssistantForCausalLM"],
        "model_type": "gemma4_assistant",
        "backbone_hidden_size": HIDDEN,
        "tie_word_embeddings": False,
        "dtype": "float32",
        "text_config": {
            **GEMMA_CONFIG,
            "layer_types": layer_types,
            "num_hidden_layers": len(layer_types),
            "num_kv_shared_layers": len(layer_types),
        },
    }
    weights = {
        "model.embed_tokens.weight": np.zeros((VOCABULARY, HIDDEN)),  # vLLM swaps in the target's.
        "lm_head.weight": head(),
        **ones("model.norm"),
        # Its input is the token's embedding, then the previous hidden state.
        "pre_projection.weight": np.hstack([np.eye(HIDDEN), 0.1 * np.eye(HIDDEN)]),
        "post_projection.weight": np.eye(HIDDEN),
    }
    for index in range(len(layer_types)):
        whole = gemma_layer(f"assistant.{index}", attention=0.1, mlp=0.1)
        # It reads the target's keys and values, and has none of its own.
        own = {name: w for name, w in whole.items() if not name.startswith(("self_attn.k_", "self_attn.v_"))}
        weights |= nested(f"model.layers.{index}", own)
    return save(root / "tiny-gemma4-assistant", config, weights)


def _block_drafter(distances: range) -> tuple[dict[str, Any], Weights]:
    config = {
        **CONFIG,
        "model_type": "qwen3",
        "num_attention_heads": len(distances),
        "block_size": BLOCK_SIZE,
        "dflash_config": {"mask_token_id": MASK, "target_layer_ids": [0, 2]},
    }
    block = {
        **layer("block", attention=0, mlp=0.1),
        **_look_back(distances, width=HIDDEN),
        **ones("self_attn.k_norm", size=HEAD),
        "self_attn.q_norm.weight": np.full(HEAD, 50.0),
    }
    weights = {
        **nested("layers.0", block),
        **ones("norm"),
        "fc.weight": np.eye(HIDDEN, 2 * HIDDEN),
        "hidden_norm.weight": np.full(HIDDEN, 0.2),
    }
    return config, weights


def _look_back(distances: range, width: int) -> Weights:
    """Attention whose n-th head reads the letter `distances[n]` places back, and moves it n letters on.

    Queries and keys are constants, turned so that the rotary embedding aligns them at that distance. A head
    is half as loud as the one before, so the nearest letter wins. A mask is no letter, and casts no vote.
    """
    angles = np.outer(distances, ROPE_THETA ** -(np.arange(0, HEAD, 2) / HEAD))
    constant = np.eye(width)[CONSTANT]
    letters = len(ALPHABET)
    output = np.zeros((HIDDEN, len(distances), HEAD))
    for n in range(len(distances)):
        output[:letters, n, :letters] = 2.0 ** (len(distances) + 2 - n) * np.roll(np.eye(letters), n, axis=0)
    return {
        "self_attn.q_proj.weight": 10 * np.outer(np.hstack([np.cos(angles), -np.sin(angles)]), constant),
        "self_attn.k_proj.weight": np.outer(np.arange(HEAD) < HEAD // 2, constant),
        "self_attn.v_proj.weight": np.eye(HEAD, width),
        "self_attn.o_proj.weight": output.reshape(HIDDEN, -1),
    }
