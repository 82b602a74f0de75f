"""Waits until the frontend shows what a script has promised. Loading a model has no time limit."""

import os
import time
from collections.abc import Callable
from contextlib import suppress
from http.client import HTTPException
from typing import Any
from uuid import uuid4

from probes.basics import fail, fetch, say

_PATIENCE_SECONDS = 60
"""For what should take a moment, once both workers are up."""
_FIRST_REQUEST_SECONDS = 600
"""It may compile kernels."""


def listening(url: str) -> None:
    _wait(lambda: _ask(url, "/draftlane/status")[0] == 200)


def serving(url: str, model: str) -> None:
    """Waits until a request for `model` would succeed. Another model may make the frontend healthy first."""
    _wait(lambda: _ask(url, "/health")[0] == 200)
    _wait(lambda: any(entry["id"] == model for entry in _ask(url, "/v1/models")[1].get("data", [])))


def both_lanes(url: str, model: str) -> None:
    def lanes() -> list[dict[str, Any]]:
        return [lane for lane in _status(url, "lanes", model) if lane["ready"]]

    serving(url, model)
    _wait(lambda: sum(len(lane["workers"]) for lane in lanes()) >= 2)
    if not any(lane["method"] for lane in lanes()):
        fail(f"no drafter was chosen for {model}, so both workers are plain; name one with --speculate")
    say(f"Lanes: {', '.join(lane['lane'] for lane in lanes())}")


def transferring(url: str, model: str) -> None:
    """Waits until a real request has had its prompt's KV carried from prefill to decode."""

    def paired() -> list[str]:
        return [lane for worker in _status(url, "prefill_workers", model) for lane in worker["lanes"]]

    _wait(lambda: _status(url, "prefill_workers", model) and _status(url, "lanes", model))
    if not _wait(paired, _PATIENCE_SECONDS):
        fields = [
            field
            for worker in _status(url, "prefill_workers", model)
            for mismatches in worker["unpaired"].values()
            for field in mismatches
        ]
        fail(f"the workers do not pair ({'; '.join(fields)}); give the flag that makes them agree")
    serving(url, model)
    if not (tokens := _wait(lambda: _transferred(url, model, paired()[0]), _PATIENCE_SECONDS)):
        fail("the workers are paired, but no KV arrives; DRAFTLANE_LOG=debug shows the connector's log")
    say(f"Prefill and decode are paired: the KV of a {tokens}-token prompt was transferred")


def _transferred(url: str, model: str, lane: str) -> int:
    request = {
        "model": model,
        "prompt": uuid4().hex,  # in nobody's prefix cache
        "max_tokens": 2,
        "speculation": {"report": True, "lane": lane},
    }
    answer = _ask(url, "/v1/completions", request, _FIRST_REQUEST_SECONDS)[1]
    return int(answer.get("speculation", {}).get("transferred_prompt_tokens") or 0)


def _status(url: str, section: str, model: str) -> list[dict[str, Any]]:
    return [each for each in _ask(url, "/draftlane/status")[1].get(section, []) if each["model"] == model]


def _ask(url: str, path: str, body: object = None, seconds: float = 5) -> tuple[int, dict[str, Any]]:
    key = os.environ.get("DRAFTLANE_API_KEY")
    headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {key}"} if key else {})
    return fetch(url, path, body, headers, seconds)


def _wait(condition: Callable[[], object], seconds: float = float("inf")) -> object:
    """The condition's first true value, or None when time is up."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        with suppress(OSError, HTTPException):  # not listening yet
            if value := condition():
                return value
        time.sleep(0.1)
    return None
