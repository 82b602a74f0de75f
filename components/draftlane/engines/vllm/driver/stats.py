"""Keeps running totals from the statistics that vLLM hands out after each step."""

from typing import Any

from draftlane.cluster.messages import EngineStats
from draftlane.engines.vllm.driver.pacing import Pacer
from draftlane.engines.vllm.ngram import counts
from draftlane.speculation.depth import GovernorState
from draftlane.speculation.stats import SpecDecodeStats


class StatLogger:
    """A vLLM stat logger. One instance serves all data-parallel ranks."""

    def __init__(self) -> None:
        self.pacer = Pacer(self._steps_taken)
        self._latest: dict[int, Any] = {}
        self.records = 0
        self.reset()

    def reset(self) -> None:
        self._prompt_tokens = self._cached_prompt_tokens = self._generated_tokens = 0
        self._transferred_prompt_tokens = self._steps = self._drafts = self._preemptions = 0
        self._drafting = SpecDecodeStats()

    def _steps_taken(self) -> int:
        """How many the mean data-parallel rank has taken."""
        return self.records // max(len(self._latest), 1)

    def record(self, scheduler_stats: Any, iteration_stats: Any, engine_idx: int = 0, **_: Any) -> None:
        self.records += 1
        for stats in (iteration_stats, scheduler_stats):  # vLLM 0.35 moved the count to the second.
            self._preemptions += getattr(stats, "num_preempted_reqs", 0)
        if iteration_stats is not None:
            for finished in iteration_stats.finished_requests:
                self.pacer.on_finished(finished.request_id)
            self._prompt_tokens += iteration_stats.prompt_token_stats.total
            self._cached_prompt_tokens += iteration_stats.prompt_token_stats.local_cache_hit
            self._transferred_prompt_tokens += iteration_stats.prompt_token_stats.external_kv_transfer
            self._generated_tokens += iteration_stats.num_generation_tokens
            self._steps += len(iteration_stats.inter_token_latencies_iter)  # One for each decoding request.
        if scheduler_stats is not None:
            self._latest[engine_idx] = scheduler_stats
            if (drafts := scheduler_stats.spec_decoding_stats) is not None:
                self._drafts += drafts.num_drafts
                accepted_at = tuple(drafts.num_accepted_tokens_per_pos)
                self._drafting += SpecDecodeStats(
                    0, drafts.num_draft_tokens, accepted_at, *counts.of_step(drafts)
                )

    def log_engine_initialized(self) -> None:
        """vLLM calls this and `log`. There is nothing to print."""

    log = log_engine_initialized

    def stats(self, governor: GovernorState | None) -> EngineStats:
        ranks = self._latest.values()
        return EngineStats(
            running=sum(rank.num_running_reqs for rank in ranks),
            waiting=sum(rank.num_waiting_reqs + rank.num_skipped_waiting_reqs for rank in ranks),
            kv_usage=sum(rank.kv_cache_usage for rank in ranks) / max(len(ranks), 1),
            prompt_tokens=self._prompt_tokens,
            cached_prompt_tokens=self._cached_prompt_tokens,
            transferred_prompt_tokens=self._transferred_prompt_tokens,
            generated_tokens=self._generated_tokens,
            drafts=self._drafts,
            spec_decode=self._drafting + SpecDecodeStats(steps=self._steps),
            governor=governor,
            preemptions=self._preemptions,
        )
