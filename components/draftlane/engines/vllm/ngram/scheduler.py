"""The governed schedulers where the n-gram drafter runs. Both follow one `DraftPlanner`."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from vllm.v1.core.sched.async_scheduler import AsyncScheduler

from draftlane.engines.vllm.core.ipc import MEMORY_TENANT, PREDICTION
from draftlane.engines.vllm.core.scheduler import GovernedScheduler
from draftlane.engines.vllm.ngram import counts
from draftlane.engines.vllm.ngram.order import Order
from draftlane.speculation.governor.plan import NOT_TEXT, DraftReport, DraftRequest, Fit, Plan
from draftlane.speculation.governor.planner import DraftPlanner
from draftlane.speculation.governor.roster import Roster
from draftlane.speculation.ngram.sampled import Sampled


class _PlannedScheduler(GovernedScheduler):
    _governor: DraftPlanner

    def __init__(self, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._roster = Roster()

    def _roster_changes(self, output: Any) -> tuple[list[DraftRequest], list[str]]:
        for new in output.scheduled_new_reqs:
            if new.req_id not in self._opted_out:
                self._roster.arrive(new.req_id)
        joining, gone = self._roster.changes(is_resting=self._governor.is_resting)
        return [self._draft_request(self.requests[request_id]) for request_id in joining], gone

    def _draft_request(self, request: Any) -> DraftRequest:
        if self._reports_to_worker:
            extra = request.sampling_params.extra_args or {}
            tenant, prediction = extra.get(MEMORY_TENANT), extra.get(PREDICTION, ())
        else:  # Under plain `vllm serve`, a client writes `extra_args` itself.
            tenant, prediction = request.cache_salt or "", ()
        adapter = request.lora_request.name if request.lora_request else None
        return DraftRequest(
            id=request.request_id,
            max_tokens=request.max_tokens - request.num_output_tokens,
            prompt=_text(request),
            tenant=None if tenant is None else json.dumps([adapter, tenant]),
            prediction=prediction,
            resumed=request.num_output_tokens,
        )

    def _free_request(self, request: Any, *args: Any, **kwargs: Any) -> Any:
        self._roster.leave(request.request_id)
        return super()._free_request(request, *args, **kwargs)

    def _update_with_report(self, output: Any, result: Any, report: DraftReport | None) -> Any:
        """`update_from_output`, which also counts the tokens that the model drafter did not supply."""
        ours = []
        if report and report.lengths and self._reports_to_worker:
            for request_id, sampled in zip(result.req_ids, result.sampled_token_ids or (), strict=False):
                length, from_model = report.lengths.get(request_id, (0, 0))
                if (length or len(sampled) > 1) and (request := self.requests.get(request_id)):
                    metrics = request.spec_decode_metrics
                    ours.append((metrics, metrics.num_draft_tokens, len(sampled) - 1, from_model))
        outputs = self._update(output, result, report)

        all_drafted = all_accepted = 0
        for metrics, drafted_before, accepted, from_model in ours:
            # vLLM counts nothing for a request that was aborted or preempted meanwhile.
            drafted = metrics.num_draft_tokens - drafted_before - from_model
            if drafted > 0:
                accepted = max(accepted - from_model, 0)
                counts.count_for_request(metrics, drafted, accepted)
                all_drafted, all_accepted = all_drafted + drafted, all_accepted + accepted
        if all_drafted and (step_stats := _step_stats(outputs)):
            counts.count_for_step(step_stats, all_drafted, all_accepted)
        return outputs


class NgramScheduler(_PlannedScheduler):
    """Sees each step's tokens and the model's chains before it schedules the next, so it drafts here."""

    def __init__(self, **arguments: Any) -> None:
        super().__init__(**arguments)
        # Not before now: vLLM's CPU worker crashes at start if numba was imported ahead of it.
        from draftlane.engines.vllm.ngram.create import create_drafter

        assert self._settings.ngram
        self._drafter = create_drafter(
            self._settings.ngram, self.num_spec_tokens, self.vllm_config.model_config
        )
        self._unlearnt: tuple[Sequence[str], Sequence[Sequence[int]]] = ((), ())
        self._chains: Mapping[str, list[int]] = {}
        self._draft_report = DraftReport()
        grammars = self.structured_output_manager
        # vLLM 0.35 renamed it.
        self._cut_to_grammar = getattr(grammars, "trim_spec_tokens", None) or grammars.validate_tokens

    def _schedule_step(self, *args: Any, **kwargs: Any) -> Any:
        (request_ids, sampled), self._unlearnt = self._unlearnt, ((), ())
        chains = [self._chains.get(request_id, ()) for request_id in request_ids] if self._chains else ()
        report = self._draft_report = DraftReport()
        report.chains = self._drafter.learn(Sampled.of(request_ids, sampled, chains))
        plan = self._governor.plan(self._depth_policy)
        if plan.fit is Fit.OWN:
            for request in self.running:
                del request.spec_token_ids[plan.width :]
        if plan.limit:
            self._draft(plan, report)

        output = super()._schedule_step(*args, **kwargs)
        added, removed = self._roster_changes(output)
        for request_id in removed:
            self._drafter.remove(request_id)
        self._drafter.add_all(added)
        return output

    def _draft(self, plan: Plan, report: DraftReport) -> None:
        began = self.clock()
        requests = [
            each for each in self.running if not each.is_prefill_chunk and each.request_id in self._roster
        ]
        limit = plan.limit if plan.fit is Fit.OWN else plan.width
        drafts = self._drafter.propose([each.request_id for each in requests], plan.price, limit)
        if plan.entry and drafts.gain(plan.price) < plan.entry:
            drafts.lengths[:] = drafts.survival[:] = 0
        if plan.fit is not Fit.OWN:
            for request, tokens in zip(requests, drafts.tokens, strict=True):
                request.spec_token_ids = self._cut_to_grammar(request, tokens)
            report.lengths = dict(
                zip((each.request_id for each in requests), drafts.lengths.tolist(), strict=True)
            )
        report.outlook = drafts.outlook()
        report.drafting_seconds = report.idle_seconds = self.clock() - began

    def update_from_output(self, output: Any, result: Any) -> Any:
        if result.sampled_token_ids:
            self._unlearnt, self._chains = (result.req_ids, result.sampled_token_ids), {}
        return self._update_with_report(output, result, self._draft_report)

    def update_draft_token_ids(self, drafts: Any) -> None:
        if self._depth:
            chains = (chain[: self._depth] for chain in drafts.draft_token_ids)
            self._chains = dict(zip(drafts.req_ids, chains, strict=True))
        super().update_draft_token_ids(drafts)

    def shutdown(self) -> None:
        self._drafter.close()
        super().shutdown()


class NgramAsyncScheduler(_PlannedScheduler, AsyncScheduler):  # type: ignore[misc]
    """Schedules a step before the last one's tokens exist, so it leaves placeholders for the worker."""

    def __init__(self, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._plan = Plan(Fit.OWN, 0)
        """For the placeholders that the requests hold."""

    def _update_after_schedule(self, output: Any) -> None:
        output.draftlane = Order(self._plan, *self._roster_changes(output))
        super()._update_after_schedule(output)
        if not output.num_scheduled_tokens:
            return
        self._plan = self._governor.plan(self._depth_policy)
        if self._plan.width != output.num_spec_tokens_to_schedule:
            self._hand_out_placeholders(output, self._plan.width)
        self._drop_opted_out_drafts()

    def update_from_output(self, output: Any, result: Any) -> Any:
        report = getattr(result, "report", None)
        if report and report.lengths is not None:
            # Padding that happens to be right is accepted like any draft.
            result.num_verified_tokens_per_req = [
                max(report.lengths.get(request_id, (0,))[0], len(sampled) - 1)
                for request_id, sampled in zip(result.req_ids, result.sampled_token_ids, strict=True)
            ]
        return self._update_with_report(output, result, report)


def _step_stats(outputs: dict[int, Any]) -> Any:
    """The step's `SpecDecodingStats`, which go to one client only. None if vLLM keeps no statistics."""
    for client in outputs.values():
        if client.scheduler_stats is not None:
            return client.scheduler_stats.spec_decoding_stats
    return None


def _text(request: Any) -> list[int]:
    """An image's tokens only hold its place. No answer has them, and the vocabulary may not."""
    if request.prompt_token_ids and not (request.num_output_tokens or request.mm_features):
        return request.prompt_token_ids  # type: ignore[no-any-return]
    text: list[int] = request.all_token_ids[:]
    for place in (feature.mm_position for feature in request.mm_features):
        text[place.offset : place.offset + place.length] = [NOT_TEXT] * place.length
    return text
