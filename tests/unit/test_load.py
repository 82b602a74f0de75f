"""The load generator's salts, and progress in a log."""

import io

from draftlane.tuning import progress
from draftlane.tuning.load import run_trial
from draftlane.tuning.prompts import Prompt

FIRST, SECOND = (Prompt(text, ({"role": "user", "content": text},)) for text in "ab")


class Recorder:
    def __init__(self):
        self.sent = []

    async def events(self, path, body):
        self.sent.append((body["messages"][0]["content"], body.get("cache_salt")))
        yield {"choices": [{"delta": {"content": "x"}}], "usage": {"completion_tokens": 1}}


async def test_a_salted_prompt_never_meets_its_earlier_answer():
    client = Recorder()
    for _ in range(2):
        await run_trial(client, [FIRST, SECOND, FIRST], 2, {}, salted=True)
    assert len(set(client.sent)) == 6
    assert client.sent[0][1] == client.sent[1][1], "different prompts of one trial may share a prefix"

    await run_trial(client, [FIRST], 1, {})
    assert client.sent[-1] == ("a", None)


def test_progress_in_a_log_is_whole_lines(monkeypatch):
    monkeypatch.setattr(progress, "LOG_LINE_SECONDS", 0)
    log = io.StringIO()
    with progress.Progress("Trial", total=2, deadline=0, file=log) as bar:
        bar.update()
        bar.update()
    assert log.getvalue() == "Trial 0 of 2, at most 0 s left\nTrial 1 of 2, about 0 s left\nTrial 2 of 2\n"
