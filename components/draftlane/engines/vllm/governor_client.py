"""The worker's handle on the governor, which lives in vLLM's engine core. Imports no vLLM."""

import asyncio
import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

from draftlane.engines.vllm.ipc import GovernorSettings, encode
from draftlane.engines.vllm.speculative_config import to_vllm_config
from draftlane.speculation.depth import DepthPolicy, GovernorState
from draftlane.speculation.governor.modes import candidate_depths, depth_limit, under_policy
from draftlane.speculation.methods import Speculation

logger = logging.getLogger(__name__)

SCHEDULER = "draftlane.engines.vllm.schedulers.governed_scheduler"
NGRAM_WORKER = "draftlane.engines.vllm.ngram.worker.NgramWorker"
DEPTH_TABLE = "num_speculative_tokens_per_batch_size"
DEFAULT_MAX_BATCHES = (128, 256, 1024)


class GovernorClient:
    """Call `configure`, `start` and `adjust`, then create the engine."""

    def __init__(self, speculation: Speculation, policy: DepthPolicy, directory: Path) -> None:
        self._speculation = speculation
        self._policy = policy
        self._path = directory / "governor.sock"
        self._server: asyncio.Server | None = None
        self._cores: set[asyncio.WriteTransport] = set()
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
        config = to_vllm_config(speculation)
        operator_table = config.get(DEPTH_TABLE) is not None
        depths = candidate_depths(speculation.max_depth, speculation.start_depth)
        if self._policy.depth is not None:
            depths = tuple(sorted({*depths, depth_limit(self._policy, speculation.max_depth)}))

        governed = not (data_parallel or operator_table or config.get("enable_adaptive_verification"))
        if governed and speculation.method.has_weights and not engine_args.enforce_eager:
            config[DEPTH_TABLE] = capture_table(depths, speculation.start_depth, engine_args.max_num_seqs)
        if speculation.ngram is not None:
            engine_args.worker_cls = NGRAM_WORKER
            config["num_speculative_tokens"] = speculation.ceiling
            if not speculation.mixes_ngram and not engine_args.enforce_eager:
                # Drafts differ in length, so the only step worth a full graph is one in which nobody drafts.
                config[DEPTH_TABLE] = [[1, 1, 0]]

        engine_args.speculative_config = config
        engine_args.scheduler_cls = SCHEDULER
        engine_args.per_request_spec_decode_metrics = "summary"
        GovernorSettings(
            socket_path=str(self._path),
            start_depth=speculation.start_depth,
            depths=depths,
            policy=self._policy,
            operator_table=operator_table,
            data_parallel=data_parallel,
            ngram=speculation.ngram,
        ).export()

    def adjust(self, vllm_config: Any) -> None:
        """For what vLLM settles only as it turns the arguments into its config."""
        if self._speculation.ngram is None or not vllm_config.scheduler_config.async_scheduling:
            return
        if not getattr(vllm_config, "use_v2_model_runner", True):
            obstacle = "On model runner V1"
        elif vllm_config.model_config.use_mla:
            # Most MLA backends run drafts of unequal length as prefills, by a context length that counts
            # the rejected drafts of the step in flight.
            obstacle = "With latent attention"
        else:
            return
        logger.warning("%s, n-gram drafts need synchronous scheduling, so that is used", obstacle)
        vllm_config.scheduler_config.async_scheduling = False

    async def start(self) -> None:
        self._server = await asyncio.get_running_loop().create_unix_server(lambda: _Core(self), self._path)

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

    def _connected(self, core: asyncio.WriteTransport) -> None:
        self._cores.add(core)
        core.write(encode(self._policy))

    def _on_state(self, state: GovernorState) -> None:
        self._reported = state
        self._log_mode()

    def _log_mode(self) -> None:
        state = self.state
        if state is not None and self._logged != (state.mode, state.reason, state.ceiling):
            self._logged = (state.mode, state.reason, state.ceiling)
            logger.info("Depth is %s, at most %d. %s", state.mode, state.ceiling, state.reason)


class _Core(asyncio.Protocol):
    """The connection from one engine core. Under data parallelism there are several."""

    def __init__(self, client: GovernorClient) -> None:
        self._client = client
        self._unread = b""

    def connection_made(self, transport: Any) -> None:
        self._transport = transport
        self._client._connected(transport)

    def data_received(self, data: bytes) -> None:
        *lines, self._unread = (self._unread + data).split(b"\n")
        if lines:
            self._client._on_state(msgspec.json.decode(lines[-1], type=GovernorState))

    def connection_lost(self, error: Exception | None) -> None:
        self._client._cores.discard(self._transport)


def capture_table(depths: tuple[int, ...], start_depth: int, max_batch: int | None) -> list[list[int]]:
    """A batch-size table for vLLM to capture graphs by. The scheduler never follows it.

    vLLM captures a depth only if the table names it, and only up to the largest batch that it is named for.
    So the depths take the last rows before the largest batch, or before each that vLLM may default to.
    """
    start = min(start_depth, max(depths))
    ordered = [start, *(depth for depth in depths if depth != start)]
    table = {1: start}
    for top in (max_batch,) if max_batch else DEFAULT_MAX_BATCHES:
        table |= zip(range(top, 0, -1), ordered, strict=False)
    return [[batch, batch, depth] for batch, depth in sorted(table.items())]
