"""All that it takes to collect and train on a CPU. vLLM's connector and the trainer both assume a GPU."""

import os
from types import SimpleNamespace
from typing import Any

import torch
from safetensors.torch import save_file


class WorkerExtension:
    """A `worker_extension_cls`: vLLM mixes it into each process that runs the model."""

    def patch_connector(self) -> None:
        """It would copy the states through a CUDA stream into pinned memory."""
        from vllm.distributed.kv_transfer.kv_connector.v1 import example_hidden_states_connector as module

        def write_at_once(connector: Any, pending: Any) -> None:
            if not connector._is_tp_rank_zero:
                return
            size = connector._block_size
            slots = (torch.tensor(pending.block_ids)[:, None] * size + torch.arange(size)).flatten()
            states = module.extract_from_kv_cache(connector._kv_cache, slots, len(pending.token_ids))
            save_file(
                {"hidden_states": states.contiguous(), "token_ids": pending.token_ids}, pending.filename
            )
            os.close(connector._lock_fds.pop(pending.req_id))
            connector._req_copy_events[pending.req_id] = SimpleNamespace(query=lambda: True)

        module.ExampleHiddenStatesConnector._submit_async_write = write_at_once


def patch_trainer() -> dict[str, Any]:
    """Points it at the CPU, and returns the settings that avoid kernels which only a GPU has."""
    from speculators.train import checkpointer, trainer

    trainer.get_local_rank = checkpointer.get_current_device = lambda: "cpu"
    torch.accelerator.synchronize = lambda: None
    return {
        "draft_attn_impl": "sdpa",
        "loss_implementation": "eager",
        "hidden_states_dtype": "float32",
        "optimizer": "adamw",  # At this batch size, Muon's own step would cost more than the gradients.
        "num_workers": 0,
    }
