"""vLLM resolves a config twice: when the worker makes it, and in the engine core after the handshake.

Draftlane edits it in between, so each plan for a GPU must come through the second time unchanged. The CPU's
platform would turn graphs off, and so answers as an H100's does. test_gpu_release.py runs this file.
"""

import os
import pickle
from dataclasses import asdict
from unittest.mock import patch

import pytest

from draftlane.engines.vllm import environment
from draftlane.engines.vllm.backend import VllmBackend
from draftlane.engines.vllm.command_line.reader import read_flags
from draftlane.engines.vllm.plan import capabilities
from draftlane.planning.args import EngineArgs
from draftlane.planning.hardware import GIB, Devices, Hardware
from draftlane.planning.kv_format import Role
from tests.support.checkpoints import METHODS, write_pair

pytestmark = pytest.mark.skipif(capabilities.installed().has_runner_v1, reason="GPUs do not get this vLLM")

H100 = Devices(Hardware.CUDA, 1, 80 * GIB)
VARIANTS = {
    "pinned": {"depth": 3},
    "shallow": {"max_depth": 2},
    "prefill": {"role": Role.PREFILL},
    "decode": {"role": Role.DECODE},
    "few requests": {"engine_flags": ("--max-num-seqs", "30")},
    "few tokens": {"engine_flags": ("--max-num-seqs", "256", "--max-num-batched-tokens", "2048")},
    "own sizes": {"engine_flags": ("--cudagraph-capture-sizes", "8", "16", "48")},
    "own limit": {"engine_flags": ("--max-cudagraph-capture-size", "128")},
    "decode graphs only": {"engine_flags": ("-cc.cudagraph_mode=FULL_DECODE_ONLY",)},
    "interactive": {"engine_flags": ("--performance-mode", "interactivity")},
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("checkpoints")


@pytest.fixture(autouse=True)
def h100(monkeypatch):
    with patch.dict(os.environ):
        environment.prepare({})
        from vllm.platforms import current_platform

        answers = {
            "is_cpu": False,
            "check_and_update_config": None,
            "support_static_graph_mode": True,
            "get_device_name": "NVIDIA H100 80GB HBM3",
            "get_device_total_memory": H100.memory,
        }
        for name, answer in answers.items():
            monkeypatch.setattr(type(current_platform), name, lambda *_, answer=answer, **__: answer)
        monkeypatch.setattr("draftlane.engines.vllm.backend.find_devices", lambda _: H100)
        monkeypatch.setenv(capabilities.VERSION_VARIABLE, capabilities.installed().version)
        yield


async def as_the_worker_sends_it(target, speculate, engine_flags=(), **options):
    from draftlane.engines.vllm.driver.engine import VllmEngine

    engine_flags += ("--dtype", "bfloat16")
    plan = VllmBackend().check(
        EngineArgs(target, speculate=speculate, engine_flags=read_flags(engine_flags), **options)
    )
    assert plan.errors == []
    engine = VllmEngine(plan.config)
    try:
        return pickle.dumps(engine._vllm_config(await engine._arguments()))
    finally:
        await engine.stop()


def settled(config):
    compilation = config.compilation_config
    graphs = {name: value for name, value in vars(compilation).items() if "cudagraph" in name}
    return graphs, asdict(config.scheduler_config), config.num_speculative_tokens


def assert_survives(sent):
    ours, of_the_core = pickle.loads(sent), pickle.loads(sent)
    assert ours.compilation_config.cudagraph_mode.has_full_cudagraphs()
    assert ours.compilation_config.cudagraph_capture_sizes
    of_the_core.__post_init__()
    assert settled(of_the_core) == settled(ours)


@pytest.mark.parametrize("method", METHODS)
async def test_each_method(method, folder):
    pair = write_pair(method, folder)
    assert_survives(await as_the_worker_sends_it(pair.target, pair.speculate))


@pytest.mark.parametrize("method", ["eagle3", "dflash", "native_mtp"])
async def test_ngram_beside_a_model_drafter(method, folder):
    pair = write_pair(method, folder)
    assert_survives(await as_the_worker_sends_it(pair.target, pair.speculate, mix_ngram=True))


@pytest.mark.parametrize("variant", VARIANTS)
async def test_eagle3_with(variant, folder):
    pair = write_pair("eagle3", folder)
    assert_survives(await as_the_worker_sends_it(pair.target, pair.speculate, **VARIANTS[variant]))
