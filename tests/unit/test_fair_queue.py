"""The queue's decisions, against a model of engines that serve in the order of arrival."""

from collections import Counter, deque
from itertools import count
from random import Random

import pytest

from draftlane.cluster.messages import EngineStats, Lane, WorkerReport
from draftlane.cluster.queues import QUEUE_SILENCE_SECONDS, QueueReport, TeamUsage
from draftlane.frontend.http.errors import ApiError
from draftlane.frontend.teams.fair_queue import FairQueue, Ticket
from draftlane.frontend.teams.ledger import Ledger
from draftlane.frontend.teams.room import PREFILL_BYTES, Room
from draftlane.frontend.teams.team import Team

LANE = Lane(model="m", name="plain", context_length=1)
BATCH, CHAT = Team("batch"), Team("chat")


def worker(slots=16, limits_its_queue=False, **stats):
    fields = {"max_batch_size": slots, "limits_its_queue": limits_its_queue, "stats": EngineStats(**stats)}
    return WorkerReport(worker=str(stats), engine="sim", lane=LANE, **fields)


class Fleet:
    """One engine, whose every step gives each running request a token, behind some frontends."""

    def __init__(self, slots=16, believed=16, frontends=1):
        self.slots, self.now, self._numbers = slots, 0, count()
        self.queues = [FairQueue() for _ in range(frontends)]
        for queue in self.queues:
            queue.rooms["lane"].update([worker(believed)], 0, [0] * (frontends - 1))
        self._left, self._queue_of, self._asked_at = {}, {}, {}
        self.in_engine, self.running = deque(), []
        self.tokens, self.waits = Counter(), {}

    def ask(self, team, tokens, priority=None, frontend=0):
        ticket = Ticket(team, ("lane",), team.priority_of(priority), next(self._numbers), 1, 10)
        self._left[ticket], self._asked_at[ticket] = tokens, self.now
        self._queue_of[ticket] = self.queues[frontend]
        self.queues[frontend].add(ticket)
        return ticket

    def step(self, steps=1):
        for _ in range(steps):
            for queue in self.queues:
                while ticket := queue.admit_next(lambda team: False):
                    queue.charge(ticket, 1)
                    self.in_engine.append(ticket)
            while self.in_engine and len(self.running) < self.slots:
                self.running.append(self.in_engine.popleft())
            self.now += 1
            for ticket in list(self.running):
                self._token_for(ticket, self._queue_of[ticket])

    def _token_for(self, ticket, queue):
        self.waits.setdefault(ticket, self.now - self._asked_at[ticket])
        queue.on_first_token(ticket)
        queue.charge(ticket, 1)
        self.tokens[ticket.team.name] += 1
        self._left[ticket] -= 1
        if not self._left[ticket]:
            self.running.remove(ticket)
            queue.remove(ticket)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(("believed", "frontends"), [(16, 1), (4, 1), (16, 3)])
def test_the_engine_is_not_short_of_work(seed, believed, frontends):
    rng, fleet = Random(seed), Fleet(believed=believed, frontends=frontends)
    for number in range(600):
        fleet.ask(BATCH, rng.randint(50, 150), frontend=number % frontends)
    fleet.step(2000)
    assert fleet.tokens["batch"] > 0.99 * 16 * 2000


@pytest.mark.parametrize("seed", range(5))
def test_a_light_team_waits_less_than_one_answer(seed):
    rng, fleet = Random(seed), Fleet()
    for _ in range(600):
        fleet.ask(BATCH, rng.randint(50, 100))
    asked = []
    for _ in range(20):
        fleet.step(rng.randint(50, 150))
        asked.append(fleet.ask(CHAT, 75))
    fleet.step(100)
    assert max(fleet.waits[ticket] for ticket in asked) < 75


@pytest.mark.parametrize("seed", range(3))
def test_tokens_follow_the_shares_whatever_the_answers_length_and_the_past(seed):
    rng, fleet, heavy = Random(seed), Fleet(), Team("heavy", share=3)
    for _ in range(2000):
        fleet.ask(BATCH, rng.randint(100, 200))
    fleet.step(3000)
    fleet.tokens.clear()
    for _ in range(4000):
        fleet.ask(heavy, rng.randint(10, 30))
    fleet.step(4000)
    assert fleet.tokens["heavy"] / fleet.tokens["batch"] == pytest.approx(3, rel=0.1)


def test_priority_comes_before_shares_and_a_request_can_step_back():
    fleet, late = Fleet(slots=1, believed=1), Team("late", priority=10, share=100)
    tickets = [fleet.ask(late, 5), fleet.ask(CHAT, 5, priority=20), fleet.ask(CHAT, 5), fleet.ask(CHAT, 5)]
    fleet.step(30)
    assert sorted(tickets, key=fleet.waits.get) == [tickets[place] for place in (2, 3, 0, 1)]


def test_a_request_that_waits_far_back_earns_its_team_no_credit():
    fleet, sly = Fleet(), Team("sly")
    fleet.ask(sly, 50, priority=9)
    for _ in range(2000):
        fleet.ask(BATCH, 50)
    fleet.step(3000)
    for _ in range(1000):
        fleet.ask(sly, 50)
    asked = fleet.ask(CHAT, 50)
    fleet.step(200)
    assert fleet.waits[asked] < 120


def test_a_flood_in_another_lane_does_not_set_a_newcomer_back():
    fleet = Fleet()
    for number in range(1000):
        fleet.ask(BATCH, 50)
        fleet.queues[0].add(elsewhere := Ticket(Team("fast"), ("other",), -1, number, 1, 1))
        assert fleet.queues[0].admit_next(lambda team: team is BATCH) is elsewhere
        fleet.queues[0].charge(elsewhere, 10**6)
    fleet.step(100)
    asked = fleet.ask(CHAT, 50)
    fleet.step(200)
    assert fleet.waits[asked] < 120


def test_many_choices_count_as_many_requests():
    queue = FairQueue()
    queue.rooms["lane"].update([worker(256)], 0, [])
    for number in range(32):
        queue.add(Ticket(BATCH, ("lane",), 0, number, 128, 1))
    assert len(list(iter(lambda: queue.admit_next(lambda team: False), None))) == 1


def test_a_request_for_a_full_lane_holds_up_none_for_another_and_leaves_no_trace():
    queue = FairQueue()
    queue.rooms["full"] = Room(slots=0, standby=0)
    stuck, free = (Ticket(CHAT, lanes, 0, 0, 1, 1) for lanes in (("full",), ("full", "free")))
    queue.add(stuck)
    queue.add(free)
    assert (queue.admit_next(lambda team: False), free.lane) == (free, "free")
    queue.remove(stuck)
    queue.remove(free)
    assert (list(queue.waiting()), queue.rooms["free"]) == ([], Room())


@pytest.mark.parametrize(
    ("workers", "slots"),
    [
        ([], None),
        ([worker(limits_its_queue=True)], None),
        ([worker(), worker(running=3, kv_usage=0.1)], 32),
        ([worker(running=5, kv_usage=0.95)], 5),
        ([worker(running=16, waiting=7), worker(running=2)], 39),
        ([worker(running=16, waiting=7), worker(running=16)], 32),
    ],
)
def test_a_lanes_slots(workers, slots):
    room = Room()
    room.update(workers, 0, [])
    assert room.slots == slots


@pytest.mark.parametrize(
    ("unstarted", "prefill_workers", "is_open"), [(1, 0, True), (2, 0, False), (2, 1, True)]
)
def test_long_prompts_wait_in_the_frontend_although_slots_are_free(unstarted, prefill_workers, is_open):
    room = Room(unstarted=unstarted, unstarted_bytes=9 * PREFILL_BYTES)
    room.update([worker()], prefill_workers, [])
    assert room.is_open == is_open


def refusal(ledger, team):
    try:
        ledger.check(team)
    except ApiError as error:
        return error.code, error.retry_after


def test_max_requests_counts_the_other_frontends_until_they_fall_silent():
    ledger, team = Ledger(), Team("batch", max_requests=3)
    ledger.own["batch"].in_flight = 1
    ledger.on_report(
        QueueReport(frontend="other", choices={}, teams={"batch": TeamUsage(in_flight=2)}), now=1
    )
    assert (refusal(ledger, team), refusal(ledger, Team("chat", max_requests=3))) == (
        ("max_requests", 1),
        None,
    )
    ledger.advance([team], now=2 + QUEUE_SILENCE_SECONDS)
    assert refusal(ledger, team) is None


def test_tokens_per_minute_counts_all_frontends_and_says_when_to_come_back():
    ledger, team = Ledger(), Team("batch", tokens_per_minute=600)
    ledger.advance([team], now=1)
    for charged in (5000, 5400):  # Only what it adds from now on is news.
        ledger.on_report(
            QueueReport(frontend="other", choices={}, teams={"batch": TeamUsage(charged=charged)}), now=1
        )
    assert refusal(ledger, team) is None
    ledger.charge(team, 500)
    assert refusal(ledger, team) == ("tokens_per_minute", 30)
    ledger.advance([team], now=31)
    assert refusal(ledger, team) is None
