"""Where Draftlane's n-gram drafter runs, where vLLM's does, and what its flags refuse."""

import argparse
import asyncio
import json
import logging
import shlex
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from draftlane.cli import check, engine_options, main, options
from draftlane.engines.backends import get_backend
from draftlane.engines.base import EngineRequest
from draftlane.engines.vllm.command_line.reader import read_flags
from draftlane.errors import DraftlaneError, UsageError
from draftlane.planning.args import EngineArgs
from draftlane.planning.hardware import GIB, MIB, Hardware
from draftlane.planning.kv_format import Connector, Role
from draftlane.speculation.methods import Method, NgramConfig
from tests.support.checkpoints import write_pair
from tests.unit.planning.specimens import deepseek, dflash, dspark, eagle3, hybrid, model, small_model, write


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    checkpoints = {
        "target": model(),
        "head": eagle3(),
        "block": dflash(),
        "markov": dspark(),
        "small": small_model(),
        "short": small_model(max_position_embeddings=2048),
        "one_mtp": deepseek(),
        "three_mtp": deepseek(3),
        "hybrid": hybrid(),
    }
    return {name: write(root / name, checkpoint) for name, checkpoint in checkpoints.items()}


def parse(words, command="check"):
    return main.parse([command, *words])


@pytest.fixture
def words(folders):
    return lambda line: ["--hardware", "cuda", *shlex.split(line.format(**folders))]


@pytest.fixture
def plan(words):
    def plan(line):
        args = engine_options.engine_args(*parse(words(line)))
        return get_backend(args.engine).plan(args)

    return plan


@pytest.mark.parametrize("engine", ["vllm", "sim"])
@pytest.mark.parametrize(
    ("line", "ngram"),
    [
        ("", NgramConfig(512 * MIB, 32)),
        ("--speculate ngram", NgramConfig(512 * MIB, 32)),
        ("--speculate ngram --max-depth 5 --ngram-memory 0", NgramConfig(0, 5)),
        ("--mix-ngram --ngram-memory 64M --max-depth 4", NgramConfig(64 * MIB, 4)),
        ("""--speculative-config '{{"method": "ngram"}}'""", None),
        ("""--speculative-config '{{"method": "draftlane"}}'""", NgramConfig(512 * MIB, 32)),
    ],
)
def test_which_ngram_drafter_runs(plan, engine, line, ngram):
    speculation = plan(f"{{target}} --engine {engine} {line}").speculation
    assert (speculation.method, speculation.ngram) == (Method.NGRAM, ngram)


@pytest.mark.parametrize(
    "spelling",
    ["-sc.method ngram", "--spec-method ngram", "-sc.model [ngram]", """-sc '{{"model": "ngram"}}'"""],
)
def test_vllms_spellings_get_vllms_drafter_with_the_same_defaults(plan, spelling):
    assert plan(f"{{target}} {spelling}").speculation == replace(plan("{target}").speculation, ngram=None)


def test_a_target_with_recurrent_layers_keeps_vllms_drafter(plan):
    speculation = plan("{hybrid} --speculate ngram").speculation
    assert (speculation.method, speculation.ngram) == (Method.NGRAM, None)


@pytest.mark.parametrize(
    ("line", "max_depth", "ceiling"),
    [
        ("{target} --speculate eagle3:{head}", 7, 32),
        ("{target} --speculate eagle3:{head} --max-depth 40", 40, 40),
        ("{target} --speculate dflash:{block} --async-scheduling", 15, 15),
        ("{target} --speculate dspark:{markov} -tp 2", 7, 15),
        ("{target} --speculate draft:{short}", 6, 32),
        ("{target} -sc.model {head} -sc.draft_sample_method greedy", 7, 32),
        ("{one_mtp}", 7, 7),  # It has latent attention.
    ],
)
def test_mixing_adds_longer_drafts_and_changes_nothing_else(plan, line, max_depth, ceiling):
    alone, mixed = plan(f"{line} --no-mix-ngram"), plan(f"{line} --mix-ngram --ngram-memory 1G")
    assert alone.speculation.ngram is None
    assert plan(line) == (alone if "-sc." in line else plan(f"{line} --mix-ngram"))
    assert (mixed.speculation.max_depth, mixed.speculation.ceiling) == (max_depth, ceiling)
    # The lane's name is a digest of these other fields, the drafter's context among them.
    assert mixed == replace(alone, speculation=replace(alone.speculation, ngram=NgramConfig(GIB, ceiling)))


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("{target} --speculate off", "the method is off"),
        ("{target} --speculate ngram", "the method is ngram"),
        ("{target} --speculate suffix", "the method is suffix"),
        ("{target} -sc.method ngram", "the method is ngram"),
        ("{target} -sc.model {head} -sc.draft_sample_method probabilistic", "probabilistic"),
        ("{target} -sc.model {head} -sc.rejection_sample_method block", "block"),
        ("{target} -sc.model {head} -sc.rejection_sample_method synthetic", "synthetic"),
        ("{target} -sc.model {markov} -sc.enable_adaptive_verification true", "adaptive"),
        ("{target} -sc.model {head} -sc.num_speculative_tokens_per_batch_size [[1,8,3]]", "per_batch_size"),
        ("{target} --speculate eagle3:{head} -pp 2", "pipeline parallelism"),
        ("{target} --speculate eagle3:{head} -dp 2", "data parallelism"),
        ("{target} --speculate eagle3:{head} --worker_cls my.Worker", "--worker-cls"),
        ("{target} --speculate eagle3:{head} --scheduler-cls my.Scheduler", "--scheduler-cls"),
        ("{hybrid}", "recurrent layers"),
        ("{three_mtp} --speculate mtp", "several MTP layers"),
    ],
)
def test_mixing_is_refused_even_unchecked(plan, line, cause):
    speculation = plan(f"{line} --skip-check").speculation
    assert not (speculation and speculation.mixes_ngram)
    with pytest.raises(UsageError, match=f"^--mix-ngram .*{cause}"):
        plan(f"{line} --skip-check --mix-ngram")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("--speculate off", "the method is off"),
        ("--speculate suffix", "the method is suffix"),
        ("-sc.method ngram", "vLLM's own"),
        ("--speculate ngram -dp 2", "data parallelism"),
        ("--speculate eagle3:{head} --no-mix-ngram", "--no-mix-ngram"),
        ("--speculate eagle3:{head} -pp 2", "pipeline parallelism"),
        ("-sc.model {head}", "--mix-ngram"),
    ],
)
@pytest.mark.parametrize("flag", ["--ngram-memory 0", "--ngram-memory 1G", "--ngram-state {target}"])
def test_memory_is_refused_where_nothing_would_use_it(plan, line, flag, cause):
    with pytest.raises(UsageError, match=f"^{flag.split()[0]} .*{cause}"):
        plan(f"{{target}} {line} {flag}")


def test_the_state_folder_reaches_the_drafter_whole_and_is_not_made_by_a_check(plan, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert plan("{target} --ngram-state='~/a b/é'").speculation.ngram.state_folder == f"{tmp_path}/a b/é"
    assert not (tmp_path / "a b").exists()
    with pytest.raises(UsageError, match="--ngram-memory 0 turns off"):
        plan("{target} --ngram-state {target} --ngram-memory 0")


@pytest.mark.parametrize(
    ("folder", "cause"), [("''", "it is empty"), ("{target}/config.json/a", "not a folder")]
)
def test_a_state_folder_that_cannot_be_one_is_refused(plan, folder, cause):
    with pytest.raises(UsageError, match=cause):
        plan(f"{{target}} --ngram-state {folder}")


@pytest.mark.parametrize("drafter", ["--speculate suffix", "-sc.method suffix"])
@pytest.mark.parametrize("sharing", ["", "--share-memory user", "--share-memory key", "--share-memory all"])
def test_suffix_decoding_remembers_only_if_all_share(plan, drafter, sharing):
    options = plan(f"{{target}} {drafter} {sharing}").speculation.options
    assert options == ({} if "all" in sharing else {"suffix_decoding_max_cached_requests": 0})


@pytest.mark.parametrize("key", ["suffix_decoding_max_cached_requests", "suffix_decoding_corpus_tokens"])
def test_a_size_for_the_suffix_memory_is_neither_dropped_nor_obeyed_by_default(plan, key):
    with pytest.raises(UsageError, match=f"^{key} .*--share-memory all"):
        plan(f"{{target}} -sc.method suffix -sc.{key} 50")
    assert plan(f"{{target}} -sc.method suffix -sc.{key} 50 --share-memory all").speculation.options == {
        key: 50
    }


@pytest.mark.parametrize("engine", ["vllm", "sim"])
def test_memory_is_refused_above_the_machines(plan, engine):
    with pytest.raises(UsageError, match="this machine has"):
        plan(f"{{target}} --engine {engine} --hardware cpu --skip-check --ngram-memory 900T")


@pytest.mark.parametrize("line", ["{one_mtp} -dp 2", "{target} -dp 2"])
def test_auto_says_when_it_leaves_the_memory_unused(plan, line):
    config = plan(f"{line} --ngram-memory 1G")
    assert config.speculation.ngram is None
    assert "--ngram-memory has no effect" in config.why


@pytest.mark.parametrize("flags", ["-pp 2", "-dp 2 --skip-check", "--worker-cls my.Worker"])
def test_vllms_drafter_stands_in_where_ours_cannot_run(plan, flags, caplog):
    with caplog.at_level(logging.INFO):
        config = plan(f"{{target}} --speculate ngram {flags}")
    assert config.speculation == plan("{target} -sc.method ngram").speculation
    assert "so vLLM's own does" in caplog.text


def test_the_default_says_why_it_does_not_mix(plan, caplog):
    with caplog.at_level(logging.INFO):
        assert plan("{target} --speculate eagle3:{head} -pp 2").speculation.ngram is None
    assert "cannot be fused with the model's under pipeline parallelism" in caplog.text


def test_async_scheduling_does_not_rule_our_drafter_out(plan):
    assert plan("{target} --speculate ngram --async-scheduling").speculation.ngram == NgramConfig()


def test_a_prefill_worker_drops_the_ngram_part(plan):
    flags = "--role prefill --skip-check --ngram-memory 1G"
    assert plan(f"{{target}} --speculate ngram {flags}").speculation is None
    config = plan(f"{{target}} --speculate eagle3:{{head}} --mix-ngram -pp 2 {flags}")
    assert (config.speculation.method, config.speculation.ngram) == (Method.EAGLE3, None)
    assert "--mix-ngram and --ngram-memory have no effect" in config.why


def test_limits_on_verified_tokens_count_the_longer_drafts_and_the_default_keeps_within_them(plan):
    line = "{target} --speculate dspark:{markov} --max-num-batched-tokens 15"
    assert plan(line).speculation.ngram is None
    with pytest.raises(DraftlaneError, match=r"^--max-num-batched-tokens"):
        plan(f"{line} --mix-ngram")


@pytest.mark.parametrize(
    ("line", "row", "ngram"),
    [
        ("", "Draftlane's, with 512 MiB", {"memory_bytes": 512 * MIB, "max_depth": 32, "state_folder": None}),
        (
            "--ngram-memory 0",
            "Draftlane's, with no memory",
            {"memory_bytes": 0, "max_depth": 32, "state_folder": None},
        ),
        ("-sc.method ngram", "vLLM's own", None),
    ],
)
def test_check_says_which_runs_and_prints_a_command_for_vllm_alone(words, capsys, line, row, ngram):
    vllm = {"method": "ngram", "prompt_lookup_min": 2, "prompt_lookup_max": 8, "num_speculative_tokens": 32}
    assert check.run(*parse(words(f"{{target}} {line}"))) == 0
    text = capsys.readouterr().out
    assert f"n-gram   {row}" in text and "as asked" not in text
    assert json.dumps(vllm | {"num_speculative_tokens": 4}) in text  # Without a governor, 32 would be slow.
    check.run(*parse(words(f"{{target}} {line} --json")))
    result = json.loads(capsys.readouterr().out)
    assert (result["ngram"], result["speculative_config"]) == (ngram, vllm)


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("0", 0),
        ("0G", 0),
        ("1048576", MIB),
        ("512M", 512 * MIB),
        ("512m", 512 * MIB),
        ("512 MiB", 512 * MIB),
        ("512MB", 512_000_000),
        ("2Gi", 2 * GIB),
        ("1.5GiB", 1536 * MIB),
    ],
)
def test_sizes(text, size):
    assert options.memory_size(text) == size


@pytest.mark.parametrize(
    ("text", "message"),
    [("512", "below 1 MiB"), ("0.5", "below 1 MiB"), ("1023K", "below 1 MiB")]
    + [(text, "not a size") for text in ("", "-1", "1,5G", "G", "1e9", "2 gigs", "9" * 400)],
)
def test_what_is_no_size_is_refused(text, message):
    with pytest.raises(argparse.ArgumentTypeError, match=message):
        options.memory_size(text)


@settings(max_examples=100, derandomize=True, database=None, deadline=None)
@given(
    st.builds(
        EngineArgs,
        model=st.just("acme/target"),
        engine=st.sampled_from(["vllm", "sim"]),
        engine_flags=st.sampled_from([(), ("-tp", "2", "--enforce-eager")]).map(read_flags),
        speculate=st.sampled_from([None, "off", "eagle3:a b/c"]),
        speculative_config=st.sampled_from([None, '{"method": "ngram"}']),
        depth=st.none() | st.integers(0, 9),
        max_depth=st.none() | st.integers(1, 9),
        ngram_memory=st.sampled_from([None, 0]) | st.integers(MIB, 2**45),
        mix_ngram=st.none() | st.booleans(),
        hardware=st.none() | st.sampled_from(Hardware),
        chat_template=st.sampled_from([None, Path(__file__).absolute()]),
        tool_call_parser=st.sampled_from([None, "none"]),
        reasoning_parser=st.sampled_from([None, "qwen3"]),
        role=st.sampled_from([Role.PREFILL, Role.DECODE]),
        connector=st.none() | st.sampled_from(Connector),
        skip_check=st.booleans(),
    )
)
def test_a_child_server_is_asked_for_the_same_engine(args):
    assert engine_options.engine_args(*parse([args.model, *args.to_flags()], "verify")) == args


@pytest.mark.parametrize(
    ("flags", "uses_prediction", "counts"),
    [
        ({"speculate": "ngram"}, True, (6, 4)),
        ({"speculate": "mtp", "mix_ngram": True}, True, (0, 0)),
        ({"speculative_config": '{"method": "ngram"}'}, False, (0, 0)),
    ],
)
def test_the_simulated_engine_counts_drafts_by_source(tmp_path, flags, uses_prediction, counts):
    target = write_pair("ngram", tmp_path).target
    backend = get_backend("sim")
    args = EngineArgs(
        target, "sim", read_flags(["--sim-accepted", "2", "--sim-step-ms", "0"]), depth=3, **flags
    )
    engine = backend.create_engine(backend.plan(args))

    async def run():
        info = await engine.start()
        outputs = [output async for output in engine.generate(EngineRequest("a", [1, 2], {"max_tokens": 7}))]
        totals = engine.report().spec_decode
        await engine.stop()
        return info, outputs[-1].spec_decode, totals

    info, stats, totals = asyncio.run(run())
    assert info.uses_prediction is uses_prediction
    assert (stats.drafted, stats.accepted) == (6, 4)
    assert (stats.ngram_drafted, stats.ngram_accepted) == counts
    assert totals == stats
