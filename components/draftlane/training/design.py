"""What a run trains, on which prompts, and what that takes in time and disk. Pure."""

import json
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from draftlane.errors import UsageError
from draftlane.planning.checkpoints.checkpoint import Checkpoint
from draftlane.planning.hardware import Hardware
from draftlane.speculation.methods import Method
from draftlane.tuning.prompts import Prompt

METHODS = (Method.EAGLE3, Method.DFLASH, Method.DSPARK)

ENDS_AT = {"collect": 0.45, "train": 0.83, "measure": 0.98}
"""As a share of the budget. What one stage leaves goes to the next."""
MOST_EPOCHS = 12
"""Past this a drafter only learns its few answers by heart."""
LEAST_PROMPTS = 2
"""On each side of the split."""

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
    in_flight: int
    draft_vocabulary: int
    block_layers: int
    """Of a drafter that writes whole blocks. EAGLE-3 has one."""
    unrolled: int
    """How many of its own steps EAGLE-3 is trained through."""


# A CPU sees about a hundred thousand tokens, and does best with many small steps of a small drafter.
ON_A_CPU = Scale(45, 16, 256, 2048, 768, 64, 4096, 1, 2)
ON_A_GPU = Scale(120, 64, 1024, 8192, 8192, 256, 32_000, 5, 3)


def scale_for(hardware: Hardware) -> Scale:
    return ON_A_CPU if hardware is Hardware.CPU else ON_A_GPU


@dataclass(frozen=True)
class Shape:
    """Of the drafter."""

    taps: tuple[int, ...]
    """The target's layers whose inputs it reads."""
    target_layers: int
    width: int
    layers: int
    vocabulary: int
    target_vocabulary: int

    @property
    def bytes_per_token(self) -> int:
        """The taps, and the last hidden state, from which the trainer works out the target's logits."""
        return (len(self.taps) + 1) * self.width * _STATE_BYTES

    @property
    def checkpoint_bytes(self) -> int:
        """Two checkpoints with their optimiser states, and the result."""
        frozen = (self.target_vocabulary + self.vocabulary) * self.width
        trained = (20 * self.layers + len(self.taps)) * self.width**2
        return (3 * frozen + 7 * trained) * _STATE_BYTES


def shape_for(target: Checkpoint, method: Method, scale: Scale) -> Shape:
    layers, width, vocabulary = target.layers, target.hidden_size, target.vocab_size
    if not (layers and width and vocabulary):
        raise UsageError(f"{target.name} has no config.json with its sizes. Use a Hugging Face checkpoint.")
    if layers < 4:
        raise UsageError(f"{target.name} has {layers} layers, and a drafter reads three inner ones.")
    taps = (2, layers // 2, layers - 3) if layers >= 8 else (1, layers // 2, layers - 1)
    depth = scale.block_layers if method.drafts_blocks else 1
    return Shape(taps, layers, width, depth, min(scale.draft_vocabulary, vocabulary), vocabulary)


def split(
    prompts: Sequence[Prompt], held_out: Sequence[Prompt] | None, most: int
) -> tuple[list[Prompt], list[Prompt]]:
    """Those to train on and those to measure on, which share no prompt.

    Both are shuffled, since files are often sorted by kind and the budget may end before they do.
    """
    pool = _shuffled(prompts)
    if held_out is None:
        kept = dict(list(pool.items())[: min(most, max(LEAST_PROMPTS, len(pool) // 10))])
    else:
        kept = _shuffled(held_out)
    training = [prompt for text, prompt in pool.items() if text not in kept]
    if min(len(training), len(kept)) < LEAST_PROMPTS:
        raise UsageError(
            f"That leaves {len(training)} different prompts to train on and {len(kept)} to measure on. "
            f"Each takes at least {LEAST_PROMPTS}, and a useful drafter takes hundreds."
        )
    return training, list(kept.values())[:most]


def text_of(prompt: Prompt) -> str:
    """Equal for prompts that the target cannot tell apart."""
    return json.dumps([prompt.raw, prompt.messages], sort_keys=True)


def _shuffled(prompts: Sequence[Prompt]) -> dict[str, Prompt]:
    distinct = list({text_of(prompt): prompt for prompt in prompts}.items())
    random.Random(0).shuffle(distinct)
    return dict(distinct)


def most_state_bytes(prompts: Sequence[Prompt], max_tokens: int, shape: Shape) -> int:
    """If there is time for every prompt, and every answer is as long as it may be."""
    tokens = sum(len(text_of(prompt)) // _CHARACTERS_PER_TOKEN + max_tokens for prompt in prompts)
    return tokens * shape.bytes_per_token


def seconds_for(stage: str, minutes: float, spent: Mapping[str, float]) -> float:
    return max(0.0, 60 * minutes * ENDS_AT[stage] - sum(spent.values()))


def learning_rate_share(progress: float) -> float:
    """It follows the clock, not the steps: then it reaches zero as the budget ends, on any machine."""
    return max(0.01, min(progress / _WARM_UP, (1 - progress) / (1 - _WARM_UP)))


def trainer_settings(method: Method, shape: Shape, scale: Scale, longest: int) -> dict[str, Any]:
    """By the names of `speculators`. A batch holds whole answers, so it is no shorter than the longest."""
    batch_tokens = max(scale.batch_tokens, -(-longest // 128) * 128)
    return {
        "speculator_type": str(method),
        "target_layer_ids": list(shape.taps),
        "num_layers": shape.layers,
        "full_attention_indices": list(range(shape.layers)),
        "draft_vocab_size": shape.vocabulary,
        "total_seq_len": batch_tokens,
        "ttt_steps": scale.unrolled,
        "block_size": 8,
        "max_anchors": batch_tokens // 8,
        "scheduler_type": "none",
        "on_missing": "raise",  # By default it would ask whatever listens on port 8000.
    }
