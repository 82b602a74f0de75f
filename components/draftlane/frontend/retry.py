"""Which failures get another try, and where. Pure.

Until its first byte, a request can start again in any lane. After that, only its stream can go on, in the
same lane. Dynamo's migration tries that first, and at once.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from draftlane.cluster.messages import CONTEXT_EXCEEDED, QUEUE_FULL, Json, Lane
from draftlane.frontend.http.errors import ApiError

ROUND_PAUSES = (0.25, 0.75, 1.5, 2.5)
"""In seconds, before all lanes are tried again. Together they outlast the eviction of a dead worker."""
REGISTERING_PAUSES = (2.5,) * 6
"""Further ones, for a model whose worker is alive but cannot be reached, as while it registers again."""
RESUME_PAUSES = (0.5, 2.0)
"""Before a stream goes on. Dynamo's migration gives up if the prefill worker dies under its attempt."""
MAX_CRASHES = 3
"""A request that was in this many engines as they died is taken for the cause, and gets no other."""

TOO_LONG = "context_length_exceeded"
"""The code of an error after which a lane with a longer context is tried."""
BUSY = "queue_full"
"""The code of an error after which the other lanes are tried once. The operator wants it to come quickly."""


class WorkerLost(ApiError):
    def __init__(self) -> None:
        message = "The worker was lost, and the answer could not move to another. Send the request again."
        super().__init__(502, message)


def crashes_engines() -> ApiError:
    """It is no 500, because clients send those again."""
    message = f"{MAX_CRASHES} engines died while they ran this request, so it is not tried again."
    return ApiError(400, f"{message} Their workers' logs have the cause.", code="engine_crashed")


def no_worker() -> ApiError:
    """The registry knew the model, so its last worker has only just left."""
    return ApiError(503, "No worker of this model is ready. Try again shortly.")


def refused(message: str) -> ApiError:
    """By a worker. Dynamo passes on only an error's text."""
    if message == QUEUE_FULL:
        return ApiError(503, message, code=BUSY)
    return ApiError(400, message, code=TOO_LONG if message.startswith(CONTEXT_EXCEEDED) else None)


@dataclass(frozen=True)
class Retry:
    lanes: Sequence[Lane] = ()
    """Without any, the router is asked again."""
    pause: float = 0.0
    cause: str = ""


class Retries:
    """Of one request. Each method raises the error that it is given, unless another try is worth making."""

    def __init__(self) -> None:
        self._rounds = 0

    def after_failure(self, error: ApiError, lane: Lane, others: Sequence[Lane], has_worker: bool) -> Retry:
        """`has_worker`: some worker of the model is alive, as while it registers again."""
        if error.code == TOO_LONG:
            if longer := [other for other in others if other.context_length > lane.context_length]:
                return Retry(longer, cause=f"the request is too long for {lane.name}")
        elif _is_fleet_fault(error) and others:
            return Retry(others, cause=f"no answer from {lane.name}")
        return self.without_lanes(error, has_worker)

    def without_lanes(self, error: ApiError, has_worker: bool) -> Retry:
        pauses: Sequence[float] = ROUND_PAUSES
        if error.status == 503:
            pauses = ROUND_PAUSES + REGISTERING_PAUSES if has_worker and error.code != BUSY else ()
        if not _is_fleet_fault(error) or self._rounds >= len(pauses):
            raise error
        self._rounds += 1
        return Retry(pause=pauses[self._rounds - 1])


def _is_fleet_fault(error: ApiError) -> bool:
    return error.status >= 500 and error.status != 501


def resume_pauses(request: Json) -> Sequence[float]:
    """Several choices cannot go on, because a request has one prompt."""
    return () if (request["sampling_options"].get("n") or 1) > 1 else RESUME_PAUSES


def resumed(request: Json, answer: Sequence[int]) -> Json:
    """Restates a token request to go on where its answer broke off, as Dynamo's migration does."""
    stops = dict(request["stop_conditions"])
    stops["max_tokens"] = max(stops["max_tokens"] - len(answer), 0)
    return {**request, "token_ids": [*request["token_ids"], *answer], "stop_conditions": stops}
