"""The parts that the tiny checkpoints share.

A hidden state begins with one dimension for each letter. Then comes one that is the same for all tokens, and
the rest tell tokens apart at random. The head scores each letter by the dimension of the letter before it.
"""

import json
import zlib
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import save_file

from tests.support.checkpoints.tokenizer import END, MASK, START, VOCABULARY

Array = NDArray[Any]
Weights = dict[str, Array]

ALPHABET = b"abcdefghijklmnopqrstuvwxyz "
CONSTANT = len(ALPHABET)
HIDDEN, HEAD, MLP = 64, 32, 128
ROPE_THETA = 10_000.0

CONFIG = {
    "vocab_size": VOCABULARY,
    "hidden_size": HIDDEN,
    "intermediate_size": MLP,
    "head_dim": HEAD,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "num_hidden_layers": 1,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "rope_theta": ROPE_THETA,
    "max_position_embeddings": 4096,
    "tie_word_embeddings": False,
    "bos_token_id": START,
    "eos_token_id": END,
    "dtype": "float32",
}


def noise(name: str, rows: int, columns: int, gain: float = 1.0) -> Array:
    """A random matrix, seeded by its name, that scales a vector's elements by about `gain`."""
    return np.random.default_rng(zlib.crc32(name.encode())).normal(0, gain / columns**0.5, (rows, columns))


def ones(*names: str, size: int = HIDDEN) -> Weights:
    return {f"{name}.weight": np.ones(size) for name in names}


def nested(prefix: str, weights: Weights) -> Weights:
    return {f"{prefix}.{name}": weight for name, weight in weights.items()}


def embedding() -> Array:
    """Any token but the mask counts as some letter, so that reciting can start anywhere."""
    table = np.zeros((VOCABULARY, HIDDEN))
    places = {letter: place for place, letter in enumerate(ALPHABET)}
    for token in range(MASK):
        table[token, places.get(token, token % len(ALPHABET))] = 5
    table[:, CONSTANT] = 3
    rest = noise("embedding", VOCABULARY, HIDDEN - CONSTANT - 1)
    table[:, CONSTANT + 1 :] = 5 * rest / np.linalg.norm(rest, axis=1, keepdims=True)
    return table


def head() -> Array:
    table = noise("head", VOCABULARY, HIDDEN, gain=0.1)
    for place, letter in enumerate(ALPHABET):
        table[letter, (place - 1) % len(ALPHABET)] = 4
    return table


def layer(seed: str, *, attention: float, mlp: float) -> Weights:
    """A random Llama layer. The gains say how loudly each half writes into the residual stream."""
    return {
        "self_attn.q_proj.weight": noise(f"{seed}.q", HIDDEN, HIDDEN, gain=2),
        "self_attn.k_proj.weight": noise(f"{seed}.k", HEAD, HIDDEN, gain=2),
        "self_attn.v_proj.weight": noise(f"{seed}.v", HEAD, HIDDEN),
        "self_attn.o_proj.weight": noise(f"{seed}.o", HIDDEN, HIDDEN, gain=attention),
        "mlp.gate_proj.weight": noise(f"{seed}.gate", MLP, HIDDEN),
        "mlp.up_proj.weight": noise(f"{seed}.up", MLP, HIDDEN),
        "mlp.down_proj.weight": noise(f"{seed}.down", HIDDEN, MLP, gain=mlp),
        **ones("input_layernorm", "post_attention_layernorm"),
    }


def gemma_layer(seed: str, *, attention: float, mlp: float) -> Weights:
    """Gemma normalises what each half writes, so the gains go into those norms."""
    return {
        **layer(seed, attention=1, mlp=1),
        **ones("pre_feedforward_layernorm"),
        **ones("self_attn.k_norm", size=HEAD),
        "self_attn.q_norm.weight": np.full(HEAD, 4 / HEAD**0.5),
        "post_attention_layernorm.weight": np.full(HIDDEN, attention),
        "post_feedforward_layernorm.weight": np.full(HIDDEN, mlp),
        "layer_scalar": np.ones(1),
    }


def save(folder: Path, config: dict[str, Any], weights: Weights) -> str:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    tensors = {
        name: np.ascontiguousarray(weight, np.float32 if weight.dtype.kind == "f" else weight.dtype)
        for name, weight in weights.items()
    }
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    return str(folder)
