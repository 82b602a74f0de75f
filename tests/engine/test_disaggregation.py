"""Real KV transfer through NIXL between vLLM workers on the CPU, against an aggregated worker."""

import json
import time

import pytest

from tests.support.api import CHAT, COMPLETIONS, answer, post, unread_request, user
from tests.support.checkpoints import write_pair
from tests.support.collector import PROMPTLY, attributes, collecting, traceparent
from tests.support.processes import Cluster, draftlane, wait_for

COMMON = ("--served-model-name", "m", "--dtype", "float32", "--max-model-len", "1024", "--depth", "4")
COMMON += ("--kv-cache-memory-bytes", "400M")


def start(cluster, model, *speculate, both=()):
    """One aggregated and one split lane of the same model and drafter."""
    cluster.front = cluster.frontend(*both)
    cluster.start = lambda role: cluster.worker(*COMMON, *speculate, *both, "--role", role, model=model)
    cluster.roles = {role: cluster.start(role) for role in ("agg", "prefill", "decode")}
    cluster.wait_for_workers(cluster.front, 2)
    cluster.lane = {lane["role"]: lane["lane"] for lane in cluster.front.lanes()}
    wait_for_kv(cluster)


def wait_for_kv(cluster):
    wait_for(
        lambda: ask(cluster, "decode", prompt=[3, 4, 5])["speculation"]["transferred_prompt_tokens"],
        "KV",
        300,
    )


def ask(cluster, role, path=COMPLETIONS, **body):
    speculation = {"lane": cluster.lane[role], "report": True}
    return answer(cluster.front, path, **{"model": "m", "temperature": 0, "speculation": speculation} | body)


def decode_worker(cluster):
    return next(lane for lane in cluster.front.lanes() if lane["role"] == "decode")["workers"][0]


def assert_same_as_aggregated(cluster, prompt):
    """Returns the report. Each of the two workers may spend one try on its one step in 200 without drafts."""
    for salt in (None, "second", "third"):
        request = {"prompt": prompt, "max_tokens": 32, "cache_salt": salt}
        whole, split = (ask(cluster, role, **request) for role in ("agg", "decode"))
        assert split["choices"] == whole["choices"]
        assert split["speculation"]["transferred_prompt_tokens"] >= whole["usage"]["prompt_tokens"] - 1
        assert whole["speculation"]["transferred_prompt_tokens"] == 0
        if counts(split) == counts(whole):
            break
    assert counts(split) == counts(whole)
    return split["speculation"]


def counts(body):
    return [body["speculation"][name] for name in ("steps", "drafted", "accepted")]


class TestPair:
    @pytest.fixture(scope="class", params=["eagle3", pytest.param("ngram", marks=pytest.mark.thorough)])
    @staticmethod
    def cluster(request, tmp_path_factory):
        pair = write_pair(request.param, tmp_path_factory.mktemp(request.param))
        with collecting() as collector, Cluster(**PROMPTLY) as cluster:
            cluster.collector = collector
            # Our own n-gram drafter learns, so two workers with different pasts draft differently.
            flag = "--spec-method" if request.param == "ngram" else "--speculate"
            start(cluster, pair.target, flag, pair.speculate, "--no-mix-ngram", both=collector.flags)
            yield cluster

    def test_vllms_spans_of_prefill_and_decode_join_the_requests_trace(self, cluster):
        ask(cluster, "decode", prompt=[7, 8, 9], max_tokens=8, headers=traceparent(1))
        wait_for(lambda: [span.name for span in cluster.collector.of(1)].count("llm_request") == 2, "vLLM")
        request, *children = cluster.collector.wait_for(1, f"POST {COMPLETIONS}")
        assert {span.parent_span_id for span in children} == {request.span_id}
        vllms = [attributes(span) for span in children if span.name == "llm_request"]
        assert [each["gen_ai.usage.completion_tokens"] for each in vllms] == [1, 8]

    def test_selftest_passes_the_running_cluster_and_leaves_its_policy(self, cluster):
        run = draftlane("selftest", "--url", cluster.front.url, "--max-tokens", 16, "--json")
        statuses = {check["name"]: check["status"] for check in json.loads(run.stdout)["checks"]}
        assert run.returncode == 0, run.stdout
        assert (statuses["transfer"], statuses["runner"], statuses["greedy"]) == ("pass", "pass", "skipped")
        assert {worker["policy"]["depth"] for worker in cluster.front.workers()} == {4}

    def test_kv_is_transferred_and_neither_text_nor_acceptance_changes(self, cluster):
        time.sleep(1)  # For a report that postdates every earlier request.
        before = wait_for(
            lambda: (each := decode_worker(cluster))["transferred_prompt_tokens"] and each, "a report"
        )
        report = assert_same_as_aggregated(cluster, "abcdefghijklmnopqrstuvwxyz " * 6 + "abc")
        assert 0 < report["accepted"] < report["drafted"]
        after = wait_for(
            lambda: (each := decode_worker(cluster))["prompt_tokens"] > before["prompt_tokens"] + 50 and each,
            "a report",
        )
        read, received = (
            after[name] - before[name] for name in ("prompt_tokens", "transferred_prompt_tokens")
        )
        assert read - received <= 1  # By vLLM's own count, decode computed at most the last token.

    def test_no_acceptance_is_lost_around_the_end_of_a_block(self, cluster):
        for length in (5, 127, 128, 129, 300):  # A block holds 128 tokens.
            report = assert_same_as_aggregated(cluster, [97 + (length + 7 * at) % 26 for at in range(length)])
            assert report["method"] == "ngram" or 0 < report["accepted"] < report["drafted"]

    @pytest.mark.parametrize(
        "options",
        [
            {"stop": ["e", "m", "t"], "logprobs": True, "top_logprobs": 2},
            {"max_tokens": 1},
            {"min_tokens": 12, "frequency_penalty": 1.5},
            {"structured_outputs": {"choice": ["red", "blue"]}},
            {"temperature": 1, "seed": 5},
            {"temperature": 1, "seed": 5, "n": 3},
        ],
        ids=json.dumps,
    )
    def test_the_api_behaves_as_aggregated(self, cluster, options):
        def seen(body):
            tokens = [
                [each["token"] for each in (choice["logprobs"] or {"content": []})["content"]]
                for choice in body["choices"]
            ]
            texts = [(choice["message"]["content"], choice["finish_reason"]) for choice in body["choices"]]
            return texts, tokens, body["usage"]["prompt_tokens"], body["usage"]["completion_tokens"]

        body = {"messages": user(f"Describe a colour. {options}"), "max_tokens": 12} | options
        whole, split = (ask(cluster, role, CHAT, **body) for role in ("agg", "decode"))
        assert seen(split) == seen(whole)
        assert bool(split["speculation"]["transferred_prompt_tokens"]) == ("n" not in options)

    def test_leaving_or_being_refused_at_any_stage_frees_both_sides(self, cluster):
        def holding():
            workers = (decode_worker(cluster), *cluster.front.prefill_workers())
            return [(each["running"], each["waiting"], each["kv_usage"]) for each in workers]

        split = {"model": "m", "speculation": {"lane": cluster.lane["decode"]}, "ignore_eos": True}
        started = time.monotonic()
        ask(cluster, "decode", prompt=[77] * 100, max_tokens=1)
        one_prefill = time.monotonic() - started
        for number in range(12):  # They leave in turn, from before the prefill until well into decoding.
            body = {"prompt": [100 + number] * 100, "max_tokens": 900, "stream": number % 2 == 0}
            with unread_request(cluster.front, COMPLETIONS, **body, **split):
                time.sleep(one_prefill * number / 6)
        only_decode_refuses = {"prompt": [200] * 100, "allowed_token_ids": [10**6]}
        assert post(cluster.front, COMPLETIONS, **only_decode_refuses, **split)[0] == 400
        time.sleep(1)  # For reports that postdate all of this.
        # NIXL's own lease is 30 s.
        wait_for(lambda: holding() == [(0, 0, 0)] * 2, "idle workers", seconds=20)

    def test_decode_serves_alone_once_prefill_has_left_and_pairs_with_the_next(self, cluster):
        assert cluster.roles["prefill"].stop() == 0
        alone, whole = (ask(cluster, role, prompt="Alone at last, she") for role in ("decode", "agg"))
        cluster.roles["prefill"] = cluster.start("prefill")
        wait_for_kv(cluster)
        assert (alone["choices"], alone["speculation"]["transferred_prompt_tokens"]) == (whole["choices"], 0)
        assert_same_as_aggregated(cluster, "Together again, they")
