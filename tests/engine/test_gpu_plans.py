"""Plans for GPUs, held to vLLM's own memory arithmetic, config classes and model registry."""

import json
import shutil
import sys
from pathlib import Path

import pytest

from draftlane.engines.vllm.backend import VllmBackend
from draftlane.engines.vllm.command_line.reader import read_flags
from draftlane.engines.vllm.command_line.speculative_config import to_vllm_config
from draftlane.engines.vllm.plan.capabilities import RELEASES
from draftlane.planning.args import EngineArgs
from draftlane.planning.checkpoints.checkpoint import Checkpoint
from draftlane.planning.hardware import GIB, Devices, Hardware
from tests.support import runner_v2, warm
from tests.support.checkpoints import drafters, targets
from tests.support.processes import http, serve
from tests.unit.planning import specimens

LLAMA_8B = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "num_hidden_layers": 32,
    "vocab_size": 128_256,
    "max_position_embeddings": 131_072,
}
OVERHEAD = 2 * GIB
"""What vLLM's profiling run is taken to find in use, beside the weights."""
CARDS = {
    "24 GB": (24, 0.92, 32_768),
    "32 GB": (32, 0.92, 65_536),
    "half an H100": (79.6, 0.42, 65_536),
    "40 GB": (40, 0.92, 131_072),
    "an H100": (79.6, 0.92, 131_072),
}
SPECULATORS = {
    "speculators_config": {
        "proposal_methods": [{"speculative_tokens": 3}],
        "verifier": {"name_or_path": "a/b"},
    },
    "transformer_layer_config": {"model_type": "llama", **targets.CONFIG},
    "mask_token_id": 1,
    "model_type": None,
}
DRAFTERS = {
    "eagle3": ("eagle3", {}),
    "llama": ("eagle3", {"architectures": ["LlamaForCausalLM"]}),
    "speculators": ("eagle3", SPECULATORS | {"speculators_model_type": "eagle3"}),
    "dflash": ("dflash", {}),
}
UNLOADABLE = {
    "p-eagle": ("eagle3", {"architectures": ["PEagleDraftModel"]}),
    "p-eagle-llama": ("eagle3", {"architectures": ["PeagleLlamaForCausalLM"]}),
    "domino": ("dflash", {"architectures": ["DominoDraftModel"]}),
    "suffixed": ("dflash", {"architectures": ["Qwen3DFlashDraftModel"]}),
    "speculators-domino": ("dflash", SPECULATORS | {"speculators_model_type": "domino"}),
    "speculators-mistral": (
        "eagle3",
        SPECULATORS
        | {"speculators_model_type": "eagle3"}
        | {"transformer_layer_config": {"model_type": "mistral", **targets.CONFIG}},
    ),
    "no-layers": ("mtp", {"num_nextn_predict_layers": 0}),
}


def edit_config(folder, changes):
    """A key that is given as None is removed."""
    file = Path(folder, "config.json")
    config = json.loads(file.read_text()) | changes
    file.write_text(json.dumps({key: value for key, value in config.items() if value is not None}))
    return str(folder)


def check(model, devices, *flags, speculate="off"):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("draftlane.engines.vllm.backend.find_devices", lambda _: devices)
        return VllmBackend().check(EngineArgs(model, engine_flags=read_flags(flags), speculate=speculate))


@pytest.fixture(scope="module")
def plans(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    config = specimens.QWEN3 | LLAMA_8B
    weights = specimens.layers("model.layers", 32) | {"lm_head.weight": specimens.tensor(4 * GIB // 2)}
    big = specimens.write(root / "8b", Checkpoint("", config, weights))
    plans = {}
    for name, (size, share, _) in CARDS.items():
        card = Devices(Hardware.CUDA, 1, int(size * GIB))
        plans[name] = check(big, card, "--gpu-memory-utilization", str(share))

    llama = targets.llama(root)
    originals = {"eagle3": drafters.eagle3(root), "dflash": drafters.dflash(root), "mtp": targets.mimo(root)}
    for index, (name, (method, changes)) in enumerate((DRAFTERS | UNLOADABLE).items()):
        folder = edit_config(shutil.copytree(originals[method], root / str(index)), changes)
        target, speculate = (folder, "mtp") if method == "mtp" else (llama, f"{method}:{folder}")
        plans[name] = check(target, specimens.CUDA, speculate=speculate)
    return plans


@pytest.fixture(scope="module")
def vllm(plans, tmp_path_factory):
    def argv(config):
        drafter = ["-sc", json.dumps(to_vllm_config(config.speculation))] if config.speculation else []
        return ["--model", config.model, *config.engine_flags.argv, *drafter, "--skip-tokenizer-init"]

    question = {"drafters": {name: argv(plans[name].config) for name in DRAFTERS | UNLOADABLE}, "cards": {}}
    for name, (size, share, _) in CARDS.items():
        room = int(size * GIB * share) - plans[name].weight_bytes_per_device - OVERHEAD
        question["cards"][name] = argv(plans[name].config), room
    question["cards"]["unfitted"] = argv(plans["an H100"].config), question["cards"]["24 GB"][1]
    file = tmp_path_factory.mktemp("vllm") / "exchange.json"
    file.write_text(json.dumps(question))
    warm.run("tests.engine.test_gpu_plans", file, env=runner_v2.environment(RELEASES[-1].version))
    return json.loads(file.read_text())


@pytest.mark.parametrize("card", CARDS)
def test_the_default_context_fits_the_card_and_stays_whole_where_it_can(card, plans, vllm):
    assert plans[card].errors == []
    assert plans[card].config.nominal_context(vllm["cards"][card]) == CARDS[card][2]


def test_the_whole_context_does_not_fit_a_small_card(plans, vllm):
    assert "KV cache is needed" in vllm["cards"]["unfitted"]
    card = Devices(Hardware.CUDA, 1, 24 * GIB)
    (refusal,) = check(plans["24 GB"].config.model, card, "--max-model-len", "128K").errors
    assert "16.0 GiB" in refusal.problem and "(16.0 GiB KV" in vllm["cards"]["unfitted"]


@pytest.mark.parametrize("name", DRAFTERS)
def test_both_accept_a_drafter(name, plans, vllm):
    assert (plans[name].errors, vllm["drafters"][name]) == ([], True)


@pytest.mark.parametrize("name", UNLOADABLE)
def test_both_refuse_a_drafter(name, plans, vllm):
    assert plans[name].errors and vllm["drafters"][name] is not True


def test_the_record_of_drafter_classes_is_the_registrys(vllm):
    in_some = {name for release in RELEASES for name in release.drafter_classes}
    assert in_some & set(vllm["registry"]) == RELEASES[-1].drafter_classes


def count_drafts(server):
    assert http("PATCH", f"{server.url}/draftlane/policy", {"depth": 2})[0] == 200
    request = {"model": "tiny", "prompt": "abc", "max_tokens": 12, "temperature": 0}
    status, _, body = http(
        "POST", f"{server.url}/v1/completions", request | {"speculation": {"report": True}}
    )
    assert status == 200, body
    return json.loads(body)["speculation"]["accepted"]


def test_a_gpus_plan_serves_a_head_of_two_aux_layers_in_the_context_that_fits(tmp_path):
    flags = ("--speculate", f"eagle3:{drafters.eagle3(tmp_path, (1, 3))}", "--served-model-name", "tiny")
    flags += ("--hardware", "cuda", "--dtype", "float32", "--enforce-eager", "--gpu-memory-utilization", 0.1)
    flags += ("--num-gpu-blocks-override", 7, "--block-size", 128, "--kv-cache-memory-bytes", "64M")
    with serve(targets.llama(tmp_path), *flags, env={"TORCHDYNAMO_DISABLE": "1"}) as server:
        assert count_drafts(server) > 0
        assert server.lanes()[0]["context_length"] == 768
        assert "The context is cut from 4096 to 768 tokens" in server.log


@pytest.mark.thorough
@pytest.mark.parametrize("version", [None, "0.36"])
def test_runner_v2_serves_a_head_whose_four_aux_layers_are_nested(version, tmp_path):
    key = "eagle_aux_hidden_state_layer_ids"
    head = edit_config(
        drafters.eagle3(tmp_path, (1, 2, 3, 4)), {"eagle_config": {key: [1, 2, 3, 4]}, key: None}
    )
    flags = ("--speculate", f"eagle3:{head}", "--served-model-name", "tiny", "--dtype", "float32")
    flags += ("--max-model-len", 128, "--max-num-seqs", 2, "--max-depth", 2)
    with serve(targets.llama(tmp_path), *flags, env=runner_v2.environment(version)) as server:
        assert count_drafts(server) > 0


def answer(question):
    from draftlane.engines.vllm import environment

    environment.prepare({})
    import torch
    from vllm.engine.arg_utils import AsyncEngineArgs
    from vllm.model_executor.models import ModelRegistry
    from vllm.utils.argparse_utils import FlexibleArgumentParser
    from vllm.v1 import kv_cache_interface as kv
    from vllm.v1.core.kv_cache_planning import get_global_kv_cache_groups, plan_kv_cache
    from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager

    parser = AsyncEngineArgs.add_cli_args(FlexibleArgumentParser(allow_abbrev=False))
    registry = list(ModelRegistry.get_supported_archs())

    def configure(argv):
        return AsyncEngineArgs.from_cli_args(parser.parse_args(argv)).create_engine_config()

    def fitted_context(argv, room):
        config = configure(argv)
        config.cache_config.kv_cache_layout = "LBNHC"  # The engine core would ask the attention backends.
        model = config.model_config
        shape = {"num_kv_heads": model.get_total_num_kv_heads(), "head_size": model.get_head_size()}
        spec = kv.AttentionSpec(block_size=16, dtype=torch.bfloat16, **shape)
        layer = kv.KVCacheLayerConfig(
            kv.ManagerConfig(FullAttentionManager, FullAttentionManager.Params()), spec
        )
        layers = [{f"layers.{index}.attn": layer for index in range(32)}]
        plan_kv_cache(config, layers, [room], get_global_kv_cache_groups(config, layers))
        return model.max_model_len

    def has_class(argv):
        draft = configure(argv).speculative_config.draft_model_config
        return not set(draft.architectures).isdisjoint(registry)

    def outcome(function, *arguments):
        try:
            return function(*arguments)
        except Exception as error:
            return repr(error)

    return {
        "cards": {name: outcome(fitted_context, *case) for name, case in question["cards"].items()},
        "drafters": {name: outcome(has_class, argv) for name, argv in question["drafters"].items()},
        "registry": registry,
    }


if __name__ == "__main__":
    exchange = Path(sys.argv[1])
    exchange.write_text(json.dumps(answer(json.loads(exchange.read_text()))))
