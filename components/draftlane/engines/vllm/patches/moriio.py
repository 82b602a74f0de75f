"""vLLM's MoRI-IO connector, less the faults of its READ mode.

- It counts the blocks that decode holds for drafts as the prompt's. That shifts a sliding window's KV by a
  block, and kills the engine when a deep lookup drafter needs two.
- It kills the engine when a read fails on a model with several KV cache groups, or when the prefill worker
  cannot be reached. Here only the requests that needed that KV fail.
- The prefill worker frees KV after `defer_timeout`, and decode would then read another request's. Here the
  hand-off expires. Decode computes the prompt itself after that, and a read that ends too late fails.
"""

import copy
import logging
import socket
import time
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.moriio import moriio_connector
from vllm.distributed.kv_transfer.kv_connector.v1.moriio.moriio_common import (
    HandshakeError,
    MoRIIOError,
    MoRIIOMode,
    TransferError,
)
from vllm.utils.math_utils import cdiv
from vllm.v1.kv_cache_interface import AttentionSpec

from draftlane.engines.vllm.patches import failed_reads

log = logging.getLogger(__name__)

CONNECT_SECONDS = 5

EXPIRY = "draftlane_expiry"
"""In the hand-off: when the prefill worker began to hold the KV, by its wall clock, and for how long."""
START_READ_WITHIN, END_READ_WITHIN = 0.8, 0.9
"""Shares of that time. The rest allows for clocks that differ."""


class MoRIIOConnector(moriio_connector.MoRIIOConnector):  # type: ignore[misc]
    """vLLM finds it by `kv_connector_module_path`, under the name of its own."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if worker := self.connector_worker:
            worker._moriio_handshake = partial(_handshake_if_listening, worker._moriio_handshake)
            worker._read_blocks_for_req = partial(_post_read, worker, worker._read_blocks_for_req)
        else:
            scheduler = self.connector_scheduler
            scheduler.request_finished = partial(_finish_with_expiry, scheduler, scheduler.request_finished)
            failed_reads.patch_scheduler(MoRIIOConnector)

    # In the scheduler.

    def get_num_new_matched_tokens(self, request: Any, num_computed_tokens: int) -> Any:
        handoff = request.kv_transfer_params or {}
        if handoff.get("do_remote_prefill") and time.time() > _deadline(request, START_READ_WITHIN):
            log.warning("The KV of request %s has expired, so its prompt runs here", request.request_id)
            handoff["do_remote_prefill"] = False
        return super().get_num_new_matched_tokens(request, num_computed_tokens)

    def build_connector_meta(self, scheduler_output: Any) -> Any:
        reads = self.connector_scheduler._reqs_need_recv
        expiries = {name: _deadline(request, END_READ_WITHIN) for name, (request, _) in reads.items()}
        metadata = super().build_connector_meta(scheduler_output)
        metadata.expiries = expiries
        return metadata

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> Any:
        blocks = replace(blocks, blocks=self._of_prompt(request, blocks.blocks))
        return super().update_state_after_alloc(request, blocks, num_external_tokens)

    def _of_prompt(self, request: Any, held: Any) -> tuple[Any, ...]:
        """Each KV cache group's blocks, without those that only drafts use. A recurrent state has none."""
        kept = []
        for group, blocks in zip(self._kv_cache_config.kv_cache_groups, held, strict=True):
            specs = list(group.kv_cache_specs.values())
            if all(isinstance(spec, AttentionSpec) for spec in specs):
                blocks = blocks[: cdiv(request.num_prompt_tokens, specs[0].block_size)]
            kept.append(blocks)
        return tuple(kept)

    # In each rank.

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        """When it returns, each request's KV has arrived, or its blocks are on record as invalid."""
        worker, metadata = self.connector_worker, self._connector_metadata
        if worker.is_producer or self.mode != MoRIIOMode.READ or not metadata.reqs_to_recv:
            super().start_load_kv(forward_context, **kwargs)
            return
        _drop_unreachable(worker, metadata)
        deadline = time.monotonic() + worker.moriio_config.transfer_timeout
        with suppress(TransferError):  # It does not say whose read failed.
            super().start_load_kv(forward_context, **kwargs)
        for request_id, read in metadata.reqs_to_recv.items():
            _await_read(worker, request_id, read, deadline)
            if time.time() > metadata.expiries[request_id]:
                worker._invalid_block_ids.update(_destination(read))


def _finish_with_expiry(scheduler: Any, finish: Any, *args: Any, **kwargs: Any) -> Any:
    now = time.time()
    holds_blocks, handoff = finish(*args, **kwargs)
    if handoff:
        handoff[EXPIRY] = now, scheduler._defer_timeout
    return holds_blocks, handoff


def _deadline(request: Any, share: float) -> float:
    """The hold began before the request arrived here, whatever the prefill worker's clock says."""
    held_since, seconds = request.kv_transfer_params.get(EXPIRY, (0, 0))
    return float(min(held_since, request.arrival_time) + share * seconds)


def _handshake_if_listening(handshake: Any, host: str, port: int, *args: Any, **kwargs: Any) -> Any:
    """vLLM's has no timeout, and would wait for a dead prefill worker for good."""
    socket.create_connection((host, port), CONNECT_SECONDS).close()
    return handshake(host, port, *args, **kwargs)


def _drop_unreachable(worker: Any, metadata: Any) -> None:
    """The ranks vote on each handshake, so they all drop the same reads."""
    by_sender: dict[tuple[str, int], dict[str, Any]] = defaultdict(dict)
    for request_id, read in metadata.reqs_to_recv.items():
        by_sender[read.remote_host, read.remote_handshake_port][request_id] = read
    for (host, port), reads in by_sender.items():
        from_one = copy.copy(metadata)
        from_one.reqs_to_recv = reads
        try:
            worker._eager_handshake_all_dp_ranks(from_one)
        except HandshakeError:
            log.error(
                "The prefill worker at %s:%s is out of reach; %d request(s) fail", host, port, len(reads)
            )
            for request_id, read in reads.items():
                worker._invalid_block_ids.update(_destination(read))
                del metadata.reqs_to_recv[request_id]


def _post_read(worker: Any, post: Any, request_id: str, read: Any) -> None:
    try:
        post(request_id, read)
    except (MoRIIOError, RuntimeError):  # The second is MoRI's own.
        log.exception("Could not start to read the KV of request %s", request_id)
        worker._invalid_block_ids.update(_destination(read))


def _await_read(worker: Any, request_id: str, read: Any, deadline: float) -> None:
    by_layer = worker._recving_transfers.get(request_id, {})
    statuses = [status for layer in by_layer.values() for status in layer]
    while _in_flight(statuses) and time.monotonic() < deadline:
        with suppress(TransferError):  # It gives up at the first failure, while other layers still write.
            worker.moriio_wrapper.waiting_for_transfer_complete(_in_flight(statuses))
    if _in_flight(statuses):
        worker._invalid_block_ids.update(map(failed_reads.still_written, _destination(read)))
    elif any(status.Failed() for status in statuses):
        worker._invalid_block_ids.update(_destination(read))


def _in_flight(statuses: list[Any]) -> list[Any]:
    return [status for status in statuses if not (status.Succeeded() or status.Failed())]


def _destination(read: Any) -> list[int]:
    return [block for group in read.local_block_ids for block in group]
