"""The answers on disk: a file for each, which is there whole or not at all."""

from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import safe_open
from safetensors.torch import save_file


class Sample(NamedTuple):
    prompt: int
    """Its place among the run's prompts."""
    prompt_tokens: int
    tokens: Any
    """The prompt's, then the answer's."""

    @property
    def answer(self) -> Any:
        return self.tokens[self.prompt_tokens :]


def write(path: Path, sample: Sample, states: Any) -> None:
    draft = path.with_name(".partial")
    tensors = {"hidden_states": states.to(torch.bfloat16), "token_ids": sample.tokens}
    save_file(tensors, draft, {"prompt": str(sample.prompt), "prompt_tokens": str(sample.prompt_tokens)})
    draft.replace(path)


def read(path: Path) -> Sample:
    with safe_open(path, "pt") as file:
        notes = file.metadata()
        # A copy, or each sample would keep its file mapped.
        return Sample(int(notes["prompt"]), int(notes["prompt_tokens"]), file.get_tensor("token_ids").clone())
