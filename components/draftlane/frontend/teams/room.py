"""Whether a lane can take one more request from this frontend. Pure.

The engines must never be short of work, and yet hold no backlog, since they serve it in the order of arrival.
So a few requests stand by in each, and every first token lets the next one go. That needs no agreement
between frontends. The count of free slots only serves to fill them at once after a lull.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from draftlane.cluster.messages import WorkerReport

STANDBY_SHARE = 1 / 8
"""Of a worker's slots. A new request waits behind these for that share of an answer's time."""
PREFILL_BYTES = 2**18
PREFILL_REQUESTS = 2
"""For each worker, prompts of this size in all, or this many, may be on their way to a first token."""
BURST = 64
"""For each worker. The frontend renders such a burst in one go, while its other requests wait."""


@dataclass
class Room:
    slots: int | None = None
    """None if nothing is known of its workers, or they want no queue before their own. Then none waits."""
    standby: int = 1
    prefillers: int = 1
    elsewhere: int = 0
    """The choices that other frontends have in the lane."""
    choices: int = 0
    unstarted: int = 0
    """Those of the requests that have had no token."""
    unstarted_bytes: int = 0

    @property
    def is_open(self) -> bool:
        if self.slots is None:
            return True
        has_prompts = self.unstarted >= PREFILL_REQUESTS * self.prefillers
        if has_prompts and self.unstarted_bytes >= PREFILL_BYTES * self.prefillers:
            return False
        is_filling = self.has_free_slots and self.unstarted < BURST * self.prefillers
        return is_filling or self.unstarted < self.standby

    @property
    def has_free_slots(self) -> bool:
        return self.choices + self.elsewhere < (self.slots or 0)

    def update(self, workers: Sequence[WorkerReport], prefill_workers: int, others: Sequence[int]) -> None:
        """`others` has the choices of each other frontend that uses the lane."""
        serving = [worker for worker in workers if not worker.health.withdrawn]
        if not serving or any(worker.limits_its_queue for worker in serving):
            self.slots = None
            return
        self.slots = sum(map(slots_of, serving))
        standby = sum(math.ceil(STANDBY_SHARE * slots_of(worker)) for worker in serving)
        self.standby = math.ceil(standby / (1 + len(others)))
        self.prefillers, self.elsewhere = len(serving) + prefill_workers, sum(others)
        # Dynamo may choose a full worker for its cache. What waits there must not keep the others idle.
        full = [worker for worker in serving if worker.stats.running >= slots_of(worker)]
        if any(worker not in full and not worker.stats.waiting for worker in serving):
            self.slots += sum(worker.stats.waiting for worker in full)


def slots_of(worker: WorkerReport) -> int:
    """With long prompts the KV cache fills before the batch does."""
    running, kv_usage = worker.stats.running, worker.stats.kv_usage
    if not running or not kv_usage:
        return worker.max_batch_size
    return max(min(worker.max_batch_size, int(running / kv_usage)), running)
