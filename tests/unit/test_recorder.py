import json
import resource
import signal
from types import SimpleNamespace

import pytest

from draftlane.cluster.recording import Choice
from draftlane.frontend.http.record import RequestRecord
from draftlane.frontend.recorder import Recorder, RecordSettings
from draftlane.frontend.teams.team import Caller, Tenant

TENANT = Tenant(Caller(), None, "ann")
BODY = json.dumps({"prompt": "x" * 300, "metadata": {"user_id": "ann", "job": 7}}).encode()


def record(folder, count, max_bytes=10**6):
    recorder = Recorder(RecordSettings(folder, 1.0, max_bytes))
    for _ in range(count):
        exchange = SimpleNamespace(path="/v1/completions", record=RequestRecord("id"))
        recorder.add(exchange, TENANT, BODY, [Choice("y", "stop")])
    recorder.close()
    return recorder.problem, [json.loads(line) for file in folder.iterdir() for line in file.open()]


def test_the_folder_stays_within_its_size_and_what_is_there_is_kept(tmp_path):
    problem, lines = record(tmp_path, 5, max_bytes=1500)
    assert (len(lines), "--record-max-size" in problem) == (2, True)
    assert lines[0]["request"]["metadata"] == {"job": 7}
    assert record(tmp_path, 5, max_bytes=1500)[1] == lines


def test_a_full_disk_leaves_whole_lines_and_an_alert(tmp_path):
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1500, limits[1]))
    try:
        problem, lines = record(tmp_path, 5)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert (len(lines), "the disk is full" in problem) == (2, True)


def test_a_sample_takes_whole_conversations(tmp_path):
    first, second = (Recorder(RecordSettings(tmp_path, 0.25, 1)) for _ in range(2))
    conversations = range(0, 2**40, 2**40 // 997)
    taken = [first.wants(TENANT, each) for each in conversations]
    assert taken == [second.wants(TENANT, each) for each in conversations]
    assert sum(taken) == pytest.approx(250, abs=30)
