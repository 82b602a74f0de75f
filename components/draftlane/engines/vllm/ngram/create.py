"""Makes the n-gram drafter, in the scheduler or in the first rank's model runner."""

import hashlib
import json
from pathlib import Path
from typing import Any

from vllm.tokenizers import cached_tokenizer_from_config

from draftlane.speculation.methods import NgramConfig
from draftlane.speculation.ngram.drafter import NgramDrafter
from draftlane.speculation.ngram.memory import capacity
from draftlane.speculation.ngram.state import Vocabulary
from draftlane.speculation.ngram.store import StateFile


def create_drafter(config: NgramConfig, max_depth: int, model_config: Any) -> NgramDrafter:
    drafter = NgramDrafter(config.memory_bytes, max_depth)
    if config.state_folder is not None:
        folder, vocabulary = Path(config.state_folder), _vocabulary(model_config)
        drafter.keep_state(StateFile(folder, model_config.model, vocabulary, capacity(config.memory_bytes)))
    return drafter


def _vocabulary(model_config: Any) -> Vocabulary:
    """The size is the model's, since a draft of a token beyond it would kill the engine."""
    size, tokens = model_config.get_vocab_size(), cached_tokenizer_from_config(model_config).get_vocab()
    return Vocabulary(hashlib.sha256(json.dumps([size, tokens], sort_keys=True).encode()).hexdigest(), size)
