"""What `draftlane train` decides, and what it refuses before any engine starts."""

import json
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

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
from tests.support.checkpoints import drafters, targets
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
    assert Folder(tmp_path).record_of(JOB).model_dump(mode="json", exclude_unset=True) == VERSION_1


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
}


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return targets.llama(tmp_path_factory.mktemp("target"))


def train_args(target, folder, name):
    (folder / name).write_text(RELEASED_RUNS[name][0])
    engine = EngineArgs(str(target), hardware=Hardware.CPU, skip_check=True)
    return TrainArgs(engine, [PromptFile(folder / name)], folder / "out")


def begun_run(target, tmp_path, name):
    args = train_args(target, tmp_path, name)
    training, held_out = RELEASED_RUNS[name][1]
    job = JOB.model_copy(update={"model": str(target), "prompts": training, "held_out": held_out})
    Folder(args.output).save(Record(job=job, seconds={"collect": 9}))
    return prepare(args)[0]


def test_a_run_that_the_first_release_began_goes_on(target, tmp_path):
    args = begun_run(target, tmp_path, "plain.jsonl")
    assert args.folder.record_of(args.job).seconds == {"collect": 9}


@pytest.mark.parametrize("name", ["dolly.jsonl", "orca.jsonl", "tools.jsonl"])
def test_a_run_whose_prompts_are_now_read_differently_says_so_and_is_kept(target, tmp_path, name):
    args = begun_run(target, tmp_path, name)
    with pytest.raises(UsageError, match="an earlier release read differently"):
        args.folder.record_of(args.job)
    assert args.folder.stored_record().seconds == {"collect": 9}


def test_a_drafter_that_is_fine_tuned_settles_the_method_and_the_layers(target, tmp_path):
    init = drafters.dflash(tmp_path)
    args = replace(train_args(target, tmp_path, "plain.jsonl"), init=f"dflash:{init}")
    stage_args, _ = prepare(args)
    layers = json.loads(Path(init, "config.json").read_text())["dflash_config"]["target_layer_ids"]
    assert (stage_args.job.method, stage_args.job.init) == (Method.DFLASH, init)
    assert stage_args.shape.aux_layers == tuple(layer + 1 for layer in layers)
    refusals = {
        "drop --method eagle3": {"method": Method.EAGLE3},
        "give -o another folder": {"output": Path(init)},
        "cannot be fine-tuned": {"init": drafters.dspark(tmp_path)},
        "lacks the tensor `t2d`": {"init": drafters.eagle3(tmp_path)},
    }
    for message, change in refusals.items():
        with pytest.raises(UsageError, match=message):
            prepare(replace(args, **change))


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
