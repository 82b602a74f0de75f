"""Drafts between two overlapping steps of model runner V2. It runs in every rank, and the first one drafts.

The scheduler has given each request placeholders. A step begins while the last one still runs, waits for
its tokens as late as it can, and puts drafts in their place. Learning comes after the launch.
"""

import copy
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from vllm.distributed import get_tp_group
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.outputs import AsyncModelRunnerOutput, DraftTokenIds
from vllm.v1.worker.gpu.model_states.default import DefaultModelState

from draftlane.engines.vllm.ngram.create import create_drafter
from draftlane.engines.vllm.ngram.hooks import after, write_drafts
from draftlane.engines.vllm.ngram.order import Order, ReportedOutput
from draftlane.speculation.governor.plan import DraftReport, Fit, Plan
from draftlane.speculation.methods import NgramConfig
from draftlane.speculation.ngram.drafter import Drafts, NgramDrafter
from draftlane.speculation.ngram.sampled import Sampled


@dataclass
class _Launched:
    """A step on the device."""

    rows: dict[str, int]
    """Of its batch, by request."""
    report: DraftReport
    sampled: Sampled | None = None
    """Host memory that copies are on their way to. Only the first rank has it."""
    copied: Any = None
    """The event that follows those copies."""


class RunnerDrafter:
    clock = staticmethod(time.perf_counter)

    def __init__(self, runner: Any, config: NgramConfig, *, can_cut: bool) -> None:
        self._runner, self._can_cut, self._ranks = runner, can_cut, get_tp_group()
        self._drafter: NgramDrafter | None = None
        if self._ranks.is_first_rank:
            self._drafter = create_drafter(config, runner.num_speculative_steps, runner.model_config)
        self._order = Order(Plan(Fit.OWN, 0), [], [])
        self._report = DraftReport()
        self._last: _Launched | None = None
        self._drafts: Callable[[], dict[str, list[int]]] | None = None
        """Gives what the step verifies, unless the step is the engine's own."""
        self._began, self._awaits_inputs, self._is_late = 0.0, False, False
        self._chain_depth = 0
        # Other kinds of model may have read the step's tokens by the time that attention is prepared.
        self._may_draft_late = type(runner.model_state) is DefaultModelState
        after(runner.model_state, "prepare_attn", self._on_inputs_ready)
        after(runner, "sample", self._on_sampled)
        after(runner.speculator, "propose", self._on_proposed)

    def begin(self, step: Any) -> Any:
        """Takes a `SchedulerOutput`, and returns the one that the runner is to execute."""
        self._order, self._report, self._drafts = step.draftlane, DraftReport(can_cut=self._can_cut), None
        if self._drafter:
            self._drafter.add_all(self._order.added)
        if not step.total_num_scheduled_tokens:
            self._catch_up(None)
            return step
        fit, offered = self._order.plan.fit, step.scheduled_spec_decode_tokens
        self._is_late = fit is Fit.PADDED and self._may_draft_late and self._is_uniform(step)
        if offered and fit is not Fit.OWN and not self._is_late:
            step = self._draft_early(step)
        self._chain_depth = 0 if getattr(step, "skip_drafts", False) else step.num_spec_tokens_to_schedule
        self._began, self._awaits_inputs = self.clock(), True
        return step

    def finish(self, output: Any) -> Any:
        """Takes the output of `sample_tokens`, once all of the step has been launched."""
        launched = _Launched({name: row for row, name in enumerate(self._request_ids)}, self._report)
        if self._drafter:
            launched.sampled = self._copy_to_host()
            # Sleeping would add to the device's wait, which the engine's own steps do not have.
            launched.copied = torch.Event(blocking=self._drafts is None)
            launched.copied.record()
        self._catch_up(launched)
        return _Reporting(output, self._report, self.clock)

    def close(self) -> None:
        if self._drafter:
            self._drafter.close()

    def verified_drafts(self) -> Any:
        """From which the scheduler makes the masks of grammars. None if the runner's own are verified."""
        if self._drafts is None:
            return None
        drafts = self._drafts()
        return DraftTokenIds(list(drafts), [list(tokens) for tokens in drafts.values()])

    def _is_uniform(self, step: Any) -> bool:
        """Every request of the step was in the last one, and now has the plan's width."""
        offered, width = step.scheduled_spec_decode_tokens, self._order.plan.width
        return (
            self._last is not None
            and len(offered) == len(step.num_scheduled_tokens)
            and set(step.num_scheduled_tokens.values()) == {1 + width}
            and offered.keys() <= self._last.rows.keys()
            and not step.scheduled_new_reqs
        )

    def _draft_early(self, step: Any) -> Any:
        """Before the inputs are prepared, so that each request can be cut to its own draft."""
        offered = step.scheduled_spec_decode_tokens
        drafts = self._ranks.broadcast_object(self._drafts_for(offered) if self._drafter else None)
        self._drafts = lambda: drafts
        verified = {request_id: tokens for request_id, tokens in drafts.items() if tokens}
        write_drafts(self._runner, verified)

        step = copy.copy(step)  # The scheduler keeps its own, and takes what was cut for rejected.
        step.scheduled_spec_decode_tokens = verified
        step.num_scheduled_tokens = counts = dict(step.num_scheduled_tokens)
        for request_id, tokens in drafts.items():
            counts[request_id] += len(tokens) - len(offered[request_id])
        step.total_num_scheduled_tokens = sum(counts.values())
        self._report.verified = sum(map(len, verified.values()))
        self._report.drafting_seconds = self._report.idle_seconds = self._waited_for()
        return step

    def _drafts_for(self, offered: dict[str, list[int]]) -> dict[str, list[int]]:
        """A request that sat out the last step gets no draft, or only padding."""
        rows, found = {}, None
        if self._last:
            rows, found = self._last.rows, self._propose()
        padded, lengths = (found.padded.tolist(), found.lengths.tolist()) if found else ([], [])
        drafts, counted = {}, {}
        for request_id, placeholders in offered.items():
            row, room = rows.get(request_id), len(placeholders)
            tokens, (length, from_model) = ([], (0, 0)) if row is None else (padded[row], lengths[row])
            counted[request_id] = length, _ = min(length, room), min(from_model, room)
            drafts[request_id] = tokens[:length] if self._can_cut else (tokens + [0] * room)[:room]
        self._report.lengths = counted
        return drafts

    def _on_inputs_ready(self, _: Any, batch: Any, *__: Any) -> None:
        if not self._awaits_inputs:  # A model drafter prepares its attention in the same way.
            return
        self._awaits_inputs = False
        self._report.preparing_seconds = self.clock() - self._began
        if self._is_late:
            self._draft_late(batch)
        elif self._drafts:
            self._report.idle_seconds += self._report.preparing_seconds

    def _draft_late(self, batch: Any) -> None:
        """All is ready for the forward pass but its tokens, which one copy brings."""
        tokens = self._ranks.broadcast_object(self._input_tokens(batch.req_ids) if self._drafter else None)
        async_tensor_h2d(tokens.ravel(), out=batch.input_ids[: tokens.size])
        self._report.drafting_seconds = self._report.idle_seconds = self._waited_for()
        self._report.verified = tokens.size - len(tokens)
        self._drafts = lambda: dict(zip(batch.req_ids, tokens[:, 1:].tolist(), strict=True))

    def _input_tokens(self, request_ids: list[str]) -> Any:
        """For each request, its last token and then its padded draft."""
        assert self._last and self._last.sampled
        last, width = self._last.sampled, self._order.plan.width
        rows = np.array([self._last.rows[request_id] for request_id in request_ids])
        tokens = np.empty((len(rows), 1 + width), np.int32)
        drafts = self._propose()
        tokens[:, 0] = last.tokens[rows, last.counts[rows] - 1]
        tokens[:, 1:] = drafts.padded[rows, :width]
        self._report.lengths = dict(
            zip(request_ids, drafts.lengths[rows].clip(max=width).tolist(), strict=True)
        )
        return tokens

    def _propose(self) -> Drafts:
        assert self._drafter
        plan = self._order.plan
        self._found = self._drafter.propose_after(self._wait(), plan.price, plan.limit)
        return self._found

    def _wait(self) -> Sampled:
        assert self._last and self._last.sampled
        self._last.copied.synchronize()
        self._woke = self.clock()
        self._last.report.ended_at = self._last.report.ended_at or self._woke
        return self._last.sampled

    def _waited_for(self) -> float:
        """How long the device has had nothing to do."""
        return self.clock() - self._woke if self._drafter and self._last else 0.0

    def _catch_up(self, launched: _Launched | None) -> None:
        """Learns from the last step. If this one is the engine's own, it drafts only for the forecast."""
        if self._drafter and self._last:
            if launched and self._order.plan.limit:
                if self._drafts is None:
                    self._propose()
                    self._report.drafting_seconds = self._waited_for()
                self._report.outlook = self._found.outlook()
            self._report.chains = self._drafter.learn(self._wait())
        if self._drafter:
            for request_id in self._order.removed:
                self._drafter.remove(request_id)
        self._last = launched

    def _on_sampled(self, result: Any, _: Any, batch: Any, *__: Any) -> None:
        self._request_ids, self._sampler_output = batch.req_ids, result[0]

    def _on_proposed(self, chains: Any, *_: Any) -> None:
        self._chains = chains

    def _copy_to_host(self) -> Sampled:
        output = self._sampler_output
        step = Sampled(self._request_ids, _to_host(output.num_sampled), _to_host(output.sampled_token_ids))
        if not self._chain_depth:
            return step
        confidences = self._runner.speculator.draft_token_confidence_probs[: len(self._request_ids)]
        return step._replace(
            chain_depth=self._chain_depth, chains=_to_host(self._chains), confidences=_to_host(confidences)
        )


def _to_host(tensor: torch.Tensor) -> Any:
    return tensor.to("cpu", non_blocking=True, copy=True).numpy()


class _Reporting(AsyncModelRunnerOutput):  # type: ignore[misc]
    def __init__(self, output: Any, report: DraftReport, clock: Callable[[], float]) -> None:
        self._output, self._report, self._clock = output, report, clock

    def get_kv_connector_output(self) -> Any:
        return self._output.get_kv_connector_output()

    def get_output(self) -> ReportedOutput:
        output = self._output.get_output()
        self._report.ended_at = self._report.ended_at or self._clock()
        return ReportedOutput.of(output, self._report)
