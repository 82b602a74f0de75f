"""Our n-gram drafter on real vLLM, alone and beside each kind of model drafter, on both model runners."""

import json
from collections import Counter

import pytest

from tests.support import runner_v2, warm
from tests.support.checkpoints import write_pair
from tests.support.ngram_engine import DIGITS, MODEL_DEPTH, TOKENS

# Each is RUNNER-METHOD, then "async" if steps overlap, and "uncut" if drafts must be of one length. V1 and
# V2 are the installed vLLM's, and a version is one that GPUs get. Cases in one group share a process.
USUAL = (("v1-ngram", "v1-eagle3"), ("0.36-ngram-async", "0.36-dspark-async"))
THOROUGH = (
    ("v1-draft", "v1-dflash", "v1-native_mtp", "v1-gemma4_mtp"),
    ("v2-ngram", "v2-eagle3", "v2-dspark"),
    ("0.35-ngram-async", "0.35-eagle3-async"),
    ("0.36-eagle3", "0.36-eagle3-async", "0.36-eagle3-async-uncut"),
    ("0.36-draft-async", "0.36-dflash-async", "0.36-native_mtp-async", "0.36-gemma4_mtp-async"),
)
ON_V1 = {"VLLM_USE_V2_MODEL_RUNNER": "0"}
CASES = [
    *(pytest.param(name, id=name) for group in USUAL for name in group),
    *(pytest.param(name, id=name, marks=pytest.mark.thorough) for group in THOROUGH for name in group),
]
SAMPLES = {"v1-ngram": 100, "v1-eagle3": 100, "0.36-ngram-async": 16, "0.36-native_mtp-async": 16}
GREEDY = ("first", "remembered", "predicted", "stopped", "structured", "choices", "preempted")


def describe(name, folder):
    _, method, *traits = name.split("-")
    pair = write_pair(method, folder)
    return {
        "target": pair.target,
        "method": pair.speculate.partition(":")[0],
        "drafter": pair.drafter,
        "asynchronous": "async" in traits,
        "can_cut": "uncut" not in traits,
        "samples": SAMPLES.get(name, 0),
    }


def environment(runner):
    return ON_V1 if runner == "v1" else runner_v2.environment(None if runner == "v2" else runner)


@pytest.fixture(scope="module")
def results():
    return {}


@pytest.fixture(params=CASES)
def run(request, results, tmp_path_factory):
    name = request.param
    if name not in results:
        [group] = [group for group in (*USUAL, *THOROUGH) if name in group]
        results.update(dict.fromkeys(group))
        path = tmp_path_factory.mktemp("ngram") / "cases.json"
        path.write_text(json.dumps({each: describe(each, path.parent) for each in group}))
        # V1 writes the same in float32 as the interpreter, and far sooner.
        warm.run("tests.support.ngram_engine", "plain", path, env=ON_V1)
        warm.run("tests.support.ngram_engine", "drafting", path, env=environment(name.partition("-")[0]))
        results.update(json.loads(path.read_text()))
    assert results[name], "its engine failed: see the first error"
    assert results[name]["runner_v2"] != name.startswith("v1")
    assert ("Async" in results[name]["scheduler"]) == ("async" in name)
    assert results[name]["fits"] == (["early", "late"] if "async" in name else [])
    return results[name] | {"name": name}


def answers(run, batch):
    return run["batches"][batch]["answers"]


def test_every_answer_equals_plain_decoding(run):
    for batch in GREEDY:
        expected = [answer["text"] for answer in run["plain"][batch]["answers"]]
        assert [answer["text"] for answer in answers(run, batch)] == expected, batch
    assert run["batches"]["preempted"]["preempted"]
    assert len(answers(run, "stopped")[0]["text"]) < TOKENS
    assert len(answers(run, "choices")) == 2


def test_its_drafts_are_accepted_in_every_kind_of_request(run):
    for batch in ("remembered", "predicted", "stopped", "choices"):
        assert all(answer["ngram_accepted"] for answer in answers(run, batch)), batch
    assert any(answer["drafted"] for answer in answers(run, "preempted"))
    structured, beside_it = answers(run, "structured")
    assert 0 < beside_it["ngram_accepted"] <= beside_it["ngram_drafted"] <= beside_it["drafted"]
    assert structured["ngram_accepted"]


def test_memory_and_a_prediction_save_steps_with_drafts_longer_than_a_models(run):
    [first], [remembered] = answers(run, "first"), answers(run, "remembered")
    predicted, edited, _ = answers(run, "predicted")
    assert remembered["steps"] < first["steps"]
    assert predicted["steps"] < first["steps"]
    assert predicted["longest"] > MODEL_DEPTH
    assert 0 < edited["ngram_accepted"] < edited["drafted"]


def test_an_answer_helps_no_other_tenant_and_no_request_without_one(run):
    [remembered] = answers(run, "remembered")
    assert all(each["ngram_accepted"] < remembered["ngram_accepted"] for each in answers(run, "strangers"))


def test_an_engine_that_stops_leaves_its_memory_for_the_next(run):
    assert run["saved"] == [answers(run, batch)[0]["tokens"] for batch in ("first", "remembered")]


@pytest.mark.parametrize("run", [each for each in CASES if each.id in SAMPLES], indirect=True)
def test_sampling_keeps_its_distribution(run):
    """The prediction is all one digit. Accepting it too often, or drawing it again, would favour that one."""
    sampled = answers(run, "sampled")
    ours = Counter(token for answer in sampled for token in answer["tokens"])
    plain = Counter(token for answer in run["plain"]["sampled"]["answers"] for token in answer["tokens"])
    chi_square = sum((ours[digit] - plain[digit]) ** 2 / (ours[digit] + plain[digit]) for digit in DIGITS)
    assert set(ours) == set(DIGITS)
    assert chi_square < 13.8  # p = 0.001 with two degrees of freedom.
    assert (
        0 < sum(each["ngram_accepted"] for each in sampled) < sum(each["ngram_drafted"] for each in sampled)
    )
