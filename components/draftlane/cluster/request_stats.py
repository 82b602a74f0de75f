"""How a worker's requests went, as the histograms that `vllm serve` keeps. Pure."""

from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate

# vLLM's bounds, so that a dashboard's thresholds fall on one, and a quantile can span both kinds of server.
_FIRST_TOKEN = (0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 20, 40)
_FIRST_TOKEN_SECONDS = (*_FIRST_TOKEN, 80, 160, 640, 2560)
_TOKEN_SECONDS = (
    0.01,
    0.025,
    0.05,
    0.075,
    0.1,
    0.15,
    0.2,
    0.3,
    0.4,
    0.5,
    0.75,
    1,
    2.5,
    5,
    7.5,
    10,
    20,
    40,
    80,
)
_SECONDS = (0.3, 0.5, 0.8, 1, 1.5, 2, 2.5, 5, 10, 15, 20, 30, 40, 50, 60, 120, 240, 480, 960, 1920, 7680)
_TOKENS = tuple(digit * 10**power for power in range(6) for digit in (1, 2, 5))

HISTOGRAMS: Mapping[str, tuple[Sequence[float], str]] = {
    "time_to_first_token_seconds": (_FIRST_TOKEN_SECONDS, "From reaching a worker to the first token"),
    "inter_token_latency_seconds": (_TOKEN_SECONDS, "Between two steps that gave a request tokens"),
    "request_time_per_output_token_seconds": (_TOKEN_SECONDS, "A request's decode time over its tokens"),
    "e2e_request_latency_seconds": (_SECONDS, "From reaching a worker to the last token"),
    "request_queue_time_seconds": (_SECONDS, "Until a request was first scheduled"),
    "request_inference_time_seconds": (_SECONDS, "From being scheduled to the last token"),
    "request_prefill_time_seconds": (_SECONDS, "From being scheduled to the first token"),
    "request_decode_time_seconds": (_SECONDS, "From the first token to the last"),
    "request_prompt_tokens": (_TOKENS, "A request's prompt tokens"),
    "request_prefill_kv_computed_tokens": (_TOKENS, "Those of them that were neither cached nor received"),
    "request_generation_tokens": (_TOKENS, "The tokens of a choice"),
    "request_max_num_generation_tokens": (_TOKENS, "The tokens of a request's longest choice"),
    "request_params_max_tokens": (_TOKENS, "A request's `max_tokens`"),
}
"""The bounds and meaning of each, by its name without `vllm:`. Workers send counts by place in the bounds,
so other bounds need another name."""

FINISH_REASONS = ("stop", "length", "abort", "error")


@dataclass(slots=True)
class Histogram:
    counts: dict[int, int] = field(default_factory=dict)
    """By the place of the least bound that is not below the value."""
    total: float = 0.0

    def observe(self, bounds: Sequence[float], value: float, times: int = 1) -> None:
        place = bisect_left(bounds, value)
        self.counts[place] = self.counts.get(place, 0) + times
        self.total += value * times

    def buckets(self, bounds: Sequence[float]) -> Iterator[tuple[float, int]]:
        """Each bound, and last infinity, with the number of values up to it."""
        counts = (self.counts.get(place, 0) for place in range(len(bounds) + 1))
        return zip((*bounds, float("inf")), accumulate(counts), strict=True)


@dataclass
class RequestStats:
    finished: dict[str, int] = field(default_factory=lambda: dict.fromkeys(FINISH_REASONS, 0))
    """Choices, by the reason for their end."""
    prefills: dict[str, int] = field(default_factory=lambda: {"local": 0, "remote": 0})
    """Requests, by whether a prefill worker ran the prompt."""
    histograms: dict[str, Histogram] = field(
        default_factory=lambda: {name: Histogram() for name in HISTOGRAMS}
    )

    def observe(self, name: str, value: float, times: int = 1) -> None:
        self.histograms[name].observe(HISTOGRAMS[name][0], value, times)
