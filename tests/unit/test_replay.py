"""What `tune --replay` sends, and when."""

from contextlib import nullcontext
from types import SimpleNamespace
from unittest.mock import AsyncMock

import pytest
from msgspec.structs import replace

from draftlane.errors import UsageError
from draftlane.tuning.prompts import PromptFile, read_prompts
from draftlane.tuning.replay import run, traffic
from draftlane.tuning.sweep.run import BenchmarkTarget
from tests.support.recordings import recorded, write_recording

CHAT, MESSAGES = "/v1/chat/completions", "/v1/messages"
BODY = {"model": "m", "messages": [{"role": "user", "content": "Why?"}], "max_tokens": 50, "top_p": 0.5}


def test_a_recording_is_read_in_the_order_of_arrival_and_for_one_model(tmp_path, caplog):
    own = [recorded(CHAT, BODY, arrived) for arrived in (1.0, 2.0)]
    folder = write_recording(tmp_path / "a", [*own, recorded(CHAT, BODY | {"model": "other"}, 3.0)])
    assert traffic.read_recording([folder], "m") == own
    assert "other models: other" in caplog.text and "not valid JSON): line 4" in caplog.text
    assert len(read_prompts(PromptFile(folder))) == 3

    later = write_recording(tmp_path / "b", [replace(own[0], version=2)])
    with pytest.raises(UsageError, match="recording of version 2"):
        traffic.read_recording([folder, later], "m")


@pytest.mark.parametrize(
    ("count", "expected"), [(None, [1000, 1200, 1201]), (2, [1200, 1201]), (9, [0, 1000, 1200, 1201, 5000])]
)
def test_the_busiest_stretch_is_taken(count, expected):
    requests = [recorded(CHAT, BODY, arrived) for arrived in (0, 1000, 1200, 1201, 5000)]
    assert [each.arrived for each in traffic.busiest(requests, count)] == expected


def test_a_limit_only_shortens_an_answer():
    request = recorded(CHAT, BODY, 0)
    assert traffic.limited(request, None, None) == request
    assert [traffic.limited(request, most, 0).request["max_completion_tokens"] for most in (9, 99)] == [9, 50]


async def test_each_setting_gets_each_request_once_at_its_pace_and_apart(monkeypatch):
    sent, pauses = [], []

    async def events(path, body):
        sent.append(body)
        yield {"delta": {"text": "So."}, "usage": {"output_tokens": 2}}

    async def sleep(seconds):
        pauses.append(seconds)

    def target(name, ceiling):
        workers = [SimpleNamespace(governor=None, engine="sim")]
        status = SimpleNamespace(model="served", lane=name, method=name, drafter=None, workers=workers)
        lane = SimpleNamespace(status=status, client=SimpleNamespace(events=events), set_depth=AsyncMock())
        return BenchmarkTarget(name, ceiling, lambda: nullcontext(lane), lambda _: [])

    monkeypatch.setattr(run.asyncio, "sleep", sleep)
    monkeypatch.setattr(run, "time", SimpleNamespace(monotonic=lambda: 7.0))
    requests = [
        recorded(CHAT, BODY, 100, tenant="aa", key_name="team"),
        recorded(MESSAGES, BODY, 103, tenant="bb", key_name="team"),
        recorded(CHAT, BODY, 110, key_name="team"),
        recorded(CHAT, BODY, 115, tenant="cc"),
    ]
    replay = run.Replay([target("off", 0), target("ngram", 2)], run.replay_config(requests, "a", rounds=2))
    await replay.run(lambda _: None)

    assert pauses == [0, 3] * 3 + [0, 5] * 3, "no drafter, depth 2 and auto, in each of two rounds"
    measured = [body for body in sent if body.get("max_tokens") == 50]
    assert len(measured) == 12 and all(body["top_p"] == 0.5 for body in measured)
    plain = [body for body in measured if body["speculation"]["lane"] == "off"]
    assert [body.get("user") or body.get("metadata") for body in plain] == [
        "aa",
        {"user_id": "bb"},
        None,
        "cc",
    ]
    assert len({body["cache_salt"] for body in plain[:3]}) == 1
    assert len({body["cache_salt"] for body in measured}) == 6, "one for each setting and key"
