"""Simulated drafters that break and mend while the lane serves."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from uuid import uuid4

from tests.support.api import COMPLETIONS, answer
from tests.support.processes import Cluster, wait_for


@contextmanager
def traffic(front):
    """Every request must succeed."""
    stop = threading.Event()

    def client():
        while not stop.is_set():
            answer(front, COMPLETIONS, model="m", prompt=uuid4().hex, max_tokens=40)

    with ThreadPoolExecutor(12) as pool:
        clients = [pool.submit(client) for _ in range(12)]
        try:
            yield
        finally:
            stop.set()
    for each in clients:
        each.result()


def test_a_broken_drafter_sits_out_and_a_drop_for_all_only_alerts(tmp_path):
    def accept(*chances):
        for file, chance in zip(files, chances, strict=True):
            file.write_text(str(chance))

    def withdrawn():
        return [worker for worker in front.workers() if worker["withdrawn"]]

    files = [tmp_path / name for name in "abc"]
    accept(0.8, 0.8, 0.8)
    with Cluster() as cluster:
        front = cluster.frontend()
        flags = (
            "--engine",
            "sim",
            "--served-model-name",
            "m",
            "--speculate",
            "eagle3:any",
            "--acceptance-window",
            "3",
        )
        workers = [cluster.worker(*flags, "--sim-acceptance-file", file) for file in files]
        cluster.wait_for_workers(front, 3)
        with traffic(front):
            wait_for(
                lambda: all(each["speculation"]["steps"] > 400 for each in front.workers()), "usual figures"
            )

            accept(0, 0.8, 0.8)
            (sick,) = wait_for(withdrawn, "a withdrawal")
            assert sick["id"] in workers[0].log
            wait_for(lambda: withdrawn()[0]["running"] == 8, "a probe, which runs only when no request does")
            assert not front.lanes()[0]["alert"]

            accept(0.8, 0.8, 0.8)
            wait_for(lambda: not withdrawn(), "its return")
            before = {each["id"]: each["prompt_tokens"] for each in front.workers()}
            wait_for(
                lambda: all(each["prompt_tokens"] > before[each["id"]] + 500 for each in front.workers()),
                "requests",
            )

            accept(0, 0, 0)
            wait_for(lambda: front.lanes()[0]["alert"], "an alert")
            before = front.lanes()[0]["speculation"]["steps"]
            wait_for(lambda: front.lanes()[0]["speculation"]["steps"] > before + 4000, "another window")
        assert [worker.log.count("Withdrawing") for worker in workers] == [1, 0, 0]

        assert workers[1].stop() == workers[2].stop() == 0
        assert answer(front, COMPLETIONS, model="m", prompt="hi")
