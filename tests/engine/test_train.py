"""`draftlane train` on a tiny target, with real vLLM and `speculators`. Each drafter is then served."""

import json
import random
import shutil
import string
from pathlib import Path

import numpy as np
import psutil
import pytest
from safetensors.numpy import load_file, save_file

from draftlane.tuning.sweep.sheet import from_csv
from tests.support import runner_v2
from tests.support.checkpoints import drafters, targets
from tests.support.checkpoints.tokenizer import END, START
from tests.support.processes import DRAFTLANE, Process, draftlane, http, serve, wait_for, wait_until_gone

ENGINE = ("--dtype", "float32", "--max-model-len", 512)
# The command without its last stage, which starts two engines and is the same for every method.
TRAIN_ALONE = """
import sys
from draftlane.cli import main
from draftlane.training import train
train._measure = lambda *_: sys.exit(0)
main.main()
"""


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("train")
    rng = random.Random(0)
    (root / "prompts.txt").write_text(
        "\n".join("".join(rng.sample(string.ascii_lowercase, 9)) for _ in range(132))
    )
    return root


@pytest.fixture(scope="module")
def command(root):
    (root / "mine.jinja").write_text("<|im_start|>{{ messages[-1].content }}<|im_end|>mine")
    given = ("--prompts", root / "prompts.txt", "--chat-template", root / "mine.jinja", "--max-tokens", 24)
    return ("train", targets.llama(root), *given, *ENGINE)


@pytest.fixture(scope="module")
def collected(root, command):
    """The folder of a run that was killed as its training began."""
    folder = root / "killed"
    with Process(*DRAFTLANE, *command, "-o", folder, cold=False) as run:
        wait_for(lambda: run.assert_alive() or (folder / "work/train.log").exists(), "training", seconds=300)
        assert "Another run" in draftlane(*command, "-o", folder).stderr
        family = psutil.Process(run.popen.pid).children(recursive=True)
        run.popen.kill()
        wait_until_gone(family)
        assert "Time: up to 45 min (--minutes). Disk: at most 0.1 GiB" in run.log.partition("Stage 1")[0]
    return folder


def assert_states_are_the_targets(files, target_folder):
    import torch
    from safetensors.torch import load_file as load_tensors
    from transformers import AutoModelForCausalLM

    from draftlane.training.stages import samples

    target = AutoModelForCausalLM.from_pretrained(target_folder, dtype="float32")
    unnormed = []
    target.model.norm.register_forward_pre_hook(lambda _, given: unnormed.append(given[0]))
    for file in files:
        sample = samples.read(file)
        prompt = sample.tokens[: sample.prompt_tokens].tolist()
        assert (prompt[0], prompt[10:]) == (START, [END, *b"mine"])
        with torch.no_grad():
            output = target(sample.tokens[None], output_hidden_states=True)
        assert output.logits[0, sample.prompt_tokens - 1 : -1].argmax(-1).equal(sample.answer)
        expected = torch.stack([*output.hidden_states[1:4], unnormed[-1]], dim=2)[0]
        torch.testing.assert_close(
            load_tensors(file)["hidden_states"].float(), expected, rtol=0.01, atol=1e-3
        )


def test_the_states_are_the_targets_own_for_its_greedy_answer(collected, command):
    files = list(collected.glob("work/hidden_states/hs_*"))
    assert len(files) == 119
    assert_states_are_the_targets(files[::10], command[1])


@pytest.mark.thorough
@pytest.mark.parametrize("version", [None, "0.36"])
def test_runner_v2_collects_them_too(version, command, tmp_path):
    prompts, folder = tmp_path / "prompts.txt", tmp_path / "drafter"
    prompts.write_text("\n".join(string.ascii_lowercase[start : start + 9] for start in range(5)))
    given = (*command, "--prompts", prompts, "--max-tokens", 8, "--max-num-seqs", 4, "-o", folder)
    with Process(*DRAFTLANE, *given, env=runner_v2.environment(version), cold=False) as run:
        wait_for(lambda: run.assert_alive() or (folder / "work/train.log").exists(), "training", seconds=600)
    files = list(folder.glob("work/hidden_states/hs_*"))
    assert len(files) == 3
    assert_states_are_the_targets(files, command[1])


def fine_tuning(collected, folder, init):
    """The flags of a run that has collected the same answers."""
    record = shutil.copytree(collected, folder) / "training.json"
    stored = json.loads(record.read_text())
    stored["job"]["init"] = str(init)
    record.write_text(json.dumps(stored))
    return "--init", init, "-o", folder


def train_alone(*words, env=None):
    with Process(DRAFTLANE[0], "-c", TRAIN_ALONE, *words, env=env or {}, cold=False) as run:
        assert run.popen.wait(300) == 0, run.log


def loss(folder):
    return json.loads((folder / "training.json").read_text())["trained"]["loss"]


def test_a_killed_run_goes_on_to_a_measured_drafter_that_can_be_fine_tuned(collected, command, tmp_path):
    folder = shutil.copytree(collected, tmp_path / "my drafter")
    result = draftlane(*command, "-o", folder, cold=False)
    assert result.returncode == 0, result.stderr
    assert "Stage 1" not in result.stderr
    assert result.stdout.splitlines()[-1].startswith(
        f"  draftlane serve {command[1]} --speculate 'eagle3:{folder}'"
    )
    assert "--no-mix-ngram" not in result.stdout
    assert not (folder / "work").exists()
    assert result.stdout.splitlines()[-1].strip() in (folder / "README.md").read_text()

    again = draftlane(*command, "-o", folder, "--json")
    assert "Stage" not in again.stderr
    plain, pinned, governed = json.loads(again.stdout)["rows"]
    assert (plain["n"], pinned["n"], governed["n"]) == (0, 3, "auto")
    assert pinned["agreement"] == governed["agreement"] == 1
    assert pinned["per_position"][0] > 0.2, "a drafter that learnt nothing gets about one token in 27"
    assert loss(folder) < 5, "n-gram could earn that share too, and an untrained drafter's loss is over 10"
    assert pinned["variant"] == "--mix-ngram" and "mix-ngram" not in governed["command"]
    assert "--max-tokens (24)" in draftlane(*command, "-o", folder, "--max-tokens", 9).stderr

    train_alone(*command, *fine_tuning(collected, tmp_path / "tuned", folder), "--minutes", 0)
    assert loss(tmp_path / "tuned") < 1.1 * loss(folder), "eight steps cannot learn that from nothing"


@pytest.mark.thorough
@pytest.mark.parametrize("method", ["eagle3", "dflash"])
def test_a_drafter_in_its_authors_format_is_fine_tuned_and_measured_against_itself(method, command, tmp_path):
    init = getattr(drafters, method)(tmp_path)
    weights = load_file(f"{init}/model.safetensors")
    if "d2t" in weights:
        size = json.loads(Path(init, "config.json").read_text())["vocab_size"]
        weights["t2d"] = np.isin(np.arange(size), weights["d2t"] + np.arange(len(weights["d2t"])))
        save_file(weights, f"{init}/model.safetensors")
    folder = tmp_path / "tuned"
    result = draftlane(*command, "--init", init, "-o", folder, "--minutes", 0, cold=False)
    assert result.returncode == 0, result.stderr
    assert f"times as fast as {init}" in result.stdout
    canary = result.stdout.splitlines()[-1].split()
    assert canary[:5] == ["draftlane", "worker", command[1], "--speculate", f"{method}:{folder}"]
    assert canary[-4:] == ["--lane", "canary", "--weight", "5%"]
    new, old = (row for row in from_csv((folder / "sweep.csv").read_bytes()) if row.n == 3)
    assert (new.drafter, old.drafter, new.agreement) == (str(folder), init, 1)
    assert new.mean_accepted_length > 0.9 * old.mean_accepted_length > 1.5


def test_fine_tuning_gives_new_tokens_the_places_of_unused_ones(command):
    import torch
    from speculators.models.eagle3 import Eagle3DraftModel
    from speculators.train.vocab_mapping import build_vocab_mappings_from_distribution
    from transformers import AutoConfig

    from draftlane.training.stages.fine_tuning import refit_vocabulary

    config = AutoConfig.from_pretrained(command[1], num_hidden_layers=1)
    d2t, t2d = build_vocab_mappings_from_distribution({97: 1, 98: 1, 99: 1}, 3, config.vocab_size)
    given = {"draft_vocab_size": 3, "verifier_name_or_path": command[1], "target_layer_ids": [1, 2, 3]}
    given |= {"norm_before_residual": True, "ttt_steps": 1}
    drafter = Eagle3DraftModel.from_training_args(config, t2d=t2d, d2t=d2t, **given)
    head = torch.from_numpy(load_file(f"{command[1]}/model.safetensors")["lm_head.weight"])

    refit_vocabulary(drafter, {99: 5, 120: 2})
    assert (drafter.d2t + torch.arange(3)).tolist() == [97, 99, 120]
    torch.testing.assert_close(drafter.lm_head.weight, head[[97, 99, 120]])

    drafter.lm_head.weight.mul_(2)
    refit_vocabulary(drafter, {121: 5})
    assert (drafter.d2t + torch.arange(3)).tolist() == [97, 99, 120], "a trained head keeps its tokens"


@pytest.mark.parametrize("method", ["dflash", "dspark"])
@pytest.mark.thorough
def test_a_block_drafter_trains_and_serves(method, collected, command, tmp_path):
    folder = shutil.copytree(collected, tmp_path / "drafter")
    record = folder / "training.json"
    record.write_text(record.read_text().replace("eagle3", method))
    env = runner_v2.environment() if method == "dspark" else {}
    train_alone(*command, "-o", folder, "--method", method, env=env)

    with serve(command[1], "--speculate", f"{method}:{folder}", "--depth", 3, *ENGINE, env=env) as server:
        request = {"model": command[1], "messages": [{"role": "user", "content": "abc"}], "max_tokens": 16}
        request |= {"temperature": 0, "speculation": {"report": True}}
        report = json.loads(http("POST", f"{server.url}/v1/chat/completions", request)[2])["speculation"]
    assert report["method"] == method
    assert 0 < report["accepted"] <= report["drafted"]
