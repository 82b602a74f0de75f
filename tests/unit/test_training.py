"""What `draftlane train` decides, and what it refuses before any engine starts."""

import json
from importlib.util import find_spec

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from draftlane.errors import UsageError
from draftlane.planning.args import EngineArgs
from draftlane.planning.checkpoints.checkpoint import Checkpoint
from draftlane.planning.hardware import Hardware
from draftlane.speculation.methods import Method
from draftlane.training import plan
from draftlane.training.folder import Folder
from draftlane.training.preflight import TrainArgs, prepare
from draftlane.training.record import Job, Record
from draftlane.tuning.prompts import Prompt, PromptFile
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
        training, held_out = map(contents, plan.split(prompts(pool), own and prompts(own), limit=5))
    except UsageError:
        assert len(set(pool)) < 4 if own is None else min(len(set(own)), len(set(pool) - set(own))) < 2
        return
    assert sorted(training) == sorted(set(pool) - set(own or held_out))
    assert 2 <= len(set(held_out)) == len(held_out) <= 5
    assert set(held_out) <= set(own or pool)


@pytest.mark.parametrize("layers", range(4, 100))
def test_three_different_inner_layers_are_read(layers):
    target = Checkpoint("t", {"num_hidden_layers": layers, "hidden_size": 8, "vocab_size": 100})
    first, second, third = plan.shape_for(target, Method.EAGLE3, plan.ON_A_GPU).aux_layers
    assert 0 < first < second < third < layers


def test_time_that_a_stage_leaves_or_has_spent_counts():
    assert plan.seconds_for("collect", 10, {}) == 270
    assert plan.seconds_for("collect", 10, {"collect": 200}) == 70
    assert plan.seconds_for("train", 10, {"collect": 8}) == pytest.approx(490)
    assert plan.seconds_for("train", 10, {"collect": 999}) == 0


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


def jsonl(record):
    return "".join(json.dumps(record(text)) + "\n" for text in "abcdef")


AS_PLAIN = ("4a79c3c1b12a4f2f", "69a495d36eb495d9")
# With the digests that 0.1.0 wrote for each file.
RELEASED_RUNS = {
    "plain.jsonl": (jsonl(lambda text: {"prompt": text}), AS_PLAIN),
    "dolly.jsonl": (jsonl(lambda text: {"instruction": text, "context": "c"}), AS_PLAIN),
    "orca.jsonl": (jsonl(lambda text: {"question": text, "system_prompt": "s"}), AS_PLAIN),
    "tools.jsonl": (jsonl(lambda text: {"prompt": text, "tools": [{"name": "t"}]}), AS_PLAIN),
    "ultra.jsonl": (jsonl(lambda text: {"data": [text, text * 2]}), ("08c15050e5a4a2b7", "1dc499d51ce1540b")),
    "kinds.csv": ("id,kind\n0,question\n1,a\n2,b\n3,c\n4,d\n", ("c418e4a63f268a78", "6278ce5de043366e")),
    "list.yaml": ("- a\n- b\n- c\n- d\n", ("a5565c0b3953aa74", "14231b8ecc721fc9")),
}


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return targets.llama(tmp_path_factory.mktemp("target"))


def train_args(target, folder, name):
    (folder / name).write_text(RELEASED_RUNS[name][0])
    engine = EngineArgs(str(target), hardware=Hardware.CPU, skip_check=True)
    return TrainArgs(engine, PromptFile(folder / name), folder / "out")


@pytest.mark.parametrize("name", RELEASED_RUNS)
def test_a_run_that_the_release_began_goes_on_with_its_own_prompts(target, tmp_path, name):
    args = train_args(target, tmp_path, name)
    training, held_out = RELEASED_RUNS[name][1]
    job = JOB.model_copy(update={"model": str(target), "prompts": training, "held_out": held_out})
    Folder(args.output).save(Record(job=job, seconds={"collect": 9}))

    stage_args, _ = prepare(args)

    assert stage_args.folder.record_of(stage_args.job).seconds == {"collect": 9}
    assert plan.digest(stage_args.prompts) == training


@pytest.mark.parametrize("name", ["dolly.jsonl", "orca.jsonl", "tools.jsonl"])
def test_a_new_run_has_the_whole_prompts_and_keeps_them(target, tmp_path, name):
    args = train_args(target, tmp_path, name)
    job = prepare(args)[0].job
    assert job.prompts != AS_PLAIN[0]
    Folder(args.output).save(Record(job=job))
    assert prepare(args)[0].job == job


@pytest.mark.parametrize(
    ("lines", "flags", "message"),
    [
        ("a\na\nb\nb\n", [], "0 different prompts to train on"),
        ("a\nb\nc\nd\n", ["--method", "dspark", "--hardware", "cpu"], "Model Runner V2"),
        pytest.param(
            *("a\nb\nc\nd\n", ["--max-model-length", "9"], "--max-model-len"),
            marks=pytest.mark.skipif(not find_spec("vllm"), reason="the flags are the installed vLLM's"),
        ),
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
