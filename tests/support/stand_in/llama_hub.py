"""A Hugging Face cache that answers for the README's gated model and its drafter, without their content.

The configs have the published shapes. The weights are headers over sparse files, which take no room. The
tokenizer is the tests' own, with a token for each byte.

    python -m tests.support.stand_in.llama_hub FOLDER  # then set HF_HUB_CACHE=FOLDER and HF_HUB_OFFLINE=1
"""

import json
import math
import sys
from pathlib import Path

from tests.support.checkpoints.tokenizer import END, START, write_tokenizer

TARGET = "meta-llama/Meta-Llama-3.1-8B-Instruct"
DRAFTER = "yuhuili/EAGLE3-LLaMA3.1-Instruct-8B"

HIDDEN, KV, MLP, LAYERS = 4096, 1024, 14_336, 32
VOCABULARY, DRAFT_VOCABULARY = 128_256, 32_000
_COMMIT = "0" * 40
_SHARED = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_act": "silu",
    "hidden_size": HIDDEN,
    "intermediate_size": MLP,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": False,
    "vocab_size": VOCABULARY,
    "bos_token_id": START,
    "eos_token_id": END,
}
_TARGET_CONFIG = _SHARED | {
    "num_hidden_layers": LAYERS,
    "max_position_embeddings": 131_072,
    "rope_theta": 500_000.0,
    "rope_scaling": {
        "rope_type": "llama3",
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    },
    "torch_dtype": "bfloat16",
}
_DRAFTER_CONFIG = _SHARED | {
    "num_hidden_layers": 1,
    "max_position_embeddings": 2048,
    "draft_vocab_size": DRAFT_VOCABULARY,
    "torch_dtype": "float16",
}


def write(cache: Path) -> dict[str, str]:
    """Returns the variables that make a process use it, and never ask the hub."""
    shapes = {
        "model.embed_tokens.weight": [VOCABULARY, HIDDEN],
        "model.norm.weight": [HIDDEN],
        "lm_head.weight": [VOCABULARY, HIDDEN],
    }
    for index in range(LAYERS):
        shapes |= _layer(f"model.layers.{index}", width=HIDDEN)
    target = _snapshot(cache, TARGET, _TARGET_CONFIG, shapes)
    write_tokenizer(target)
    generation = {"bos_token_id": START, "eos_token_id": END, "temperature": 0.6, "top_p": 0.9}
    (target / "generation_config.json").write_text(json.dumps(generation))

    shapes = {
        **_layer("midlayer", width=2 * HIDDEN),
        "midlayer.hidden_norm.weight": [HIDDEN],
        "fc.weight": [HIDDEN, 3 * HIDDEN],
        "norm.weight": [HIDDEN],
        "lm_head.weight": [DRAFT_VOCABULARY, HIDDEN],
        "d2t": [DRAFT_VOCABULARY],
    }
    _snapshot(cache, DRAFTER, _DRAFTER_CONFIG, shapes)
    return {"HF_HUB_CACHE": str(cache), "HF_HUB_OFFLINE": "1"}


def _layer(prefix, width):
    shapes = {
        "self_attn.q_proj": [HIDDEN, width],
        "self_attn.k_proj": [KV, width],
        "self_attn.v_proj": [KV, width],
        "self_attn.o_proj": [HIDDEN, HIDDEN],
        "mlp.gate_proj": [MLP, HIDDEN],
        "mlp.up_proj": [MLP, HIDDEN],
        "mlp.down_proj": [HIDDEN, MLP],
        "input_layernorm": [HIDDEN],
        "post_attention_layernorm": [HIDDEN],
    }
    return {f"{prefix}.{name}.weight": shape for name, shape in shapes.items()}


def _snapshot(cache, name, config, shapes):
    repository = cache / f"models--{name.replace('/', '--')}"
    folder = repository / "snapshots" / _COMMIT
    for each in (folder, repository / "refs"):
        each.mkdir(parents=True, exist_ok=True)
    (repository / "refs/main").write_text(_COMMIT)
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    _write_empty_weights(folder / "model.safetensors", shapes)
    return folder


def _write_empty_weights(path, shapes):
    header, end = {}, 0
    for name, shape in shapes.items():
        dtype, width = ("I64", 8) if name == "d2t" else ("BF16", 2)
        start, end = end, end + width * math.prod(shape)
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
    encoded = json.dumps(header).encode()
    with path.open("wb") as file:
        file.write(len(encoded).to_bytes(8, "little") + encoded)
        file.truncate(file.tell() + end)


if __name__ == "__main__":
    write(Path(sys.argv[1]))
