"""Times one request for the worker's `RequestStats`, on any engine. Pure: the caller has the clock."""

from dataclasses import dataclass

from draftlane.cluster.request_stats import RequestStats
from draftlane.engines.base import EngineOutput, EngineRequest

_VLLM_REASONS = {
    "stop": "stop",
    "eos": "stop",
    "repetition": "stop",
    "length": "length",
    "cancelled": "abort",
}


@dataclass(slots=True)
class _Choice:
    first_token_at: float
    last_token_at: float
    tokens: int


class RequestMeter:
    """A split request counts once, on its decode worker, whose times include those of the remote prefill."""

    def __init__(self, stats: RequestStats, request: EngineRequest, now: float) -> None:
        self._stats, self._request = stats, request
        self._arrived_at = now - request.remote_prefill_seconds
        self._choices: dict[int, _Choice] = {}
        self._unfinished: int = request.sampling.get("n", 1)

    def on_output(self, output: EngineOutput, now: float) -> None:
        if self._request.keep_kv:
            return
        if output.tokens and not self._choices:
            self._stats.prefills["local" if self._request.handoff is None else "remote"] += 1
        choice = self._choices.get(output.index)
        if output.tokens and choice is None:
            choice = self._choices[output.index] = _Choice(now, now, len(output.tokens))
            self._stats.observe("time_to_first_token_seconds", now - self._arrived_at)
        elif output.tokens and choice is not None:
            step_seconds = (now - choice.last_token_at) / output.steps
            self._stats.observe("inter_token_latency_seconds", step_seconds, output.steps)
            choice.last_token_at = now
            choice.tokens += len(output.tokens)
        if output.finish_reason is not None:
            self._unfinished -= 1
            reason = _VLLM_REASONS.get(output.finish_reason, "error")
            self._stats.finished[reason] += 1
            if choice is not None and reason in ("stop", "length"):
                self._observe_choice(choice, output)

    def close(self) -> None:
        """Counts the choices that were cut short. A request that the engine refused has none."""
        if self._choices:
            self._stats.finished["abort"] += self._unfinished

    def _observe_choice(self, choice: _Choice, last: EngineOutput) -> None:
        observe, request = self._stats.observe, self._request
        seconds = choice.last_token_at - self._arrived_at
        decode_seconds = choice.last_token_at - choice.first_token_at
        observe("e2e_request_latency_seconds", seconds)
        observe("request_decode_time_seconds", decode_seconds)
        observe("request_time_per_output_token_seconds", decode_seconds / max(choice.tokens - 1, 1))
        if last.queue_seconds is not None:
            observe("request_queue_time_seconds", last.queue_seconds)
            observe("request_inference_time_seconds", seconds - last.queue_seconds)
            observe("request_prefill_time_seconds", seconds - last.queue_seconds - decode_seconds)
        reused = max(last.cached_prompt_tokens, last.transferred_tokens)
        observe("request_prompt_tokens", len(request.prompt))
        observe("request_prefill_kv_computed_tokens", max(len(request.prompt) - reused, 0))
        observe("request_generation_tokens", choice.tokens)
        observe("request_params_max_tokens", request.sampling["max_tokens"])
        if not self._unfinished:
            observe("request_max_num_generation_tokens", max(each.tokens for each in self._choices.values()))
