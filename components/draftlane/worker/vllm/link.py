"""The worker's handle on the governor, which lives in vLLM's engine core. Imports no vLLM."""

import asyncio
import logging
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

from draftlane.speculation.depth import DepthPolicy, GovernorState
from draftlane.speculation.governor.modes import depth_limit, ladder, under_policy
from draftlane.speculation.methods import Speculation
from draftlane.worker.vllm.channel import NO_DRAFTS, GovernorSettings, encode

__all__ = ["NO_DRAFTS", "GovernorLink"]

logger = logging.getLogger(__name__)

SCHEDULER = "draftlane.worker.vllm.scheduler.governed_scheduler"
DEPTH_TABLE = "num_speculative_tokens_per_batch_size"


class GovernorLink:
    """Call `configure`, then `start`, then create the engine."""

    def __init__(self, speculation: Speculation, policy: DepthPolicy, directory: Path) -> None:
        self._speculation = speculation
        self._policy = policy
        self._path = directory / "governor.sock"
        self._server: asyncio.Server | None = None
        self._cores: set[asyncio.StreamWriter] = set()
        self._reported: GovernorState | None = None
        self._logged: tuple[str, str, int] | None = None

    @property
    def state(self) -> GovernorState | None:
        """None until the engine core has started."""
        return under_policy(self._reported, self._policy) if self._reported else None

    def configure(self, engine_args: Any) -> None:
        """Sets up vLLM's `EngineArgs`, and this process's environment, for a governed engine."""
        speculation = self._speculation
        data_parallel = engine_args.data_parallel_size > 1
        if data_parallel:
            # The depth cannot move, so the engine is built for the one that it will run at.
            wanted = speculation.start_depth if self._policy.depth is None else self._policy.depth
            speculation = replace(speculation, max_depth=max(1, min(wanted, speculation.max_depth)))
        config = speculation.vllm_config()
        operator_table = config.get(DEPTH_TABLE) is not None
        rungs = ladder(speculation.max_depth, speculation.start_depth)
        if self._policy.depth is not None:
            rungs = tuple(sorted({*rungs, depth_limit(self._policy, speculation.max_depth)}))

        governed = not (data_parallel or operator_table or config.get("enable_adaptive_verification"))
        if governed and not speculation.method.is_lookup and not engine_args.enforce_eager:
            config[DEPTH_TABLE] = capture_table(rungs, speculation.start_depth)

        engine_args.speculative_config = config
        engine_args.scheduler_cls = SCHEDULER
        engine_args.per_request_spec_decode_metrics = "summary"
        GovernorSettings(
            str(self._path), speculation.start_depth, rungs, self._policy, operator_table
        ).export()

    async def start(self) -> None:
        self._server = await asyncio.start_unix_server(self._serve_core, self._path)

    def set_policy(self, policy: DepthPolicy) -> None:
        """Applies from the engine's next step. Call it on the loop that `start` ran on."""
        self._policy = policy
        for core in self._cores:
            core.write(encode(policy))
        self._log_mode()

    def close(self) -> None:
        if self._server is not None:
            self._server.close()
        for core in self._cores:
            core.close()
        self._path.unlink(missing_ok=True)

    async def _serve_core(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._cores.add(writer)
        writer.write(encode(self._policy))
        try:
            with suppress(ConnectionError, asyncio.IncompleteReadError):
                while True:
                    self._reported = msgspec.json.decode(await reader.readuntil(b"\n"), type=GovernorState)
                    self._log_mode()
        finally:
            self._cores.discard(writer)
            writer.close()

    def _log_mode(self) -> None:
        state = self.state
        if state is not None and self._logged != (state.mode, state.reason, state.ceiling):
            self._logged = (state.mode, state.reason, state.ceiling)
            logger.info("Depth is %s, at most %d. %s", state.mode, state.ceiling, state.reason)


def capture_table(rungs: tuple[int, ...], start_depth: int) -> list[tuple[int, int, int]]:
    """A batch-size table that names every rung, because vLLM captures graphs only for depths in one.

    The scheduler never follows it. The last row extends to the largest batch, so it gets the likeliest depth.
    """
    depths = sorted(rungs, key=lambda depth: (depth == start_depth, -depth))
    return [(batch, batch, depth) for batch, depth in enumerate(depths, start=1)]
