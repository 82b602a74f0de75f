"""vLLM's schedulers with the governor inside. They run in the engine core's process."""

from typing import Any

from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.metrics.stats import RequestSpecDecodeMetrics

from draftlane.speculation.depth import GovernorState
from draftlane.speculation.governor.modes import Mode, depth_limit
from draftlane.worker.vllm.channel import NO_DRAFTS, Channel, GovernorSettings


def governed_scheduler(*, vllm_config: Any, **arguments: Any) -> Any:
    """The `scheduler_cls`. Only by now has vLLM decided whether it schedules asynchronously."""
    asynchronous = vllm_config.scheduler_config.async_scheduling
    scheduler = GovernedAsyncScheduler if asynchronous else GovernedScheduler
    return scheduler(vllm_config=vllm_config, **arguments)


class GovernedScheduler(Scheduler):  # type: ignore[misc]
    def __init__(self, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._settings = GovernorSettings.from_environment()
        self._policy = self._settings.policy
        self._channel = Channel(self._settings.socket_path)
        self.dynamic_sd_lookup = [self.num_spec_tokens] * (self.max_num_running_reqs + 1)
        reason = "The depth is the recipe's."
        self._channel.send(
            GovernorState(Mode.FIXED, reason, self._settings.start_depth, self.num_spec_tokens)
        )

    def schedule(self, *args: Any, **kwargs: Any) -> Any:
        self._policy = self._channel.receive() or self._policy
        depth = depth_limit(self._policy, self.num_spec_tokens)
        if self._policy.depth is None:
            depth = min(depth, self._settings.start_depth)
        for request in self.running:
            opted_out = (request.sampling_params.extra_args or {}).get(NO_DRAFTS)
            request.spec_token_ids = request.spec_token_ids[: 0 if opted_out else depth]
        return super().schedule(*args, **kwargs)

    def update_from_output(self, scheduler_output: Any, model_runner_output: Any) -> Any:
        drafts = scheduler_output.scheduled_spec_decode_tokens
        metrics: dict[str, RequestSpecDecodeMetrics] = {}
        sampled = zip(model_runner_output.req_ids, model_runner_output.sampled_token_ids or (), strict=False)
        for request_id, tokens in sampled:
            if tokens and (request := self.requests.get(request_id)):
                metrics[request_id] = request.spec_decode_metrics
                if request.num_output_tokens and request_id not in drafts:
                    request.spec_decode_metrics.observe(0, 0)
        outputs = super().update_from_output(scheduler_output, model_runner_output)
        for client in outputs.values():
            for output in client.outputs:
                output.spec_decode_metrics = metrics.get(output.request_id)
        return outputs


class GovernedAsyncScheduler(GovernedScheduler, AsyncScheduler):  # type: ignore[misc]
    pass
