"""Makes vLLM's scheduler fail the requests whose KV did not arrive, and go on with the others.

A connector that loads within the step can report a failure only by block ids. vLLM raises at those
where there are several KV cache groups. The groups draw on one pool, so the ids still name the requests.
"""

import logging
from typing import Any

from vllm.v1.core.sched.scheduler import Scheduler

log = logging.getLogger(__name__)

_vllms_handler = Scheduler._handle_invalid_blocks


def still_written(block_id: int) -> int:
    """How a rank reports a block that a read which timed out may yet write to. It is its own inverse."""
    return ~block_id


def patch_scheduler(connector_class: type) -> None:
    """For the schedulers with such a connector, of whatever class they are."""

    def handle(scheduler: Any, reported: set[int], *scheduled: dict[str, int]) -> Any:
        """Only vLLM 0.35 passes `scheduled`."""
        if not isinstance(scheduler.connector, connector_class):
            return _vllms_handler(scheduler, reported, *scheduled)
        invalid = _retire_unsettled(scheduler, reported)
        if scheduler.recompute_kv_load_failures and len(scheduler.kv_cache_config.kv_cache_groups) == 1:
            return _vllms_handler(scheduler, invalid, *scheduled)
        return _fail_holders(scheduler, invalid)

    Scheduler._handle_invalid_blocks = handle


def _retire_unsettled(scheduler: Any, reported: set[int]) -> set[int]:
    """A late write would corrupt the block's next owner, so it never gets one. Returns all invalid ids."""
    pool = scheduler.kv_cache_manager.block_pool
    unsettled = {still_written(block_id) for block_id in reported if block_id < 0}
    if unsettled:
        log.error("A KV read timed out, so its %d blocks stay out of use until a restart", len(unsettled))
        pool.touch([pool.blocks[block_id] for block_id in unsettled])
    invalid = unsettled | {block_id for block_id in reported if block_id >= 0}
    return invalid - {pool.null_block.block_id}  # All requests share it, and none reads it.


def _fail_holders(scheduler: Any, invalid: set[int]) -> set[str]:
    cache = scheduler.kv_cache_manager
    failed, tainted = set(), set(invalid)
    for request in scheduler.running:
        held = {block_id for group in cache.get_block_ids(request.request_id) for block_id in group}
        if held & invalid:
            failed.add(request.request_id)
            tainted |= held
    cache.evict_blocks(tainted)  # They were entered in the prefix cache before they were read.
    scheduler.recompute_kv_load_failures = False  # vLLM can rewind one group only.
    if failed:
        log.error("KV did not arrive, so these requests fail: %s", ", ".join(sorted(failed)))
    return failed
