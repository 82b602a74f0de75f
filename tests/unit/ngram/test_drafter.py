"""The drafter through its public API. `text` never repeats a token, so only copying can predict it."""

import os
import random
import subprocess
import sys
import zlib
from collections import deque

import numpy as np
import psutil
import pytest

from draftlane.speculation.ngram import drafter as drafter_module
from draftlane.speculation.ngram.drafter import NgramDrafter
from draftlane.tuning.estimate.replay import count_accepted

MIB = 1 << 20
PROMPT = [1, 2, 3]


def text(number, length):
    """Texts of different numbers share no token."""
    return random.Random(number).sample(range(200_000 * number + 10, 200_000 * (number + 1)), length)


def chatter(rng, length, words=range(10, 40)):
    """Text that repeats phrases, with slips."""
    tokens = [rng.choice(words)]
    while len(tokens) < length:
        start = rng.randrange(len(tokens))
        tokens += tokens[start : start + rng.randrange(12)] + rng.choices(words, k=rng.randrange(3))
    return tokens[:length]


def new(memory_bytes=MIB, max_depth=32):
    return NgramDrafter(memory_bytes, max_depth, secret=b"test")


def serve(drafter, answer, prompt=PROMPT, price=0.05, limit=32, tenant="us", **options):
    """Decodes a known answer, and returns the draft of each step after the prefill."""
    drafter.add("r", prompt, max_tokens=len(answer), tenant=tenant, **options)
    drafter.observe(["r"], [answer[:1]])
    done, drafts = 1, []
    while done < len(answer):
        [draft] = drafter.propose(["r"], price, limit).tokens
        produced = count_accepted(draft, answer, done) + 1
        drafter.observe(["r"], [answer[done : done + produced]])
        done += produced
        drafts.append(draft)
    drafter.remove("r")
    return drafts


def memorize(drafter, answer, tenant="us"):
    drafter.add("earlier", PROMPT, max_tokens=len(answer), tenant=tenant)
    drafter.observe(["earlier"], [answer])
    drafter.remove("earlier")


def continuation(drafter, start, limit=8, tenant="us"):
    drafter.add("probe", PROMPT + start, max_tokens=100, resumed=len(start), tenant=tenant)
    return drafter.propose(["probe"], 0, limit).tokens[0]


def test_copies_from_the_prompt():
    prompt = text(0, 400)
    assert len(serve(new(0), prompt[100:300], prompt)) <= 14


def test_continues_a_loop_past_the_end_of_the_text():
    drafter = new(0, max_depth=200)
    drafter.add("r", PROMPT, max_tokens=1000)
    drafter.observe(["r"], [[7, 8, 9] * 4])
    assert drafter.propose(["r"], 0, 150).tokens == [[7, 8, 9] * 50]


def test_prefers_the_longer_context_to_the_later_and_commoner_one():
    drafter = new(0)
    phrase = text(0, 12)
    drafter.add("r", [*phrase, 5, *[phrase[-1], 6, 4] * 3, *phrase], max_tokens=10)
    assert drafter.propose(["r"], 0, 1).tokens == [[5]]


def test_drafts_an_earlier_answer():
    drafter, answer = new(), text(1, 200)
    assert not any(serve(drafter, answer))
    assert len(serve(drafter, answer)) <= 16


def test_an_answer_is_of_use_while_it_is_still_being_written():
    drafter, answer = new(), text(1, 200)
    drafter.add("writing", PROMPT, max_tokens=1000, tenant="us")
    drafter.observe(["writing"], [answer])
    assert continuation(drafter, answer[:20]) == answer[20:28]


def test_a_memory_of_zero_remembers_nothing():
    drafter, answer = new(0), text(1, 200)
    memorize(drafter, answer)
    assert not any(serve(drafter, answer, price=0))


def test_prompts_and_predictions_are_never_remembered():
    drafter, prompt, prediction = new(), text(0, 100), text(1, 100)
    serve(drafter, text(2, 100), prompt, prediction=prediction)
    for unseen in (prompt, prediction):
        assert set(unseen).isdisjoint(continuation(drafter, unseen[:50]))


def test_old_text_gives_way_to_new():
    drafter = new(MIB)
    answers = [text(number, 500) for number in range(100)]
    for answer in answers:
        memorize(drafter, answer)
    recalled = [continuation(drafter, answer[:20]) == answer[20:28] for answer in answers]
    assert not any(recalled[:50])
    assert all(recalled[-(MIB // 120 // 500) :])


def test_memory_takes_ram_only_as_it_is_used():
    new()
    before = psutil.Process().memory_info().rss
    drafter = new(1 << 30)
    memorize(drafter, text(0, 5000))
    assert psutil.Process().memory_info().rss - before < 32 * MIB


def test_a_memory_too_small_to_work_is_refused():
    with pytest.raises(ValueError, match="use 0, or at least"):
        new(1000)


@pytest.mark.parametrize("colliding", [False, True], ids=["keyed", "every hash collides"])
@pytest.mark.parametrize("seed", range(4))
def test_no_tenant_is_drafted_anothers_text(seed, colliding, monkeypatch):
    """Tenants share phrases that lead up to their own tokens, in a memory that wraps several times."""
    tenants = ["\ud800", "", "None", "a"]
    if colliding:
        monkeypatch.setattr(drafter_module, "tenant_key", lambda _, tenant: (1, zlib.crc32(tenant)))
    rng, drafter = random.Random(seed), new(1 << 16)
    shared = text(0, 30)
    own = {tenant: text(1 + number, 10) for number, tenant in enumerate(tenants)}
    drafted = {tenant: set() for tenant in tenants}
    for _ in range(80):
        tenant = rng.choice(tenants)
        answer = shared[: rng.randrange(30)] + chatter(rng, rng.randrange(1, 90), shared + own[tenant])
        drafted[tenant].update(*serve(drafter, answer, price=0, tenant=tenant))
    for tenant in tenants:
        assert drafted[tenant] & set(own[tenant])
        assert drafted[tenant] <= {*shared, *own[tenant]}


def test_a_request_without_a_tenant_neither_reads_nor_writes_the_memory():
    drafter, ours, nobodys = new(), text(0, 200), text(1, 200)
    memorize(drafter, ours, "")
    memorize(drafter, nobodys, None)
    for tenant in (None, "", "None", "0", "1"):
        assert not continuation(drafter, nobodys[:20], tenant=tenant)
    assert not continuation(drafter, ours[:20], tenant=None)
    assert continuation(drafter, ours[:20], tenant="") == ours[20:28]


def test_each_of_very_many_tenants_recalls_its_own_answer_and_costs_only_its_text():
    drafter, opening = new(64 * MIB), text(0, 12)
    endings = {str(number): list(range(10**6 + 8 * number, 10**6 + 8 * number + 8)) for number in range(5000)}
    for tenant, ending in endings.items():
        memorize(drafter, opening + ending, tenant)
    assert not any(held for held in vars(drafter).values() if isinstance(held, dict | deque))
    drafts = {tenant: continuation(drafter, opening, tenant=tenant) for tenant in endings}
    assert all({*opening, *endings[tenant]} >= set(draft) for tenant, draft in drafts.items())
    # A bucket that overflows loses a context, whoever it belongs to.
    assert sum(draft == endings[tenant] for tenant, draft in drafts.items()) > 0.95 * len(endings)


def test_a_placeholder_token_does_not_carry_the_cursor_into_the_next_answer():
    drafter, mine, theirs = new(), text(0, 20), text(1, 20)
    memorize(drafter, mine, "a")
    memorize(drafter, theirs, "b")
    drafter.add("r", PROMPT, max_tokens=200, tenant="a")
    for token in mine + [-1] * 40:
        drafter.observe(["r"], [[token]])
        assert set(drafter.propose(["r"], 0, 32).tokens[0]).isdisjoint(theirs)


def test_a_fresh_drafter_trusts_a_prediction_from_its_first_token():
    drafter, prediction = new(), text(0, 100)
    drafter.add("r", PROMPT, max_tokens=200, prediction=prediction)
    assert drafter.propose(["r"], 0.05, 8).tokens == [prediction[:8]]
    drafter.observe(["r"], [prediction[:1]])
    assert drafter.propose(["r"], 0.05, 16).tokens == [prediction[1:17]]


OLD = text(0, 300)
EDITS = {
    "none": (OLD, 0),
    "substitution": (OLD[:150] + text(1, 1) + OLD[151:], 1),
    "insertion": (OLD[:150] + text(1, 5) + OLD[150:], 5),
    "long insertion": (OLD[:150] + text(1, 80) + OLD[150:], 80),
    "deletion": (OLD[:150] + OLD[155:], 0),
    "long deletion": (OLD[:100] + OLD[200:], 0),
    "preamble": (text(1, 40) + OLD, 40),
    "move": (OLD[150:] + OLD[:150], 0),
}


@pytest.mark.parametrize("edit", EDITS)
def test_a_prediction_finds_its_place_again(edit):
    answer, new_tokens = EDITS[edit]
    assert len(serve(new(), answer, prediction=OLD)) <= new_tokens + 17


def test_a_prediction_keeps_its_place_among_identical_lines():
    """After the edit, the last tokens match every line equally. Only the cursor knows which one is next."""
    common, labels = text(0, 3), text(1, 20)
    prediction = [token for label in labels for token in (label, *common)]
    drafter = new()
    drafter.add("r", PROMPT, max_tokens=200, prediction=prediction)
    drafter.observe(["r"], [[*prediction[:40], 5, *common]])
    assert drafter.propose(["r"], 0, 4).tokens == [prediction[44:48]]


def test_a_wrong_prediction_is_soon_ignored():
    assert not any(serve(new(), text(1, 100), prediction=OLD, price=0.2)[8:])


def test_a_migrated_stream_finds_its_place_in_a_long_prediction():
    drafter, prediction = new(), text(0, 3000)
    drafter.add("r", PROMPT + prediction[:2000], max_tokens=1000, prediction=prediction, resumed=2000)
    while drafter.is_indexing("r"):
        drafter.observe(["r"], [[]])
    assert drafter.propose(["r"], 0.05, 8).tokens == [prediction[2000:2008]]


def test_a_long_prompt_is_indexed_in_slices_newest_first():
    drafter, prompt = new(0), text(0, 100_000)
    for request_id, quoted in {"old": prompt[100:110], "recent": prompt[-100:-90]}.items():
        drafter.add(request_id, prompt + quoted, max_tokens=100)
    assert drafter.propose(["old", "recent"], 0, 4).tokens == [[], prompt[-90:-86]]
    steps = 0
    while drafter.is_indexing("old"):
        drafter.observe(["old"], [[]])
        steps += 1
    assert 10 < steps < 100
    assert drafter.propose(["old"], 0, 4).tokens == [prompt[110:114]]


def test_a_prompt_that_overfills_its_table_keeps_its_newest_text():
    drafter, prompt = new(0), list(range(10, 600_000))
    drafter.add("r", prompt, max_tokens=2000)
    while drafter.is_indexing("r"):
        drafter.observe(["r"], [[]])
    found = 0
    for start in range(len(prompt) - 50_000, len(prompt), 1000):
        drafter.observe(["r"], [prompt[start : start + 3]])
        found += drafter.propose(["r"], 0, 2).tokens == [prompt[start + 3 : start + 5]]
    assert found == 50


def test_unknown_ids_empty_steps_and_overruns_are_harmless():
    drafter = new()
    drafter.remove("unknown")
    drafter.add("empty", [], max_tokens=0)
    drafter.add("short", [7] * 9, max_tokens=3)
    drafter.add("r", [7] * 9, max_tokens=4)
    drafter.observe(["unknown", "empty", "short", "r"], [[1, 2], [3], [7] * 5000, []])
    drafts = drafter.propose(["unknown", "empty", "short", "r"], 0, 32)
    assert drafts.tokens == [[], [], [], [7, 7, 7]]


@pytest.mark.parametrize("seed", range(5))
def test_a_batch_keeps_its_invariants(seed):
    """Two drafters see the same steps. One is asked far more, which must change nothing."""
    rng = random.Random(seed)
    asked, quiet = new(1 << 16), new(1 << 16)
    answers = {}
    for step in range(150):
        if len(answers) < 12:
            answer, prompt = chatter(rng, rng.randrange(1, 150)), chatter(rng, rng.randrange(1, 600))
            options = {"tenant": rng.choice("ab"), "prediction": rng.choice([[], answer[5:]])}
            answers[str(step)] = answer
            for drafter in (asked, quiet):
                drafter.add(str(step), prompt, max_tokens=len(answer), **options)
        ids = rng.sample(list(answers), len(answers))
        sampled = [answers[each][: rng.randrange(6)] for each in ids]
        for drafter in (asked, quiet):
            drafter.observe(ids, sampled)
        for each, tokens in zip(ids, sampled, strict=True):
            del answers[each][: len(tokens)]

        limit, price = rng.randrange(40), rng.choice([0.01, 0.05, 0.3, 1.0])
        free = asked.propose(ids, 0, limit).tokens
        drafts = asked.propose(ids, price, limit)
        gain = 0.0
        for row, (each, draft) in enumerate(zip(ids, drafts.tokens, strict=True)):
            survival = drafts.survival[row, : len(draft)]
            assert draft == free[row][: len(draft)]
            assert len(free[row]) <= min(limit, 32, max(0, len(answers[each]) - 1))
            assert np.all(np.diff(survival, prepend=1) <= 0)
            assert np.all(survival >= np.float32(price))
            gain += float(np.sum(survival - price))
        assert drafts.gain(price) == pytest.approx(gain, abs=1e-3)
        if step % 10 == 0:
            assert quiet.propose(ids, price, limit).tokens == drafts.tokens
        for each in ids:
            if not answers[each]:
                del answers[each]
                asked.remove(each)
                quiet.remove(each)


@pytest.mark.parametrize("fidelity", [0.5, 0.9])
def test_probabilities_become_calibrated(fidelity):
    """The answers copy the prompt, but only with this chance for each token."""
    rng, drafter = random.Random(0), new(0)
    claimed, held = [], []
    for number in range(30):
        prompt = text(number, 200)
        drafter.add("r", prompt, max_tokens=1000)
        for original in prompt:
            token = original if rng.random() < fidelity else rng.randrange(10**8, 10**9)
            drafts = drafter.propose(["r"], 0, 1)
            if number >= 15 and drafts.tokens[0]:
                claimed.append(drafts.survival[0, 0])
                held.append(drafts.tokens[0] == [token])
            drafter.observe(["r"], [[token]])
    assert np.mean(held) == pytest.approx(fidelity, abs=0.08)
    assert np.mean(claimed) == pytest.approx(np.mean(held), abs=0.03)


def python(code, **environment):
    result = subprocess.run(
        [sys.executable, "-c", code], env=os.environ | environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    return result.stdout.strip()


def test_the_package_alone_does_not_load_numba():
    assert python("import sys, draftlane.speculation.ngram; print('numba' in sys.modules)") == "False"


def test_a_second_process_loads_the_kernels_from_disk():
    new()
    code = """
from draftlane.speculation.ngram import drafter
drafter.NgramDrafter(0, 8)
print([len(each.stats.cache_misses) for each in (drafter.learn_batch, drafter.propose_batch)])
"""
    assert python(code) == "[0, 0]"


def test_kernels_compile_where_no_cache_can_be_written():
    """numba is left with one place for its cache, and that is not a folder."""
    code = """
from draftlane.speculation.ngram.native import entry_point
from draftlane.speculation.ngram.corpus import extend_hash
compiled = entry_point(extend_hash.py_func)
print(compiled.stats.cache_path, compiled(0, 0))
"""
    environment = {
        "NUMBA_CACHE_LOCATOR_CLASSES": "UserProvidedCacheLocator",
        "NUMBA_CACHE_DIR": "/dev/null/cache",
    }
    assert python(code, **environment) == "None 0"
