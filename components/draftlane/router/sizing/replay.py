"""Replays traffic on a pool of workers that batch continuously, in virtual time."""

import heapq
import math
from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from draftlane.cluster.sizing import RequestSize
from draftlane.router.sizing.measured import StepCost, Traffic

MAX_WORKERS, MAX_REQUESTS = 16, 3000
"""Of a larger pool, only a part is replayed, with its share of the traffic."""


class Latency(NamedTuple):
    """Each at the 90th percentile."""

    ttft: float
    tpot: float
    batch_size: float


@dataclass(frozen=True)
class Pool:
    traffic: Traffic
    cost: StepCost
    slots: float

    def unloaded(self) -> Latency:
        sizes, step = self.traffic.sizes, self.cost.seconds
        tpots = [step(1) * size.steps / size.tokens for size in sizes if size.tokens]
        return Latency(_p90([step(1, size.prompt_tokens) for size in sizes]), _p90(tpots), 1)

    def saturated(self) -> float:
        """So many workers would have no time to spare, even with every batch full."""
        cost, sizes = self.cost, self.traffic.sizes
        step = cost.fixed / self.slots + cost.per_request
        seconds = sum((size.steps + 1) * step + size.prompt_tokens * cost.per_prompt_token for size in sizes)
        return seconds / len(sizes) * self.traffic.requests / self.traffic.seconds

    def replay(self, count: int) -> Latency:
        affordable = int(count * MAX_REQUESTS / max(self.traffic.requests, 1))
        workers = [_Worker(self.cost, self.slots) for _ in range(max(min(count, affordable, MAX_WORKERS), 1))]
        for arrived, size in self.traffic.arrivals(len(workers) / count):
            for worker in workers:
                worker.run(arrived)
            min(workers, key=lambda worker: worker.load(arrived)).waiting.append((arrived, size))
        for worker in workers:
            worker.run(math.inf)
        return Latency(
            _p90([each for worker in workers for each in worker.ttfts]),
            _p90([each for worker in workers for each in worker.tpots]),
            _p90([each for worker in workers for each in worker.batch_sizes]),
        )


class _Worker:
    def __init__(self, cost: StepCost, slots: float) -> None:
        self._cost, self._slots = cost, slots
        self._now, self._step, self._last_batch = -math.inf, 0, 0
        self._running: list[tuple[int, float, int]] = []
        """A heap of each request's last step, the time of its first token, and its later tokens."""
        self.waiting: deque[tuple[float, RequestSize]] = deque()
        self.ttfts: list[float] = []
        self.tpots: list[float] = []
        self.batch_sizes: list[float] = []

    def load(self, at: float) -> int:
        """A step that is under way still holds the requests that it will end."""
        return len(self.waiting) + (self._last_batch if self._now > at else len(self._running))

    def run(self, until: float) -> None:
        while self._now < until and (self.waiting or self._running):
            if self.waiting and len(self._running) < self._slots:
                self._prefill()
            else:
                self._decode(until)
            self._last_batch = len(self._running)
            while self._running and self._running[0][0] <= self._step:
                _, began, tokens = heapq.heappop(self._running)
                if tokens:
                    self.tpots.append((self._now - began) / tokens)

    def _prefill(self) -> None:
        room = min(len(self.waiting), self._slots - len(self._running))
        admitted = [self.waiting.popleft() for _ in range(math.ceil(room))]
        batch_size = len(self._running) + len(admitted)
        prompt_tokens = sum(size.prompt_tokens for _, size in admitted)
        self._now = max(self._now, admitted[-1][0]) + self._cost.seconds(batch_size, prompt_tokens)
        self._step += 1
        for arrived, size in admitted:
            self.ttfts.append(self._now - arrived)
            self.batch_sizes.append(batch_size)
            heapq.heappush(self._running, (self._step + size.steps, self._now, size.tokens))

    def _decode(self, until: float) -> None:
        """All the steps before a request ends or the next one arrives."""
        seconds = self._cost.seconds(len(self._running))
        steps = math.ceil(min(self._running[0][0] - self._step, (until - self._now) / seconds))
        self._now += steps * seconds
        self._step += steps


def _p90(values: list[float]) -> float:
    return float(np.quantile(values, 0.9)) if values else 0.0
