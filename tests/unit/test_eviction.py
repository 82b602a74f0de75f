import time
from unittest.mock import AsyncMock

import pytest

from draftlane.cluster.messages import Lane, WorkerReport
from draftlane.frontend import eviction
from draftlane.frontend.registry import LaneRegistry

REPORT = WorkerReport(worker="w", lease=7, engine="sim", lane=Lane(model="m", name="plain", context_length=9))


@pytest.mark.parametrize(
    ("case", "is_dead"),
    [
        ("silent", True),
        ("answers the ping", False),
        ("its report was waiting to be read", False),
        ("NATS does not answer the frontend", False),
        ("the frontend stalls", False),
    ],
)
async def test_a_frontend_suspects_itself_before_it_evicts(monkeypatch, case, is_dead):
    registry, rpc, bus = LaneRegistry(time.monotonic), AsyncMock(), AsyncMock()
    monkeypatch.setattr(eviction, "LISTEN_SECONDS", 0)
    monkeypatch.setattr(eviction, "ROUND_TRIP_SECONDS", 0.01 if case == "the frontend stalls" else 60)

    async def flush(timeout):
        time.sleep(0.02)
        if case == "its report was waiting to be read":
            registry.on_report(REPORT)
        return case != "NATS does not answer the frontend"

    bus.flush = flush
    rpc.call.return_value = {} if case == "answers the ping" else None
    evictor = eviction.Evictor(rpc, registry, bus, AsyncMock())
    assert await evictor.is_dead(REPORT.lease, silent_since=time.monotonic()) == is_dead
