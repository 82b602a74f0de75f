"""The launcher's decisions. tests/cluster runs the scripts themselves."""

import argparse

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from draftlane.cli import frontend
from draftlane.engines.vllm.command_line.secrets import split_secrets
from draftlane.errors import UsageError
from draftlane.launcher import devices
from draftlane.launcher.options import FRONTEND_FLAGS, HTTP_FLAGS, SECRETS, parse_options, read_words
from draftlane.launcher.run import next_pause

WORKERS = [
    ["--max-model-len", "512"],
    ["--enforce_eager"],
    ["--seed", "-1"],
    ["--chat-template", ""],
    ["-sc.method", "ngram"],
    ["--depth=3"],
    ["--mix-ngram"],
    ["--engine", "sim"],
]
OTHERS = [["--http_port", "9000"], ["--dry-run"], ["--max-choices=2"], ["--api_key", "k"], ["--hf-token=k"]]


def options_of(words):
    return parse_options(split_secrets(read_words(words), SECRETS)[0])


@settings(derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(WORKERS + OTHERS)))
def test_the_worker_gets_its_flags_as_typed_and_no_others(arguments):
    options = options_of(["--model=m", "--hardware=cpu", *(word for each in arguments for word in each)])
    expected = [word for each in arguments if each in WORKERS for word in each]
    assert options.worker_flags() == ["--hardware=cpu", *expected]


@pytest.mark.parametrize(
    "words", [["--api-key"], ["--api-key="], ["--api-key", ""], ["--api-key", "--dry-run"]]
)
def test_an_empty_key_is_refused_and_does_not_open_the_server(words):
    with pytest.raises(UsageError, match="--api-key needs a value"):
        options_of(words)


def test_every_flag_of_the_frontend_is_kept_from_the_worker():
    parser = argparse.ArgumentParser(add_help=False)
    frontend.add_arguments(parser)
    flags = {action.option_strings[0] for action in parser._actions}
    assert flags - HTTP_FLAGS - {"--request-plane", "--probe-host", "--probe-port"} <= FRONTEND_FLAGS


def test_the_pause_before_a_restart_doubles_until_a_long_life_resets_it():
    pauses = [0]
    for lifetime in (5, 5, 5, 5, 5, 5, 59, 60):
        pauses.append(next_pause(pauses[-1], lifetime))
    assert pauses[1:] == [1, 2, 4, 8, 16, 30, 30, 1]


@pytest.mark.parametrize(
    ("divide", "flags", "fits", "too_many"),
    [
        (devices.halves, "--gpus 0,1,2,3", "-tp 2", "-tp 4"),
        (devices.halves, "--gpus 0,1,2,3", "--tensor_parallel_size=2", "-tp 2 -pp 2"),
        (devices.halves, "--gpus 0", "-tp 1", "--tensor-parallel-size=2"),
        (devices.whole, "--gpus 0,1", "-dp 2", "-tp 2 -dp 2"),
        (devices.whole, "--gpus 0,1", "-tp 4 --nnodes 2", "-tp 4"),
    ],
)
def test_a_worker_is_refused_more_gpus_than_its_share(divide, flags, fits, too_many):
    divide(options_of(f"--hardware cuda {flags} {fits}".split()))
    with pytest.raises(UsageError, match=r"--tensor-parallel-size .* GPUs for a worker"):
        divide(options_of(f"--hardware cuda {flags} {too_many}".split()))
