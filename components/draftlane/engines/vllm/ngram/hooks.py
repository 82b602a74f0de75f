"""Small ways into model runner V2."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from vllm.utils.torch_utils import async_tensor_h2d


def after(owner: Any, method: str, callback: Callable[..., None]) -> None:
    """From now on, each call of this object's method also hands `callback` the result and the arguments."""
    original = getattr(owner, method)

    def followed(*args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        callback(result, *args)
        return result

    setattr(owner, method, followed)


@torch.inference_mode()  # type: ignore[untyped-decorator]
def write_drafts(runner: Any, drafts: Mapping[str, Sequence[int]]) -> None:
    """The runner takes only the number of a request's drafts from the scheduler, and the tokens from here."""
    if not drafts:
        return
    states = runner.req_states
    rows = np.full((len(drafts), 1 + runner.num_speculative_steps), -1, np.int64)
    for row, (request_id, tokens) in zip(rows, drafts.items(), strict=True):
        row[: 1 + len(tokens)] = (states.req_id_to_index[request_id], *tokens)
    on_device = async_tensor_h2d(rows, runner.device)
    states.draft_tokens[on_device[:, 0]] = on_device[:, 1:]
