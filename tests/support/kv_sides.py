"""One side of a KV transfer, planned from a command line as a worker plans it, with no engine started."""

import os
from unittest.mock import patch

import pytest

from draftlane.cli import engine_options, main
from draftlane.engines.vllm import environment
from draftlane.engines.vllm.backend import VllmBackend
from draftlane.engines.vllm.command_line.speculative_config import to_vllm_config


@pytest.fixture(autouse=True)
def vllm_environment():
    with patch.dict(os.environ):
        environment.prepare({})
        yield


def plan(*words):
    return VllmBackend().plan(engine_options.engine_args(*main.parse(["worker", *words])))


def arguments_of(plan, folder):
    """What vLLM's own parser makes of the plan, with the worker's addresses and drafter."""
    from draftlane.engines.vllm.driver import transfer
    from draftlane.engines.vllm.driver.arguments import engine_arguments

    arguments = engine_arguments(plan, folder)
    arguments.speculative_config = plan.speculation and to_vllm_config(plan.speculation)
    transfer.configure(arguments, plan)
    return arguments
