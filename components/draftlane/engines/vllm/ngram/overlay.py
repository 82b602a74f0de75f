"""Lays planned drafts over those on the device. It needs only torch, and never waits for the device."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

NO_TOKEN = -1


def pack(plans: Sequence[tuple[int, int, Sequence[int]]], ceiling: int) -> NDArray[np.int64]:
    """One row for each (request slot, start, tokens), so that a single copy takes them all to the device.

    A plan covers the step in flight, which yields up to `ceiling` + 1 tokens, and then a draft.
    """
    packed = np.full((len(plans), 2 + 2 * ceiling + 1), NO_TOKEN, np.int64)
    for row, (slot, start, tokens) in enumerate(plans):
        packed[row, : 2 + len(tokens)] = (slot, start, *tokens)
    return packed


def write(drafts: torch.Tensor, packed: torch.Tensor) -> None:
    """For plans that start at the last token sampled, as all do when scheduling is synchronous."""
    slots, planned = packed[:, 0], packed[:, 2 : 2 + drafts.shape[1]]
    drafts[slots] = torch.where(planned != NO_TOKEN, planned, drafts[slots])


def overlay(
    drafts: torch.Tensor, token_ids: torch.Tensor, lengths: torch.Tensor, packed: torch.Tensor
) -> None:
    """Where the tokens sampled since a plan's start are the planned ones, the rest of it becomes the draft.

    `drafts`, `token_ids` and `lengths` are the runner's, by request slot. Elsewhere the model's draft stays.
    Filler follows it, since more tokens may be verified than it has: any valid token id is a lossless draft.
    """
    ceiling = drafts.shape[1]
    slots, starts, plans = packed[:, 0], packed[:, 1:2], packed[:, 2:]
    offsets = torch.arange(ceiling + 1, device=drafts.device)

    num_sampled = (lengths[slots, None] - starts).clamp(0, ceiling + 1)
    sampled = token_ids[slots[:, None], (starts + offsets).clamp(max=token_ids.shape[1] - 1)]
    holds = ((sampled == plans[:, : ceiling + 1]) | (offsets >= num_sampled)).all(dim=1, keepdim=True)

    planned = plans.gather(1, num_sampled + offsets[:ceiling])
    drafts[slots] = torch.where(holds & (planned != NO_TOKEN), planned, drafts[slots].clamp(min=0))
