"""Configs with the dimensions of published checkpoints, and tensors that exist only as headers."""

import json
import math
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from draftlane.engines.vllm.command_line.reader import read_flags
from draftlane.engines.vllm.plan.capabilities import V0_32
from draftlane.engines.vllm.plan.context import CheckContext, Software
from draftlane.engines.vllm.plan.resolve import resolve
from draftlane.errors import DraftlaneError
from draftlane.planning.checkpoints.checkpoint import Checkpoint, Tensor
from draftlane.planning.hardware import GIB, Devices, Hardware
from draftlane.planning.speculative_args import SpeculativeArgs

CPU = Devices(Hardware.CPU, None, 32 * GIB)
CUDA = Devices(Hardware.CUDA, 8, 80 * GIB)
MI300X = Devices(Hardware.MI300X, 8, 192 * GIB)
MI355X = Devices(Hardware.MI355X, 8, 288 * GIB)

QWEN3 = {
    "architectures": ["Qwen3ForCausalLM"],
    "model_type": "qwen3",
    "hidden_size": 4096,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 151_936,
    "max_position_embeddings": 40_960,
}
AUX_LAYERS = [1, 9, 17, 25, 33]


def tensor(*shape: int, dtype: str = "BF16") -> Tensor:
    return Tensor(dtype, shape, math.prod(shape) * {"F32": 4, "BF16": 2, "I64": 8}.get(dtype, 1))


def layers(prefix: str, count: int, width: int = 4096) -> dict[str, Tensor]:
    return {f"{prefix}.{index}.mlp.up_proj.weight": tensor(12 * width, width) for index in range(count)}


def model(name: str = "acme/target", **changes: Any) -> Checkpoint:
    config = QWEN3 | changes
    embedding = {"model.embed_tokens.weight": tensor(config["vocab_size"], config["hidden_size"])}
    body = layers("model.layers", config["num_hidden_layers"], config["hidden_size"])
    return Checkpoint(name, config, embedding | body)


def small_model(**changes: Any) -> Checkpoint:
    return model("acme/small", **{"hidden_size": 1024, "num_hidden_layers": 28} | changes)


def hybrid(name: str = "acme/hybrid", *, with_mtp: bool = True, **changes: Any) -> Checkpoint:
    """Laid out like Qwen3.5: multimodal, with linear attention and one MTP layer."""
    text = QWEN3 | {"num_hidden_layers": 32, "mtp_num_hidden_layers": 1}
    text["layer_types"] = 8 * [*3 * ["linear_attention"], "full_attention"]
    del text["architectures"]
    config = {"architectures": ["Qwen3_5ForConditionalGeneration"], "model_type": "qwen3_5"}
    extra = {"mtp.fc.weight": tensor(4096, 8192), **layers("mtp.layers", 1)} if with_mtp else {}
    tensors = layers("model.language_model.layers", 32) | extra
    return Checkpoint(name, config | {"text_config": text} | changes, tensors)


def deepseek(mtp_layers: int = 1, **changes: Any) -> Checkpoint:
    """Its MTP layers are numbered on from the last ordinary one."""
    family = {"architectures": ["DeepseekV3ForCausalLM"], "model_type": "deepseek_v3"}
    plain = model("acme/deepseek", **family | {"num_nextn_predict_layers": mtp_layers} | changes)
    return edited(plain, tensors=layers("model.layers", 36 + mtp_layers))


def eagle3(name: str = "acme/head", **changes: Any) -> Checkpoint:
    """As the EAGLE authors publish them: the class is Llama's, and the vocabulary is reduced."""
    config = QWEN3 | {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "num_hidden_layers": 1}
    config |= {"draft_vocab_size": 32_000} | changes
    width = config["hidden_size"]
    tensors = {
        "fc.weight": tensor(width, 3 * width),
        "midlayer.hidden_norm.weight": tensor(width),
        "lm_head.weight": tensor(32_000, width),
        "d2t": tensor(32_000, dtype="I64"),
    }
    return Checkpoint(name, config, tensors)


def dflash(name: str = "acme/block", aux_layers: list[int] = AUX_LAYERS, **changes: Any) -> Checkpoint:
    config = QWEN3 | {"architectures": ["DFlashDraftModel"], "num_hidden_layers": 5, "block_size": 16}
    config |= {"dflash_config": {"mask_token_id": 151_669, "target_layer_ids": aux_layers}} | changes
    return Checkpoint(
        name, config, {"fc.weight": tensor(4096, len(aux_layers) * 4096), **layers("layers", 5)}
    )


def dspark(name: str = "acme/markov", **changes: Any) -> Checkpoint:
    own = {"architectures": ["Qwen3DSparkModel"], "block_size": 7, "markov_rank": 256, "dflash_config": None}
    block = dflash(name, **own | {"mask_token_id": 151_669, "target_layer_ids": AUX_LAYERS} | changes)
    return edited(block, tensors={"markov_head.markov_w1.weight": tensor(151_936, 256)})


def speculator(kind: str, **changes: Any) -> Checkpoint:
    """In the format of `speculators`, which nests the layer's config and numbers layers by their input."""
    original = eagle3() if kind.endswith(("eagle3", "eagle")) else dflash()
    config = {
        "architectures": ["SomeSpeculator"],
        "speculators_model_type": kind,
        "speculators_config": {
            "proposal_methods": [{"speculative_tokens": 3}],
            "verifier": {"name_or_path": "acme/target"},
        },
        "transformer_layer_config": QWEN3 | {"num_hidden_layers": original.layers},
        "draft_vocab_size": original.integer("draft_vocab_size", "vocab_size"),
        "target_hidden_size": None,
        "mask_token_id": 151_669,
    }
    if kind in ("dflash", "dspark"):
        config |= {"block_size": 8, "aux_hidden_state_layer_ids": [2, 10, 18, 26, 36]}
    return Checkpoint("acme/speculator", config | changes, original.tensors)


def assistant(backbone: int = 4096) -> Checkpoint:
    config = {
        "architectures": ["Gemma4AssistantForCausalLM"],
        "model_type": "gemma4_assistant",
        "backbone_hidden_size": backbone,
        "text_config": QWEN3 | {"hidden_size": 1024, "num_hidden_layers": 4},
    }
    return Checkpoint("acme/assistant", config, layers("model.layers", 4, 1024))


def edited(checkpoint: Checkpoint, tensors: Mapping[str, Tensor | None] = {}, **changes: Any) -> Checkpoint:
    """With config keys changed, and tensors added or, given as None, removed."""
    merged = {name: held for name, held in {**(checkpoint.tensors or {}), **tensors}.items() if held}
    return Checkpoint(checkpoint.name, {**checkpoint.config, **changes}, merged)


class Choice(NamedTuple):
    context: CheckContext
    why: str


def chosen(
    target: Checkpoint,
    requested: SpeculativeArgs,
    drafters: list[Checkpoint],
    flags: str = "",
    on: Devices = CUDA,
    env: Mapping[str, str] = {},
    software: Software = Software(),  # noqa: B008 (frozen)
) -> Choice:
    def read(name: str) -> Checkpoint:
        for drafter in drafters:
            if drafter.name == name:
                return drafter
        raise DraftlaneError(f"{name} cannot be fetched")

    if on.hardware is Hardware.CPU:
        software = replace(software, vllm=V0_32)
    plain = CheckContext(target, on, read_flags(flags.split()), env, software)
    return Choice(*resolve(requested, plain, read))


def header_bytes(tensors: Mapping[str, Tensor]) -> bytes:
    entries, end = {}, 0
    for name, held in tensors.items():
        entries[name] = {"dtype": held.dtype, "shape": held.shape, "data_offsets": [end, end + held.size]}
        end += held.size
    header = json.dumps({"__metadata__": {"format": "pt"}} | entries).encode()
    return len(header).to_bytes(8, "little") + header


def write(folder: Path, checkpoint: Checkpoint) -> str:
    """The weights are a sparse file: as long as the real one, and taking no room."""
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(checkpoint.config, indent=2))
    if tensors := checkpoint.tensors:
        with (folder / "model.safetensors").open("wb") as file:
            file.truncate(file.write(header_bytes(tensors)) + sum(held.size for held in tensors.values()))
    return str(folder)
