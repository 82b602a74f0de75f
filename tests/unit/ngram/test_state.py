"""`--ngram-state`, on drafters that share a folder."""

import fcntl
import random
import stat
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from draftlane.speculation.ngram import state, store
from draftlane.speculation.ngram.drafter import NgramDrafter
from draftlane.speculation.ngram.memory import capacity, tenant_digest
from draftlane.speculation.ngram.state import Answers, State, UnusableState, Vocabulary
from draftlane.speculation.ngram.store import StateFile
from tests.support.processes import wait_for
from tests.unit.ngram.test_drafter import MIB, PROMPT, chatter, continuation, memorize, serve, text

VOCABULARY = Vocabulary("ab" * 32, 10**8)
FORMAT_1 = Path(__file__).with_name("format-1.ngram")


def file_in(folder, vocabulary=VOCABULARY, memory_bytes=MIB):
    return StateFile(folder, "org/model", vocabulary, capacity(memory_bytes))


def worker(folder, vocabulary=VOCABULARY, memory_bytes=MIB, secret=b"test"):
    drafter = NgramDrafter(memory_bytes, 32, secret=secret)
    drafter.keep_state(file_in(folder, vocabulary, memory_bytes))
    return closing(drafter)


def recalls(drafter, answer, tenant="us"):
    return continuation(drafter, answer[:20], tenant=tenant) == answer[20:28]


def small_state(tokens=range(10, 60), weight=1.0):
    answers = Answers.of([(tenant_digest("us"), np.array(tokens, np.int32))])
    return State(b"secret", np.full((3, 2), weight, np.float32), answers)


def as_bytes(saved, vocabulary=VOCABULARY):
    return b"".join(state.encode(saved, vocabulary))


def test_a_restart_keeps_each_tenants_answers_for_it_alone(tmp_path):
    folder, ours, theirs, nobodys, prompt = tmp_path / "state", *(text(number, 200) for number in range(4))
    with worker(folder) as drafter:
        serve(drafter, ours, prompt, tenant="us")
        memorize(drafter, theirs, "them")
        memorize(drafter, nobodys, None)
    assert set(file_in(folder).load().answers.tokens) == {*ours, *theirs}
    assert {stat.S_IMODE(path.stat().st_mode) for path in (folder, *folder.iterdir())} == {0o700, 0o600}
    with worker(folder) as drafter:
        assert recalls(drafter, theirs, "them")
        assert not any(continuation(drafter, theirs[:20], tenant=each) for each in ("us", None))
        assert len(serve(drafter, ours, prompt)) <= 16


def test_a_restart_keeps_what_the_weights_have_learnt(tmp_path):
    def chances(drafter):
        drafter.add("probe", [*range(10, 40), 10, 11], max_tokens=9, tenant="new")
        return drafter.propose(["probe"], 0, 1).survival.tolist()

    with worker(tmp_path) as drafter:
        untaught = chances(drafter)
        serve(drafter, chatter(random.Random(0), 2000))
        taught = chances(drafter)
    with worker(tmp_path, secret=b"another") as drafter:
        assert chances(drafter) == taught != untaught
        assert drafter._secret == b"test"  # The weights of single tokens are found by it.


def test_workers_that_share_a_folder_lose_and_repeat_nothing(tmp_path):
    answers = [text(number, 100) for number in range(3)]
    with worker(tmp_path) as first, worker(tmp_path) as second:
        memorize(first, answers[0])
        memorize(second, answers[1])
    with worker(tmp_path) as third:
        assert [recalls(third, each) for each in answers] == [True, True, False]
        third.add("unfinished", PROMPT, max_tokens=1000, tenant="us")
        third.observe(["unfinished"], [answers[2]])
    assert sorted(file_in(tmp_path).load().answers.tokens) == sorted(np.concatenate(answers))


def test_it_saves_at_intervals_and_drafts_while_a_save_is_stuck(tmp_path, monkeypatch):
    monkeypatch.setattr(store, "SAVE_SECONDS", 0.01)
    path, answer = file_in(tmp_path).path, text(0, 100)
    with worker(tmp_path) as drafter:
        with path.with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            memorize(drafter, answer)
            wait_for(lambda: not drafter._unsaved, "the save to begin")
            assert (recalls(drafter, answer), path.exists()) == (True, False)
        wait_for(path.exists, "the save")
        with worker(tmp_path) as another:
            assert recalls(another, answer)


def test_a_full_disk_spoils_nothing_and_the_next_save_makes_up_for_it(tmp_path, caplog):
    file = file_in(tmp_path)
    file.save(small_state(range(10)))
    file.path.with_suffix(".partial").symlink_to("/dev/full")
    file.save(small_state(range(10, 20)))
    assert "No space left on device" in caplog.text
    assert file.load().answers.tokens.tolist() == list(range(10))
    file.save(small_state(range(20, 30)))
    assert file.load().answers.tokens.tolist() == list(range(30))


def test_the_file_is_bounded_and_a_smaller_memory_takes_its_newest_answers(tmp_path):
    answers = [text(number, 300) for number in range(80)]
    with worker(tmp_path) as drafter:
        for answer in (*answers, text(81, capacity(MIB))):
            memorize(drafter, answer)
    assert (
        0.8 * capacity(MIB)
        < len(file_in(tmp_path, memory_bytes=9 * MIB).load().answers.tokens)
        <= capacity(MIB)
    )
    with worker(tmp_path, memory_bytes=1 << 16) as drafter:
        assert [recalls(drafter, answers[index]) for index in (-9, -1)] == [False, True]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "is damaged"),
        (as_bytes(small_state())[:-1], "checksum"),
        (as_bytes(small_state()).replace(b"ngram 1", b"ngram 2"), "has format 2"),
        (as_bytes(small_state(), Vocabulary("cd" * 32, 10**8)), "another tokenizer"),
        (as_bytes(small_state([*range(10, 60), 10**8])), "vocabulary"),
        (as_bytes(small_state([*range(10, 60), -2])), "vocabulary"),
        (as_bytes(small_state(weight=np.nan)), "weight"),
        (as_bytes(small_state(weight=0)), "weight"),
        (
            as_bytes(replace(small_state(), answers=replace(small_state().answers, lengths=np.int32([999])))),
            "do not add up",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unusable_file_is_set_aside_with_a_warning(data, cause, tmp_path, caplog):
    path = file_in(tmp_path).path
    path.write_bytes(data)
    with worker(tmp_path) as drafter:
        assert not recalls(drafter, list(range(10, 60)))
    assert cause in caplog.text
    assert path.with_suffix(".unusable").read_bytes() == data


def test_any_changed_byte_or_cut_is_noticed():
    data = as_bytes(small_state())
    for at in range(len(data)):
        for damaged in (data[:at], data[:at] + bytes([data[at] ^ 0x40]) + data[at + 1 :]):
            with pytest.raises(UnusableState):
                state.decode(damaged, VOCABULARY)


def test_another_tokenizers_file_stays_for_its_own_workers(tmp_path, caplog):
    answer = text(0, 100)
    with worker(tmp_path) as drafter:
        memorize(drafter, answer)
    with worker(tmp_path, Vocabulary("cd" * 32, 10**8)) as drafter:
        assert not recalls(drafter, answer)
    assert "another model or tokenizer" in caplog.text
    with worker(tmp_path) as drafter:
        assert recalls(drafter, answer)


def test_a_file_of_the_first_format_opens_although_its_weights_are_for_other_features(tmp_path):
    (tmp_path / "model-abababababab.ngram").write_bytes(FORMAT_1.read_bytes())
    with worker(tmp_path) as drafter:
        assert recalls(drafter, list(range(10, 60)))
