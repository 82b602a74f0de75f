"""What `draftlane train` decides, and what it refuses before any engine starts."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from draftlane.errors import UsageError
from draftlane.planning.checkpoints.checkpoint import Checkpoint
from draftlane.speculation.methods import Method
from draftlane.training import design
from draftlane.training.folder import Folder
from draftlane.training.record import Job, Record
from draftlane.tuning.prompts import Prompt
from tests.support.checkpoints import targets
from tests.support.processes import draftlane

VERSION_1 = {
    "version": 1,
    "job": {
        **{"model": "org/target", "revision": None, "method": "eagle3", "prompts": "1f", "held_out": "2e"},
        **{"chat_template": None, "max_tokens": 256, "temperature": 0.0},
    },
    "seconds": {"collect": 60.0, "train": 30.5},
    "collected": {"answers": 10, "tokens": 2000},
    "trained": {"steps": 20, "epochs": 2.5, "progress": 1.0, "loss": 3.5},
    "measured": False,
}
JOB = Job(**VERSION_1["job"])
texts = st.lists(st.text("abcd", min_size=1, max_size=3), max_size=60)


def prompts(texts):
    return [Prompt(f"line {line}", ({"role": "user", "content": text},)) for line, text in enumerate(texts)]


def contents(prompts):
    return [prompt.messages[0]["content"] for prompt in prompts]


@settings(derandomize=True)
@given(texts, st.none() | texts)
def test_no_prompt_is_both_trained_on_and_measured(pool, own):
    try:
        training, held_out = map(contents, design.split(prompts(pool), own and prompts(own), most=5))
    except UsageError:
        assert len(set(pool)) < 4 if own is None else min(len(set(own)), len(set(pool) - set(own))) < 2
        return
    assert sorted(training) == sorted(set(pool) - set(own or held_out))
    assert 2 <= len(set(held_out)) == len(held_out) <= 5
    assert set(held_out) <= set(own or pool)


@pytest.mark.parametrize("layers", range(4, 100))
def test_three_different_inner_layers_are_tapped(layers):
    target = Checkpoint("t", {"num_hidden_layers": layers, "hidden_size": 8, "vocab_size": 100})
    first, second, third = design.shape_for(target, Method.EAGLE3, design.ON_A_GPU).taps
    assert 0 < first < second < third < layers


def test_time_that_a_stage_leaves_or_has_spent_counts():
    assert design.seconds_for("collect", 10, {}) == 270
    assert design.seconds_for("collect", 10, {"collect": 200}) == 70
    assert design.seconds_for("train", 10, {"collect": 8}) == pytest.approx(490)
    assert design.seconds_for("train", 10, {"collect": 999}) == 0


def test_a_record_of_version_1_opens_whole(tmp_path):
    (tmp_path / "training.json").write_text(json.dumps(VERSION_1))
    assert Folder(tmp_path).record_of(JOB).model_dump(mode="json") == VERSION_1


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("model.safetensors", "mine", "is not empty"),
        ("training.json", "{", "is damaged"),
        ("training.json", json.dumps(VERSION_1 | {"version": 2}), "a later Draftlane"),
        (
            "training.json",
            Record(job=JOB.model_copy(update={"prompts": "3d"})).model_dump_json(),
            "--prompts",
        ),
    ],
)
def test_a_folder_that_holds_something_else_is_left_alone(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(UsageError, match=message):
        Folder(tmp_path).record_of(JOB)
    assert [file.read_text() for file in tmp_path.iterdir()] == [text]


@pytest.mark.parametrize(
    ("lines", "flags", "message"),
    [
        ("a\na\nb\nb\n", [], "0 different prompts to train on"),
        ("a\nb\nc\nd\n", ["--method", "dspark", "--hardware", "cpu"], "Model Runner V2"),
        ("a\nb\nc\nd\n", ["--max-model-length", "9"], "--max-model-len"),
        ("a\nb\nc\nd\n", ["--scheduler_cls", "my.Scheduler"], "takes its own --scheduler-cls"),
        ("a\nb\nc\nd\n", ["--chat-template", "missing.jinja"], "missing.jinja is not a file"),
        ("a\nb\nc\nd\n", ["--chat-template", "/dev/null"], "/dev/null is not a file"),
        ("a\nb\nc\nd\n", ["--minutes", "nan"], "not a number"),
    ],
)
def test_a_run_that_cannot_end_well_does_not_begin(tmp_path, lines, flags, message):
    (tmp_path / "prompts.txt").write_text(lines)
    given = ("--prompts", tmp_path / "prompts.txt", "-o", tmp_path / "out", *flags)
    result = draftlane("train", targets.llama(tmp_path), *given)
    assert result.returncode and message in result.stderr
    assert not (tmp_path / "out").exists()
