"""Workers that die, freeze or are only slow, under 16 streams that are checked to the last token."""

import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial

import pytest

from tests.support.api import CHAT, COMPLETIONS, answer, post, say, user
from tests.support.processes import DRAFTLANE, SMALL_MODEL, Cluster, Process, http, wait_for
from tests.support.traffic import Traffic

STALL_SECONDS = 4
# A worker that is lost after the last token of each answer that it began, before it closes the stream.
LOST_AT_THE_END = """
from draftlane.cli import main
from draftlane.engines.base import EngineDeadError
from draftlane.engines.sim.engine import SimEngine

async def generate(self, generation, whole=SimEngine.generate):
    async for chunk in whole(self, generation):
        yield chunk
    if not generation.resumed:
        print("lost", flush=True)
        raise EngineDeadError

SimEngine.generate = generate
main.main()
"""
# A worker whose engine dies of one prompt.
POISONED = """
from draftlane.cli import main
from draftlane.engines.base import EngineDeadError
from draftlane.engines.sim.engine import SimEngine

async def generate(self, generation, whole=SimEngine.generate):
    async for chunk in whole(self, generation):
        if generation.prompt[0] == 666:
            print("crashed\\n", end="", flush=True)
            raise EngineDeadError
        yield chunk

SimEngine.generate = generate
main.main()
"""


@pytest.fixture(scope="module")
def cluster():
    with Cluster(DRAFTLANE_STALL_SECONDS=str(STALL_SECONDS)) as cluster:
        cluster.front = cluster.frontend()
        yield cluster


def traffic(cluster, model, **options):
    return Traffic(cluster.front.url, model=model, **options)


def patched_worker(cluster, program, model, *flags):
    command = (DRAFTLANE[0], "-c", program, "worker", SMALL_MODEL, "--engine", "sim")
    return Process(*command, "--served-model-name", model, *flags, env=cluster.env)


def registered(cluster, model):
    return [each for lane in cluster.front.lanes() if lane["model"] == model for each in lane["workers"]]


def test_streams_outlive_a_worker_that_is_killed_frozen_or_stopped(cluster):
    killed, frozen, stopped = cluster.simulated("a", 3)
    with traffic(cluster, "a") as load:
        killed.popen.kill()
        wait_for(lambda: killed.worker_id + " neither reports" in cluster.front.log, "the eviction")
        load.wait_until_streaming()

        frozen.popen.send_signal(signal.SIGSTOP)
        wait_for(lambda: frozen.worker_id + " neither reports" in cluster.front.log, "the eviction")
        wait_for(lambda: [each["running"] >= 16 for each in registered(cluster, "a")] == [True], "the move")
        frozen.popen.send_signal(signal.SIGCONT)
        wait_for(lambda: "registered again" in frozen.log, "the thawed worker to register again")

        assert stopped.stop() == 0
        load.wait_for_new_answers()
    assert not load.failures()
    assert max(each.longest_gap for each in load.outcomes) > STALL_SECONDS - 1, "no stream met the freeze"


def test_an_answer_that_has_ended_does_not_go_on_when_its_stream_moves(cluster):
    start = partial(patched_worker, cluster, LOST_AT_THE_END, "ended")
    with start() as one, start() as other:
        wait_for(
            lambda: cluster.front.is_ready() and len(registered(cluster, "ended")) == 2,
            "the workers",
            seconds=120,
        )
        for options, text, tokens in (
            ({"max_tokens": 2}, "a b", 2),
            ({}, "a b c", 4),
            ({"stop": " c"}, "a b", 3),
        ):
            time.sleep(6)  # The pipeline shuns a worker for 5 s after losing it, and nothing shows that.
            options |= {"prompt": say("a b c"), "stream": True, "stream_options": {"include_usage": True}}
            *chunks, last = post(cluster.front, COMPLETIONS, model="ended", **options)[2]
            choices = [chunk["choices"][0] for chunk in chunks]
            assert "".join(choice["text"] for choice in choices) == text
            assert [choice for choice in choices if choice.get("finish_reason")] == choices[-1:]
            assert last["usage"]["completion_tokens"] == tokens
        assert (one.log + other.log).count("lost\n") == 3


def test_a_request_that_crashes_engines_is_stopped_before_it_has_reached_them_all(cluster):
    flags = ("--speculate", "off", "--sim-step-ms", "1000")
    start = partial(patched_worker, cluster, POISONED, "poisoned", *flags)
    with ExitStack() as stack:
        workers = [stack.enter_context(start()) for _ in range(5)]
        wait_for(
            lambda: cluster.front.is_ready() and len(registered(cluster, "poisoned")) == 5,
            "the workers",
            seconds=120,
        )

        def ask(token):
            return post(cluster.front, COMPLETIONS, model="poisoned", prompt=[token], max_tokens=1)

        wait_for(lambda: ask(7)[0] == 200, "the lane", seconds=120)
        status, _, refusal = ask(666)
        assert (status, refusal["error"]["code"]) == (400, "engine_crashed")
        assert ask(7)[0] == 200
        assert sum(worker.log.count("crashed\n") for worker in workers) in (3, 4)


@pytest.mark.parametrize("fault", [signal.SIGKILL, pytest.param(signal.SIGSTOP, marks=pytest.mark.thorough)])
def test_structured_output_moves_and_several_choices_end_with_an_error(cluster, fault):
    lost, _ = cluster.simulated(model := f"b{fault}", 2)
    with (
        traffic(cluster, model, streams=8, n=2, temperature=1) as several,
        traffic(cluster, model, streams=8, structured_outputs={"regex": ".*"}) as structured,
    ):
        lost.popen.send_signal(fault)
        several.wait_for_new_answers()
    lost.popen.kill()
    assert not structured.failures()
    assert several.verdicts().keys() == {"whole", "error"}, several.failures()
    assert not any(detail.startswith("5") for _, detail in several.failures()), "a new request failed"


def test_when_a_lane_is_gone_its_streams_are_told_and_new_requests_change_lane(cluster):
    (lost,) = cluster.simulated("c", 1, "--weight", "1")
    cluster.simulated("c", 1, "--speculate", "off", "--sim-step-ms", "5")
    bodies = {
        CHAT: {"messages": user("hi")},
        "/v1/responses": {"input": "hi"},
        "/v1/messages": {"messages": user("hi")},
    }
    with ThreadPoolExecutor() as pool:
        pending = [
            pool.submit(http, "POST", cluster.front.url + path, {"model": "c", "stream": True, **body})
            for path, body in bodies.items()
        ]
        with traffic(cluster, "c", tokens=300) as load:
            wait_for(lambda: registered(cluster, "c")[0]["running"] >= 19, "all streams")
            lost.popen.kill()
            load.wait_for_new_answers()
    assert load.verdicts().keys() == {"whole", "error"}, load.failures()
    assert 16 <= load.verdicts()["error"] <= 17
    for future in pending:
        assert b'"error":{' in b"".join(future.result()[2].split(b"\n\n")[-3:])


def test_slowness_is_not_mistaken_for_a_freeze(cluster):
    """Each of these is silent for more than twice the stall time, which is when the pipeline would cut it."""
    slow = ("--sim-step-ms", 2500 * STALL_SECONDS, "--speculate", "off")
    with ThreadPoolExecutor(8) as pool:
        starts = [
            ("queue", 1, "--max-num-seqs", "1", "--speculate", "off", "--sim-step-ms", "100"),
            ("tool", 1, "--tool-call-parser", "hermes", "--speculate", "off", "--sim-step-ms", "100"),
            ("split", 1, "--role", "decode", "--speculate", "off"),
        ]
        list(pool.map(lambda each: cluster.simulated(*each), starts))
        cluster.prefill("split", *slow)

        def ask(path, model, **body):
            return pool.submit(answer, cluster.front, path, model=model, **body)

        queued = [ask(COMPLETIONS, "queue", prompt="hi", max_tokens=100, stream=True) for _ in range(2)]
        call = f'<tool_call>{{"name": "f", "arguments": {{"text": "{"word " * 90}"}}}}</tool_call>'
        tools = [{"type": "function", "function": {"name": "f"}}]
        held_back = ask(CHAT, "tool", messages=user(say(call)), tools=tools, stream=True)
        split = [
            ask(COMPLETIONS, "split", prompt=[7] * 50, speculation={"report": True}, stream=stream)
            for stream in (True, False)
        ]
    assert [each.result()[-1]["choices"][0]["finish_reason"] for each in queued] == ["length"] * 2
    assert held_back.result()[-1]["choices"][0]["finish_reason"] == "tool_calls"
    assert split[0].result()[-1]["speculation"]["transferred_prompt_tokens"] == 50
    assert split[1].result()["speculation"]["transferred_prompt_tokens"] == 50
    assert registered(cluster, "queue")[0]["prompt_tokens"] == 2, "a request was sent twice"


@pytest.mark.parametrize("fault", [signal.SIGSTOP, pytest.param(signal.SIGKILL, marks=pytest.mark.thorough)])
def test_decode_serves_alone_when_the_last_prefill_worker_is_lost(cluster, fault):
    cluster.simulated(model := f"d{fault}", 1, "--role", "decode")
    prefill = cluster.prefill(model)
    with traffic(cluster, model) as load:
        prefill.popen.send_signal(fault)
        load.wait_for_new_answers()
    prefill.popen.kill()
    assert not load.failures()


def test_a_frontend_that_is_stopped_finishes_its_streams_while_another_serves(cluster):
    cluster.simulated("e", 1, "--sim-step-ms", "50")
    other = cluster.frontend()
    wait_for(lambda: other.is_ready(), "the second frontend", seconds=180)
    with Traffic(other.url, cluster.front.url, model="e") as load:
        assert other.stop() == 0
        load.wait_for_new_answers()
    assert load.verdicts().keys() == {"whole", "refused"}, load.failures()
