"""vLLM's schedulers with the governor inside. They run in the engine core's process.

tests/engine/test_scheduler.py runs them on each release of vLLM that we support.
"""

import time
from dataclasses import replace
from typing import Any

from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler

from draftlane.engines.vllm.core.ipc import NO_DRAFTS, Channel, GovernorSettings
from draftlane.engines.vllm.core.step_shape import StepShape, step_shape
from draftlane.engines.vllm.core.traits import drafter_follows, read_traits
from draftlane.speculation.governor.base import Step
from draftlane.speculation.governor.create import create_governor
from draftlane.speculation.governor.modes import Mode, choose_mode
from draftlane.speculation.governor.plan import DraftReport
from draftlane.speculation.governor.speedup import SpeedupMeter
from draftlane.speculation.governor.timer import StepTimer

REPORT_SECONDS = 0.25


class GovernedScheduler(Scheduler):  # type: ignore[misc]
    clock = staticmethod(time.perf_counter)
    dynamic_sd_lookup: list[int] | None

    def __init__(self, **arguments: Any) -> None:
        super().__init__(**arguments)
        settings = self._settings = GovernorSettings.from_environment()
        engine = read_traits(self.vllm_config, settings)
        self._drafter_follows = drafter_follows(self.vllm_config, engine)
        self._governor = create_governor(engine, settings.depths, settings.start_depth)
        self._mode, self._reason = choose_mode(engine)
        self._operator_policy = self._depth_policy = settings.policy
        self._free_drafts = engine.free_drafts
        settling_steps = self.parallel_config.pipeline_parallel_size
        if engine.free_drafts and engine.ngram:  # A step's time depends on its own drafts alone.
            settling_steps = 0
        self._timer = StepTimer(settling_steps)
        self._meter = None
        if self.parallel_config.data_parallel_size == 1:  # Else each step lasts as long as any rank's.
            is_adaptive = self._mode in (Mode.UNIFORM, Mode.PER_REQUEST)
            self._meter = SpeedupMeter(settling_steps, is_adaptive=is_adaptive)
        self._in_flight: dict[int, tuple[StepShape, int]] = {}
        self._opted_out: set[str] = set()
        self._with_stop_strings: set[str] = set()

        self._operator_table = self.dynamic_sd_lookup if settings.operator_table else None
        self._flat_table = [self.num_spec_tokens] * (self.max_num_running_reqs + 1)
        self._padding_helps = engine.full_graphs and not (engine.free_drafts or engine.ngram)
        self._depth = self.num_spec_tokens
        # vLLM 0.35 counts all in the runner's buffer as drafted, with filler and what the governor cut.
        self._counts_only_verified = not engine.adaptive_verification

        self._reports_to_worker = settings.socket_path is not None
        self._channel = Channel(settings.socket_path)
        self._report(self.clock())

    def add_request(self, request: Any) -> None:
        super().add_request(request)
        params = request.sampling_params
        if (params.extra_args or {}).get(NO_DRAFTS):
            self._opted_out.add(request.request_id)
        if params.stop:
            self._with_stop_strings.add(request.request_id)

    def schedule(self, *args: Any, **kwargs: Any) -> Any:
        self._operator_policy = self._depth_policy = self._channel.receive() or self._operator_policy
        if self._meter:
            self._depth_policy = self._meter.policy(self._operator_policy)
        # Unless it has a table, vLLM pads a request that arrives with its KV to the ceiling, with dummy
        # drafts. That keeps the step inside a captured graph only if the others are at the ceiling too.
        pad = self._padding_helps and self._depth == self.num_spec_tokens and not self._opted_out
        self.dynamic_sd_lookup = self._operator_table or (None if pad else self._flat_table)
        return self._schedule_step(*args, **kwargs)

    def _schedule_step(self, *args: Any, **kwargs: Any) -> Any:
        """With the policy up to date."""
        return super().schedule(*args, **kwargs)

    def _update_after_schedule(self, output: Any) -> None:
        """The last moment to set the depth: the asynchronous scheduler reads it in here."""
        if output.num_scheduled_tokens:
            shape, engine_depth = step_shape(output, self._opted_out), output.num_spec_tokens_to_schedule
            self._depth = self._governor.choose(shape.load, self._depth_policy, engine_depth)
            self._in_flight[id(output)] = (shape, self._depth)
            if self._drafter_follows:
                output.num_spec_tokens_to_schedule = self._depth
        super()._update_after_schedule(output)

    def update_from_output(self, output: Any, result: Any) -> Any:
        return self._update(output, result, None)

    def _update(self, output: Any, result: Any, report: DraftReport | None) -> Any:
        now = self.clock()
        if self._counts_only_verified:
            result.num_drafted_tokens_per_req = getattr(result, "num_verified_tokens_per_req", None)
        if planned := self._in_flight.pop(id(output), None):
            self._observe(result, report, (report and report.ended_at) or now, *planned)
        unfinished = self._count_steps(output, result) if self._reports_to_worker else {}
        outputs = super().update_from_output(output, result)
        if unfinished:
            for client in outputs.values():
                for each in client.outputs:
                    each.spec_decode_metrics = unfinished.get(each.request_id, each.spec_decode_metrics)
        if now >= self._report_due or self._reported_busy != bool(self.running):
            self._report(now)
        return outputs

    def update_draft_token_ids(self, drafts: Any) -> None:
        trimmed = [draft[: self._depth] for draft in drafts.draft_token_ids]
        super().update_draft_token_ids(replace(drafts, draft_token_ids=trimmed))
        self._drop_opted_out_drafts()

    def shutdown(self) -> None:
        self._channel.close()
        super().shutdown()

    def _free_request(self, request: Any, *args: Any, **kwargs: Any) -> Any:
        self._opted_out.discard(request.request_id)
        self._with_stop_strings.discard(request.request_id)
        return super()._free_request(request, *args, **kwargs)

    def _observe(
        self, result: Any, report: DraftReport | None, now: float, shape: StepShape, depth: int
    ) -> None:
        drafted = {request_id: len(draft) for request_id, draft in shape.drafts.items()}
        verified = scheduled = sum(drafted.values())
        if report and report.lengths is not None and report.verified is not None:  # The worker has drafted.
            drafted = {request_id: length for request_id, (length, _) in report.lengths.items() if length}
            verified = report.verified
        decode_tokens = shape.decode_tokens - scheduled + verified
        timing = self._timer.lap(now, depth, decode_tokens, shape.prefill_tokens, shape.arrivals)
        step = Step(
            load=shape.load,
            depth=depth,
            seconds=timing.seconds,
            prefill_seconds=timing.prefill_seconds,
            request_ids=result.req_ids,
            sampled=result.sampled_token_ids or (),
            drafted=drafted,
            verified=verified,
            report=report,
        )
        self._governor.observe(step)
        if self._meter and shape.decode_tokens:
            accepted = sum(len(tokens) - 1 for tokens in step.sampled if tokens)
            has_drafted = step.verified > 0 or (depth > 0 and not self._free_drafts)
            has_drafted |= bool(report and report.verified is not None)  # It has waited, if in vain.
            self._meter.observe(step.load, timing, step.verified, accepted, has_drafted=has_drafted)

    def _count_steps(self, output: Any, result: Any) -> dict[str, Any]:
        """Adds the steps without a draft to each request's metrics, as vLLM counts only the others.

        Returns the metrics that must travel with every output: it is the frontend that finds a stop string,
        so the core cannot know which output will be the last.
        """
        drafts = output.scheduled_spec_decode_tokens
        if len(drafts) < len(result.req_ids):
            for request_id, tokens in zip(result.req_ids, result.sampled_token_ids or (), strict=False):
                if tokens and request_id not in drafts:
                    request = self.requests.get(request_id)
                    if request is not None and request.num_output_tokens:
                        request.spec_decode_metrics.histogram[0] += 1
        for new in output.scheduled_new_reqs:
            # vLLM is about to count a padded arrival, whose drafts are dummies, as a decode step.
            if new.req_id in drafts and (request := self.requests.get(new.req_id)):
                request.spec_decode_metrics.histogram[0] -= 1
                request.spec_decode_metrics.num_draft_tokens -= len(drafts[new.req_id])
        return {each: self.requests[each].spec_decode_metrics for each in self._with_stop_strings}

    def _hand_out_placeholders(self, output: Any, width: int) -> None:
        """Requests share one list, so it is replaced and never edited."""
        placeholders = [-1] * width
        for request in map(self.requests.get, output.num_scheduled_tokens):
            if not request.is_prefill_chunk:
                request.spec_token_ids = placeholders

    def _drop_opted_out_drafts(self) -> None:
        for request_id in self._opted_out:
            self.requests[request_id].spec_token_ids = []

    def _report(self, now: float) -> None:
        self._report_due, self._reported_busy = now + REPORT_SECONDS, bool(self.running)
        state = replace(self._governor.state(), totals=self._meter.totals if self._meter else None)
        self._channel.send(replace(state, mode=self._mode, reason=self._reason, batch_size=len(self.running)))


class GovernedAsyncScheduler(GovernedScheduler, AsyncScheduler):  # type: ignore[misc]
    """Sees no drafts. It decides how many will be verified by the placeholders that it hands out."""

    def _update_after_schedule(self, output: Any) -> None:
        super()._update_after_schedule(output)
        if self._depth < output.num_spec_tokens_to_schedule:
            self._hand_out_placeholders(output, self._depth)
        self._drop_opted_out_drafts()
