"""The `worker_cls` of an engine with Draftlane's n-gram drafter. It runs in every rank.

Model runner V1 verifies the tokens that the scheduler sends, and needs next to nothing. V2 takes only their
number from there. With synchronous scheduling it is given the tokens, and else `RunnerDrafter` makes them.
"""

import copy
from typing import TYPE_CHECKING, Any

import torch
from vllm.platforms import current_platform
from vllm.v1.outputs import DraftTokenIds

from draftlane.engines.vllm.core.ipc import GovernorSettings
from draftlane.engines.vllm.ngram.hooks import after, write_drafts
from draftlane.engines.vllm.plan import capabilities

if current_platform.is_cpu():
    from vllm.v1.worker.cpu_worker import CPUWorker as Worker
else:
    from vllm.v1.worker.gpu_worker import Worker

if TYPE_CHECKING:
    from draftlane.engines.vllm.ngram.runner import RunnerDrafter


class NgramWorker(Worker):  # type: ignore[misc]
    _drafter: "RunnerDrafter | None" = None
    _takes_schedulers_drafts = False
    _chains: tuple[list[str], Any] | None = None

    def init_device(self) -> None:
        super().init_device()
        self._settings = GovernorSettings.from_environment()
        runner, method = self.model_runner, self.vllm_config.speculative_config.method
        if not capabilities.uses_runner_v2(self.vllm_config):
            if method == "ngram":  # vLLM's own search would scan every request's text, for nothing.
                runner.drafter.propose = lambda depth, sampled, *_, **__: [[] for _ in sampled]
            return
        from draftlane.engines.vllm.ngram import graphs

        if method == "ngram":
            filler = runner.speculator.drafts
            runner.speculator.propose = lambda input_batch, *_, **__: filler[: input_batch.num_reqs]
        elif method in capabilities.installed().fixed_width_methods:
            _narrow_speculator(runner, max(self._settings.depths))
        if method != "ngram" and self.scheduler_config.async_scheduling:
            _ask_for_confidences(runner.speculator)
        if not current_platform.is_cpu():
            usual_depth = 0 if method == "ngram" else self._settings.start_depth
            after(runner, "initialize_kv_cache", lambda *_: graphs.plan(runner, usual_depth))
            after(runner, "prepare_inputs", graphs.keep_captured_bound)

    def compile_or_warm_up_model(self) -> Any:
        """Drafting begins after this. The warm-up must run vLLM's own shapes, and teach nothing."""
        times, runner = super().compile_or_warm_up_model(), self.model_runner
        if not capabilities.uses_runner_v2(self.vllm_config):
            return times
        if self.scheduler_config.async_scheduling:
            # Not before now: vLLM's CPU worker crashes at start if numba was imported ahead of it.
            from draftlane.engines.vllm.ngram import graphs
            from draftlane.engines.vllm.ngram.runner import RunnerDrafter

            assert self._settings.ngram
            self._drafter = RunnerDrafter(
                runner, self._settings.ngram, can_cut=graphs.takes_unequal_drafts(runner)
            )
        else:
            self._takes_schedulers_drafts = True
            if self.vllm_config.speculative_config.method != "ngram":
                after(runner.speculator, "propose", self._keep_chains)
        return times

    def execute_model(self, scheduler_output: Any) -> Any:
        if self._drafter:
            scheduler_output = self._drafter.begin(scheduler_output)
        elif self._takes_schedulers_drafts:
            write_drafts(self.model_runner, scheduler_output.scheduled_spec_decode_tokens)
        return super().execute_model(scheduler_output)

    def sample_tokens(self, grammar_output: Any) -> Any:
        output = super().sample_tokens(grammar_output)
        return self._drafter.finish(output) if self._drafter and output else output

    def take_draft_token_ids(self) -> Any:
        if self._drafter and (drafts := self._drafter.verified_drafts()):
            return drafts
        if self._chains:  # The runner would send placeholders.
            request_ids, chains = self._chains
            return DraftTokenIds(
                request_ids, [[token for token in row if token >= 0] for row in chains.tolist()]
            )
        return super().take_draft_token_ids()

    def shutdown(self) -> None:
        if self._drafter:
            self._drafter.close()
        super().shutdown()

    def _keep_chains(self, chains: Any, batch: Any = None, *_: Any) -> None:
        if batch:  # A dummy run passes keywords.
            self._chains = batch.req_ids, chains


def _narrow_speculator(runner: Any, depth: int) -> None:
    """The runner is built for the longest n-gram draft. The model drafter must keep its own depth."""
    from vllm.v1.worker.gpu.spec_decode import init_speculator

    config = copy.copy(runner.vllm_config)
    config.speculative_config = copy.copy(config.speculative_config)
    config.speculative_config.num_speculative_tokens = depth
    runner.speculator = init_speculator(config, runner.device, runner.req_states)
    propose, padding = runner.speculator.propose, (0, runner.num_speculative_steps - depth)
    runner.speculator.propose = lambda *args, **kwargs: torch.nn.functional.pad(
        propose(*args, **kwargs), padding, value=-1
    )


def _ask_for_confidences(speculator: Any) -> None:
    """vLLM's estimator reads them off the drafter's logits. It must not learn from drafts that we changed."""
    speculator.draft_token_confidence_probs.zero_()
    speculator.use_acceptance_estimator = not speculator.use_local_argmax_reduction
    speculator.observe_verification = lambda *_: None
