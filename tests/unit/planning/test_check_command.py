"""`draftlane check` and the launch's own check, on folders."""

import json
import logging
import os
import subprocess
import sys
from pathlib import Path

import pytest

from draftlane.cli import check, engine_options, main
from draftlane.engines.vllm.backend import VllmBackend
from draftlane.errors import DraftlaneError, UsageError
from draftlane.planning.args import EngineArgs
from draftlane.planning.checkpoints.checkpoint import Checkpoint
from draftlane.planning.hardware import Hardware
from tests.support.checkpoints import METHODS, write_pair
from tests.unit.planning.specimens import dflash, model, small_model, speculator, tensor, write


def parse(*argv: str):
    return main.parse(["check", *argv])


def plan(*argv: str):
    return VllmBackend().plan(engine_options.engine_args(*parse(*argv)))


@pytest.fixture
def root(tmp_path_factory) -> Path:
    """Not named after the test: vLLM reads meaning into some words in a path."""
    return tmp_path_factory.mktemp("models")


@pytest.fixture
def target(root) -> str:
    return write(root / "target", small_model())


@pytest.mark.parametrize("method", METHODS)
def test_every_pair_that_the_engine_tests_run_passes(method, root, monkeypatch):
    if method == "suffix":
        pytest.importorskip("arctic_inference")
    pair = write_pair(method, root)
    for name, value in pair.env.items():
        monkeypatch.setenv(name, value)
    result = VllmBackend().check(EngineArgs(pair.target, speculate=pair.speculate, hardware=Hardware.CPU))
    assert [str(finding) for finding in result.findings if finding.severity != "note"] == []


def test_it_imports_no_engine(root):
    folders = write(root / "target", model()), write(root / "block", dflash())
    argv = ["check", folders[0], "--speculate", f"dflash:{folders[1]}", "--hardware", "mi300x", "--json"]
    script = "import sys; from draftlane.cli.main import main; sys.exit(main())"
    done = subprocess.run(
        [sys.executable, "-Ximporttime", "-c", script, *argv], capture_output=True, text=True
    )
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "draftlane.errors" in imported and not imported & {"torch", "vllm", "transformers"}
    result = json.loads(done.stdout)
    assert (done.returncode, result["ok"], result["device_bytes"]) == (0, True, 192 * 2**30)
    assert result["speculative_config"] == {
        "method": "dflash",
        "model": folders[1],
        "num_speculative_tokens": 15,
    }


def test_a_failure_prints_every_finding_and_the_configuration(root, target, capsys):
    drafter = write(root / "block", dflash())
    argv = [target, "--speculate", f"dflash:{drafter}", "--hardware", "cuda", "--hf-token", "hf_secret"]
    assert check.run(*parse(*argv)) == 1
    output = capsys.readouterr().out
    for expected in (
        "expects 4,096, and the target has 1,024",
        "layer 33",
        "vllm serve",
        "Failed: 2 errors.",
    ):
        assert expected in output
    assert "hf_secret" not in output


def test_a_launch_stops_at_errors_unless_told_to_skip(root, target):
    argv = [target, "--speculate", f"dflash:{write(root / 'block', dflash())}"]
    with pytest.raises(DraftlaneError, match=r"(?s)2 checks failed.*--skip-check.*hidden_size.*layer 33"):
        plan(*argv)
    assert plan(*argv, "--skip-check").speculation.max_depth == 15


def test_a_launch_logs_warnings_and_passes_on_the_drafters_limit(root, target, caplog):
    drafter = write(root / "short", small_model(max_position_embeddings=2048))
    with caplog.at_level(logging.WARNING):
        result = plan(target, "--speculate", f"draft:{drafter}", "--depth", "3")
    assert (result.drafter_context, result.depth) == (2044, 3)
    assert "the drafter covers 2,048 positions" in caplog.text


@pytest.mark.parametrize(
    "flags",
    [
        ["-sc", '{"method": "ngram", "num_speculative_tokens": 3}'],
        ["--speculative_config.method", "ngram", "--speculative-config.num_speculative_tokens=3"],
        ["--spec-method", "ngram", "--spec-tokens", "3"],
    ],
)
def test_vllms_other_spellings_of_the_drafter_are_consumed(target, flags):
    result = plan(target, "--hardware", "cuda", *flags, "--enable-auto-tool-choice", "--seed", "1")
    assert (result.speculation.max_depth, result.engine_flags.argv) == (
        3,
        ("--max-model-len", "auto", "--seed", "1"),
    )


def test_a_recipe_brings_parsers_and_a_flag_replaces_them(root):
    argv = [write(root / "Qwen3-8B", small_model()), "--speculate", "off"]
    assert (plan(*argv).tool_call_parser, plan(*argv).reasoning_parser) == ("hermes", "qwen3")
    result = plan(*argv, "--tool-call-parser", "qwen3_xml", "--reasoning-parser", "none")
    assert (result.tool_call_parser, result.reasoning_parser) == ("qwen3_coder", None)


def test_a_speculators_checkpoint_stands_for_its_pair(root):
    target, head = write(root / "target", model()), speculator("eagle3")
    head.config["speculators_config"]["verifier"]["name_or_path"] = target
    result = plan(write(root / "head", head), "--hardware", "cuda")
    assert (result.model, result.speculation.drafter) == (target, str(root / "head"))


def test_a_home_folder_is_expanded_after_the_colon(root, target, monkeypatch):
    monkeypatch.setenv("HOME", str(root))
    assert plan(target, "--speculate", "draft:~/target").speculation.drafter == target


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (["a/b", "--model", "c/d"], "drop --model"),
        (["a/b", "--uds", "/run/vllm.sock"], "--host and --port"),
        (["a/b", "c/d"], "one model"),
    ],
)
def test_a_wrong_call_reads_no_file(argv, message):
    with pytest.raises(UsageError, match=message):
        plan(*argv)


def index(folder: Path, *shards: str) -> None:
    weight_map = {f"tensor.{shard}": shard for shard in shards}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))


def rewrite(path: Path, change) -> None:
    path.write_bytes(change(path.read_bytes()))


CONFIG, WEIGHTS = "config.json", "model.safetensors"
DAMAGE = {
    "is not valid JSON .* line": lambda at: rewrite(at / CONFIG, lambda data: data[:90]),
    "is empty": lambda at: (at / CONFIG).write_text("\n"),
    "holds no JSON object": lambda at: (at / CONFIG).write_text("[]"),
    "without a byte order mark": lambda at: rewrite(at / CONFIG, lambda data: b"\xef\xbb\xbf" + data),
    "not plain UTF-8": lambda at: rewrite(at / CONFIG, lambda data: data.decode().encode("utf-16")),
    "hidden_size in config.json is '1024'": lambda at: rewrite(
        at / CONFIG, lambda d: d.replace(b"1024", b'"1024"')
    ),
    "or a decimal point": lambda at: rewrite(at / CONFIG, lambda data: data.replace(b"1024", b"1024.0")),
    "has no config.json": lambda at: (at / CONFIG).unlink(),
    "is truncated: 1,000,000 bytes": lambda at: os.truncate(at / WEIGHTS, 10**6),
    "is truncated: 20 bytes": lambda at: os.truncate(at / WEIGHTS, 20),
    "is truncated: 0 bytes": lambda at: os.truncate(at / WEIGHTS, 0),
    "git lfs pull": lambda at: (at / WEIGHTS).write_text("version 1\noid sha256:0\nsize 9\n"),
    "no valid safetensors header": lambda at: (at / WEIGHTS).write_text("<html>Not found</html>"),
    "has no valid safetensors": lambda at: (at / WEIGHTS).write_bytes(b"\2\0\0\0\0\0\0\0[]"),
    "lacks 1 of the 2 files": lambda at: index(at, WEIGHTS, "second.safetensors"),
    "cannot read .*gone.safetensors": lambda at: (at / "gone.safetensors").symlink_to(at / "nowhere"),
    "there is no folder": lambda at: at.rename(at.with_name("moved")),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_damaged_checkpoint_gets_one_line(target, message):
    DAMAGE[message](Path(target))
    with pytest.raises(DraftlaneError, match=message) as caught:
        plan(target)
    assert "\n" not in str(caught.value) and not isinstance(caught.value, UsageError)


def test_skipping_the_check_lets_vllm_try_a_checkpoint_that_we_cannot_read(target):
    os.truncate(Path(target, WEIGHTS), 20)
    assert plan(target, "--skip-check").model == target


def test_the_estimate_counts_every_expert_at_the_served_dtype(root, capsys):
    experts = {
        f"model.layers.0.mlp.experts.{n}.up_proj.weight": tensor(64, 64, dtype="F32") for n in range(12)
    }
    folder = write(root / "experts", Checkpoint("", model(num_hidden_layers=1).config, experts))
    check.run(*parse(folder, "--hardware", "cuda", "-tp", "2", "--json"))
    assert json.loads(capsys.readouterr().out)["weight_bytes_per_device"] == 12 * 64 * 64 * 2 // 2


def test_a_sentence_transformers_folder_is_refused(target):
    modules = [{"idx": 1, "path": "1_Pooling", "type": "sentence_transformers.models.Pooling"}]
    Path(target, "modules.json").write_text(json.dumps(modules))
    with pytest.raises(DraftlaneError, match=r"is an embedding model.*`vllm serve`"):
        plan(target)


def test_files_that_vllm_ignores_are_ignored(target):
    Path(target, "._model.safetensors").write_bytes(b"\0\5\26\7")
    assert plan(target).model == target
    Path(target, "consolidated.safetensors").write_bytes(b"")
    index(Path(target), WEIGHTS)
    assert plan(target).model == target


def test_weights_need_not_be_safetensors_or_exist_when_vllm_makes_them_up(target):
    Path(target, WEIGHTS).unlink()
    with pytest.raises(DraftlaneError, match="no weights"):
        plan(target)
    assert plan(target, "--load-format", "dummy").model == target
    Path(target, "pytorch_model.bin").touch()
    assert plan(target).model == target
