from draftlane.cluster.messages import Lane, WorkerReport
from draftlane.frontend.lost_workers import LOST_SECONDS, REMEMBER_SECONDS, LostWorkers

REPORT = WorkerReport(worker="a", engine="sim", lane=Lane(model="m", name="plain", context_length=8))


def lost_at(workers, now, bus_connected=True):
    workers.update(now, bus_connected)
    return [(each.id, each.lane, each.silent_seconds) for each in workers.status(now)]


def heard():
    workers = LostWorkers()
    workers.on_report(REPORT, 0)
    return workers


def test_a_silent_worker_is_lost_until_it_reports_or_is_forgotten():
    workers = heard()
    assert lost_at(workers, LOST_SECONDS) == []
    assert lost_at(workers, 9) == [("a", "plain", 9)]
    workers.on_report(REPORT, 10)
    assert lost_at(workers, 10) == []
    assert lost_at(workers, 10 + REMEMBER_SECONDS)
    assert lost_at(workers, 11 + REMEMBER_SECONDS) == []


def test_a_worker_that_took_its_leave_is_not_lost():
    workers = heard()
    workers.on_report(REPORT.model_copy(update={"leaving": True}), 1)
    assert lost_at(workers, 9) == []


def test_each_new_worker_of_its_lane_replaces_one_lost_worker():
    def report(now, worker, lane=REPORT.lane):
        workers.on_report(REPORT.model_copy(update={"worker": worker, "lane": lane}), now)

    workers = heard()
    report(0, "b")
    report(0, "peer")
    report(9, "peer")
    report(9, "stranger", REPORT.lane.model_copy(update={"name": "other"}))
    assert lost_at(workers, 9) == [("a", "plain", 9), ("b", "plain", 9)]
    report(9, "c")
    assert lost_at(workers, 9) == lost_at(workers, 9) == [("b", "plain", 9)]
    report(9, "d")
    assert lost_at(workers, 9) == []


def test_silence_does_not_count_while_nats_is_down():
    workers = heard()
    assert lost_at(workers, 60, bus_connected=False) == []
    assert lost_at(workers, 60 + LOST_SECONDS) == []
    assert lost_at(workers, 70) == [("a", "plain", 70)]
    assert lost_at(workers, 71, bus_connected=False) == [("a", "plain", 71)]
