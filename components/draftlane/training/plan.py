"""What a run trains, on which prompts, and what that takes in time and disk. Pure."""

import hashlib
import json
import math
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from draftlane.errors import UsageError
from draftlane.planning.checkpoints import drafters
from draftlane.planning.checkpoints.checkpoint import Checkpoint
from draftlane.planning.hardware import Hardware
from draftlane.speculation.methods import Method
from draftlane.tuning.prompts import Prompt

METHODS = (Method.EAGLE3, Method.DFLASH, Method.DSPARK)

ENDS_AT = {"collect": 0.45, "train": 0.83, "measure": 0.98}
"""As a share of the budget. What one stage leaves goes to the next."""
MAX_EPOCHS = 12
"""Past this a drafter only learns its few answers by heart."""
MIN_PROMPTS = 2
"""On each side of the split."""
PINNED_DEPTH = 3
"""At which the new drafter is measured."""

_WARM_UP = 0.05
_STATE_BYTES = 2
_CHARACTERS_PER_TOKEN = 3


@dataclass(frozen=True)
class Scale:
    minutes: float
    held_out: int
    max_tokens: int
    """Of an answer."""
    longest: int
    """In tokens, of a prompt with its answer."""
    batch_tokens: int
    concurrency: int
    draft_vocabulary: int
    block_layers: int
    """Of a drafter that writes whole blocks. EAGLE-3 has one."""
    ttt_steps: int
    """How many of its own steps EAGLE-3 is trained through (training-time test)."""
    fine_tuning_rate: float


# A CPU sees about a hundred thousand tokens, and does best with many small steps of a small drafter.
ON_A_CPU = Scale(
    minutes=45,
    held_out=16,
    max_tokens=256,
    longest=2048,
    batch_tokens=768,
    concurrency=64,
    draft_vocabulary=4096,
    block_layers=1,
    ttt_steps=2,
    fine_tuning_rate=7e-4,  # As from nothing. At 3e-4, a few hundred steps left it behind a new head.
)
ON_A_GPU = Scale(
    minutes=120,
    held_out=64,
    max_tokens=1024,
    longest=8192,
    batch_tokens=8192,
    concurrency=256,
    draft_vocabulary=32_000,
    block_layers=5,
    ttt_steps=3,
    fine_tuning_rate=1e-4,
)


def scale_for(hardware: Hardware) -> Scale:
    return ON_A_CPU if hardware is Hardware.CPU else ON_A_GPU


@dataclass(frozen=True)
class DrafterShape:
    aux_layers: tuple[int, ...]
    """The target's auxiliary hidden-state layers, whose inputs it reads."""
    target_layers: int
    width: int
    layers: int
    vocabulary: int
    target_vocabulary: int

    @property
    def bytes_per_token(self) -> int:
        """The auxiliary states and the last one, from which the trainer works out the target's logits."""
        return (len(self.aux_layers) + 1) * self.width * _STATE_BYTES

    @property
    def checkpoint_bytes(self) -> int:
        """Two checkpoints with their optimiser states, and the result."""
        frozen = (self.target_vocabulary + self.vocabulary) * self.width
        trained = (20 * self.layers + len(self.aux_layers)) * self.width**2
        return (3 * frozen + 7 * trained) * _STATE_BYTES


def shape_for(target: Checkpoint, method: Method, scale: Scale) -> DrafterShape:
    layers, width, vocabulary = target.layers, target.hidden_size, target.vocab_size
    if not (layers and width and vocabulary):
        raise UsageError(f"{target.name} has no config.json with its sizes. Use a Hugging Face checkpoint.")
    if layers < 4:
        raise UsageError(f"{target.name} has {layers} layers, and a drafter reads three inner ones.")
    aux_layers = (2, layers // 2, layers - 3) if layers >= 8 else (1, layers // 2, layers - 1)
    depth = scale.block_layers if method.drafts_blocks else 1
    return DrafterShape(aux_layers, layers, width, depth, min(scale.draft_vocabulary, vocabulary), vocabulary)


def method_to_fine_tune(init: Checkpoint, asked: Method | None) -> Method:
    """The trainer takes its own checkpoints, and converts EAGLE-3 and DFlash from their authors' formats."""
    method, kind = drafters.trained_method(init), init.config.get("speculators_model_type")
    is_plain_eagle3 = method is Method.EAGLE3 and "peagle" not in str(init.architecture).lower()
    is_convertible = kind is None and (is_plain_eagle3 or init.architecture == "DFlashDraftModel")
    if method is None or not (kind in METHODS or is_convertible):
        raise UsageError(
            f"{init.name} cannot be fine-tuned. --init takes an EAGLE-3 or DFlash drafter, or a DSpark one "
            "in the format of `speculators`."
        )
    if asked not in (None, method):
        raise UsageError(f"{init.name} is a drafter for {method}; drop --method {asked}.")
    if init.tensors and "d2t" in init.tensors and "t2d" not in init.tensors:
        raise UsageError(f"{init.name} lacks the tensor `t2d`, which the trainer needs; drop --init.")
    return method


def shape_of(init: Checkpoint, usual: DrafterShape) -> DrafterShape:
    """A drafter that is fine-tuned keeps its shape, and reads the layers that it was trained on."""
    aux = drafters.aux_layers(init)
    layers = tuple(layer + aux.offset for layer in aux.layers) if aux else usual.aux_layers
    if max(layers) >= usual.target_layers:
        raise UsageError(
            f"{init.name} reads the target's last layer, which cannot be collected; drop --init."
        )
    vocabulary = init.integer("draft_vocab_size") or usual.target_vocabulary
    return replace(usual, aux_layers=layers, layers=init.layers or usual.layers, vocabulary=vocabulary)


def split(
    prompts: Sequence[Prompt], held_out: Sequence[Prompt] | None, limit: int
) -> tuple[list[Prompt], list[Prompt]]:
    """Those to train on and those to measure on, which share no prompt.

    Both are shuffled, since files are often sorted by kind and the budget may end before they do.
    """
    pool = _shuffled(prompts)
    if held_out is None:
        kept = dict(list(pool.items())[: min(limit, max(MIN_PROMPTS, len(pool) // 10))])
    else:
        kept = _shuffled(held_out)
    training = [prompt for text, prompt in pool.items() if text not in kept]
    if min(len(training), len(kept)) < MIN_PROMPTS:
        raise UsageError(
            f"That leaves {len(training)} different prompts to train on and {len(kept)} to measure on. "
            f"Each takes at least {MIN_PROMPTS}, and a useful drafter takes hundreds."
        )
    return training, list(kept.values())[:limit]


def text_of(prompt: Prompt) -> str:
    """Equal for prompts that the target cannot tell apart."""
    parts: list[object] = [prompt.raw, prompt.messages]
    if prompt.tools:
        parts.append(prompt.tools)
    return json.dumps(parts, sort_keys=True)


def digest(prompts: Sequence[Prompt]) -> str:
    """It is stored in `training.json`, so neither this nor `text_of` may change."""
    return hashlib.sha256("\n".join(map(text_of, prompts)).encode()).hexdigest()[:16]


def _shuffled(prompts: Sequence[Prompt]) -> dict[str, Prompt]:
    distinct = list({text_of(prompt): prompt for prompt in prompts}.items())
    random.Random(0).shuffle(distinct)
    return dict(distinct)


def max_state_bytes(prompts: Sequence[Prompt], max_tokens: int, shape: DrafterShape) -> int:
    """If there is time for every prompt, and every answer is as long as it may be."""
    tokens = sum(len(text_of(prompt)) // _CHARACTERS_PER_TOKEN + max_tokens for prompt in prompts)
    return tokens * shape.bytes_per_token


def seconds_for(stage: str, minutes: float, spent: Mapping[str, float]) -> float:
    return max(0.0, 60 * minutes * ENDS_AT[stage] - sum(spent.values()))


def learning_rate_share(progress: float) -> float:
    """It follows the clock, not the steps: then it reaches zero as the budget ends, on any machine."""
    return max(0.01, min(progress / _WARM_UP, (1 - progress) / (1 - _WARM_UP)))


def trainer_settings(method: Method, shape: DrafterShape, scale: Scale, longest: int) -> dict[str, Any]:
    """By the names of `speculators`. A batch holds whole answers, so it is no shorter than the longest."""
    batch_tokens = max(scale.batch_tokens, math.ceil(longest / 128) * 128)
    return {
        "speculator_type": str(method),
        "target_layer_ids": list(shape.aux_layers),
        "num_layers": shape.layers,
        "full_attention_indices": list(range(shape.layers)),
        "draft_vocab_size": shape.vocabulary,
        "total_seq_len": batch_tokens,
        "ttt_steps": scale.ttt_steps,
        "block_size": 8,
        "max_anchors": batch_tokens // 8,
        "scheduler_type": "none",
        "on_missing": "raise",  # By default it would ask whatever listens on port 8000.
    }
