"""The worker's handle on the governor, which lives in vLLM's engine core. Imports no vLLM."""

import asyncio
import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

from draftlane.engines.vllm.command_line.speculative_config import to_vllm_config
from draftlane.engines.vllm.core.ipc import GovernorSettings, encode
from draftlane.engines.vllm.plan import graphs
from draftlane.engines.vllm.plan.capabilities import uses_runner_v2
from draftlane.engines.vllm.plan.graphs import DEPTH_TABLE
from draftlane.speculation.depth import DepthPolicy, GovernorState, StepTotals
from draftlane.speculation.governor.modes import candidate_depths, depth_limit, under_policy
from draftlane.speculation.methods import Speculation

logger = logging.getLogger(__name__)

SCHEDULER = "draftlane.engines.vllm.core.scheduler_choice.governed_scheduler"
NGRAM_WORKER = "draftlane.engines.vllm.ngram.worker.NgramWorker"


class GovernorClient:
    """Call `configure`, `start` and `adjust`, then create the engine."""

    def __init__(
        self,
        speculation: Speculation,
        policy: DepthPolicy,
        directory: Path | None,
        *,
        only_prefills: bool = False,
    ) -> None:
        """Without a `directory` for its socket, it only configures."""
        self._speculation = speculation
        self._policy = policy
        self._only_prefills = only_prefills
        self._declares_graphs = self._keeps_graph_sizes = False
        self._path = str(directory / "governor.sock") if directory else None
        self._server: asyncio.Server | None = None
        self._cores: set[asyncio.WriteTransport] = set()
        self._reported: GovernorState | None = None
        self._totals: dict[_Core, StepTotals] = {}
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
        self._declares_graphs = governed and not (engine_args.enforce_eager or self._only_prefills)
        if self._declares_graphs:
            self._keeps_graph_sizes = graphs.has_own_sizes(engine_args)
            config[DEPTH_TABLE] = graphs.capture_table(self._graph_depths(depths), engine_args.max_num_seqs)
        if speculation.ngram is not None:
            engine_args.worker_cls = NGRAM_WORKER
            config["num_speculative_tokens"] = speculation.ceiling

        engine_args.speculative_config = config
        engine_args.scheduler_cls = SCHEDULER
        if self._path:
            engine_args.per_request_spec_decode_metrics = "summary"
        GovernorSettings(
            socket_path=self._path,
            start_depth=speculation.start_depth,
            depths=depths,
            policy=self._policy,
            operator_table=operator_table,
            data_parallel=data_parallel,
            ngram=speculation.ngram,
        ).export()

    def adjust(self, vllm_config: Any) -> None:
        """For what vLLM settles only as it turns the arguments into its config."""
        if self._declares_graphs:
            graphs.settle(vllm_config, keep_sizes=self._keeps_graph_sizes)
        scheduling = vllm_config.scheduler_config
        if self._speculation.ngram and scheduling.async_scheduling and not uses_runner_v2(vllm_config):
            logger.warning("On model runner V1, n-gram drafts need synchronous scheduling, so that is used")
            scheduling.async_scheduling = False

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
        if self._path:
            Path(self._path).unlink(missing_ok=True)

    def _graph_depths(self, depths: tuple[int, ...]) -> tuple[int, ...]:
        speculation = self._speculation
        if speculation.ngram is not None and not speculation.mixes_ngram:
            return (0,)  # The worker adds the graphs for its drafts.
        usual = min(self._policy.depth or speculation.start_depth or 1, speculation.max_depth)
        if speculation.mixes_ngram:  # The worker puts a few dozen graphs in the place of most of these.
            return (usual, *(depth for depth in depths if depth != usual))
        return graphs.graph_depths(usual, speculation.max_depth)

    def _connected(self, core: asyncio.WriteTransport) -> None:
        self._cores.add(core)
        core.write(encode(self._policy))

    def _on_state(self, core: "_Core", state: GovernorState) -> None:
        if state.totals is not None:
            self._totals[core] = state.totals
            state = replace(state, totals=sum(self._totals.values(), StepTotals()))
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
            self._client._on_state(self, msgspec.json.decode(lines[-1], type=GovernorState))

    def connection_lost(self, error: Exception | None) -> None:
        self._client._cores.discard(self._transport)
