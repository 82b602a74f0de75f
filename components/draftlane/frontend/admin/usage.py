"""Counts the requests that this process has answered: usage by key name, errors and vLLM's HTTP families."""

from prometheus_client import CollectorRegistry, Counter, Histogram, disable_created_metrics, generate_latest

from draftlane.frontend.http.errors import ApiError
from draftlane.frontend.http.exchange import Exchange

_USAGE = {
    "requests": "Requests that were given a lane",
    "prompt_tokens": "Their prompt tokens",
    "cached_prompt_tokens": "Those of their prompt tokens that were found in the cache",
    "completion_tokens": "The tokens generated for them",
}
_LABELS = ["key_name", "model_name", "adapter"]
_METHODS = ("GET", "HEAD", "POST", "PATCH", "OPTIONS")
_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)


class UsageMetrics:
    def __init__(self) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self._registry = registry = CollectorRegistry()
        self._usage = {
            name: Counter(f"draftlane_usage_{name}", meaning, _LABELS, registry=registry)
            for name, meaning in _USAGE.items()
        }
        self._errors = Counter(
            "draftlane_request_errors",
            "Requests that the frontend refused or failed",
            ["status"],
            registry=registry,
        )
        for status in (429, 500, 502, 503):  # A rate needs the zero.
            self._errors.labels(status)
        self._refusals = Counter(
            "draftlane_refused_requests", "Requests that got a 429", ["key_name", "limit"], registry=registry
        )
        self._refusals.labels("", "max_requests")
        self._waits = Histogram(
            "draftlane_queue_seconds",
            "A request's wait in the frontend's queue",
            ["key_name", "model_name"],
            buckets=(*_SECONDS, 300),
            registry=registry,
        )
        self._requests = Counter(
            "http_requests", "Requests answered", ["handler", "method", "status"], registry=registry
        )
        self._seconds = Histogram(
            "http_request_duration_seconds",
            "From a request's headers to the end of its answer",
            ["handler", "method"],
            buckets=_SECONDS,
            registry=registry,
        )

    def count_error(self, error: ApiError, team: str) -> None:
        self._errors.labels(error.status).inc()
        if error.status == 429:
            self._refusals.labels(team, error.code).inc()

    def observe(self, exchange: Exchange, route: str | None) -> None:
        """No label takes a value that the client made up: `route` is None for a path that we lack."""
        record = exchange.record
        labels = (route or "none", exchange.method if exchange.method in _METHODS else "other")
        self._requests.labels(*labels, f"{exchange.status // 100}xx").inc()
        self._seconds.labels(*labels).observe(record.age_seconds)
        if record.model is not None:
            self._waits.labels(record.key_name or "", record.model).observe(record.waited_seconds)
            amounts = (1, record.prompt_tokens, record.cached_prompt_tokens, record.completion_tokens)
            for counter, amount in zip(self._usage.values(), amounts, strict=True):
                counter.labels(record.key_name or "", record.model, record.adapter or "").inc(amount)

    def render(self) -> bytes:
        return generate_latest(self._registry)
