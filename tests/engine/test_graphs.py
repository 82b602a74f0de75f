"""Counts the CUDA graphs of a GPU launch with vLLM's own planner, which needs no GPU until it captures."""

import copy
import os
from dataclasses import replace
from importlib import import_module
from types import SimpleNamespace
from unittest.mock import patch

import pytest

from draftlane.engines.vllm import environment
from draftlane.engines.vllm.driver.governor_client import GovernorClient
from draftlane.engines.vllm.plan import capabilities, graphs
from draftlane.engines.vllm.plan.graphs import DEPTH_TABLE
from draftlane.speculation.depth import DepthPolicy
from draftlane.speculation.governor.modes import candidate_depths
from draftlane.speculation.governor.plan import MAX_CUT_WIDTH, padded_widths
from draftlane.speculation.methods import Method, NgramConfig, Speculation
from tests.support.checkpoints import write_pair

pytestmark = pytest.mark.skipif(capabilities.installed().has_runner_v1, reason="GPUs do not get this vLLM")

SPECULATORS = "vllm.v1.worker.gpu.spec_decode"
LAUNCHES = [  # method, the recipe's depth, our ceiling
    *[("eagle3", depth, 7) for depth in (1, 2, 3, 4, 5, 7)],
    ("mtp", 4, 7),
    ("mtp", 7, 7),
    ("dflash", 7, 7),
    ("dflash", 11, 11),
    ("dflash", 15, 15),
    ("ngram", 4, 32),
]


@pytest.fixture(scope="module")
def launch(tmp_path_factory):
    """Gives the config that vLLM would resolve on a GPU, for `vllm serve` or for a governed worker."""
    with patch.dict(os.environ):
        environment.prepare({})
        from vllm import EngineArgs
        from vllm.config import CompilationConfig, CompilationMode, CUDAGraphMode
        from vllm.v1.worker.gpu import cudagraph_utils

        folder, configs = tmp_path_factory.mktemp("graphs"), {}

        def resolve(method, depth, ceiling=None, *, requests=1024, model=None, ngram=None, **role):
            if method not in configs:
                pair = write_pair("native_mtp" if method == "mtp" else method, folder)
                drafter = {"method": method, "model": pair.drafter, "num_speculative_tokens": 3}
                args = EngineArgs(pair.target, skip_tokenizer_init=True, speculative_config=drafter)
                configs[method] = args.create_engine_config()
            config = copy.deepcopy(configs[method])
            config.scheduler_config.max_num_seqs = requests
            config.scheduler_config.max_num_batched_tokens = 8192
            config.compilation_config = CompilationConfig(
                mode=CompilationMode.VLLM_COMPILE, cudagraph_mode=CUDAGraphMode.FULL_AND_PIECEWISE
            )
            if model:
                config.model_config.hf_text_config = model
                config.model_config.hf_config.layer_types = None
                config.model_config._model_info = replace(config.model_config._model_info, is_hybrid=True)
                assert config.model_config.is_hybrid

            settings, client = {"num_speculative_tokens": depth}, None
            if ceiling:
                speculation = Speculation(Method(method), None, ceiling, depth, ngram=ngram)
                client = GovernorClient(speculation, DepthPolicy(), folder, **role)
                args = EngineArgs(folder, max_num_seqs=None if requests == 1024 else requests)
                client.configure(args)
                settings = args.speculative_config
            for key in ("num_speculative_tokens", DEPTH_TABLE):
                setattr(config.speculative_config, key, settings.get(key))
            config._set_cudagraph_sizes()
            if client:
                client.adjust(config)
            return config

        manager = cudagraph_utils.CudaGraphManager
        with (
            patch.object(cudagraph_utils, "get_pp_group"),
            patch.object(cudagraph_utils, "current_platform"),
            patch.object(manager, "capture"),
        ):
            yield resolve


@pytest.fixture(params=["Hopper", "Blackwell"])
def gpu(request, launch, monkeypatch):
    """vLLM's capture sizes are the same for every GPU but Blackwell."""
    from vllm.config import compilation
    from vllm.platforms import current_platform

    if request.param == "Blackwell":
        monkeypatch.setattr(current_platform, "is_device_capability_family", lambda family: family == 100)
        defaults = compilation.CUDAGraphCaptureDefaults(1024, 8192, 1024, 8192)  # As its CUDA platform has.
        monkeypatch.setattr(current_platform, "get_cudagraph_capture_defaults", lambda _: defaults)


def target_manager(config):
    from vllm.v1.worker.gpu.cudagraph_utils import ModelCudaGraphManager

    widths = config.get_decode_cudagraph_query_lens(config.uniform_decode_query_len)
    return ModelCudaGraphManager(config, "cpu", config.compilation_config.cudagraph_mode, widths)


def drafter_managers(config):
    """Those that the drafter's own code creates. Its decode loop is taken to be fused, which costs most."""
    from vllm.v1.attention.backend import AttentionCGSupport

    method, depth = config.speculative_config.method, config.num_speculative_tokens
    if method == "ngram":
        return []
    module, name = {"eagle3": ("eagle", "Eagle"), "mtp": ("mtp", "MTP"), "dflash": ("dflash", "DFlash")}[
        method
    ]
    speculator = object.__new__(
        getattr(import_module(f"{SPECULATORS}.{module}.speculator"), f"{name}Speculator")
    )
    vars(speculator).update(
        vllm_config=config,
        device="cpu",
        max_num_reqs=config.scheduler_config.max_num_seqs,
        num_speculative_steps=depth,
        num_query_per_req=1 + depth,
        enable_adaptive_verification=False,
        context_kv_only=False,
        _replicated_pcp_draft=False,
        attn_cg_support=SimpleNamespace(min_cg_support=AttentionCGSupport.ALWAYS),
    )
    speculator.init_cudagraph_manager(config.compilation_config.cudagraph_mode)
    if method == "dflash":
        return [speculator.query_cudagraph_manager]
    if depth == 1:
        return [speculator.prefill_cudagraph_manager]
    has_table = config.speculative_config.uses_dynamic_speculative_decoding()
    speculator.decode_cudagraph_manager.capture(*[None] * 6, specialize_spec_tokens=has_table)
    return [speculator.prefill_cudagraph_manager, speculator.decode_cudagraph_manager]


def planned(manager):
    return [graph for of_a_mode in manager._capture_descs.values() for graph in of_a_mode]


def count(config):
    return sum(len(planned(manager)) for manager in (target_manager(config), *drafter_managers(config)))


def replayed(manager, requests, depth):
    manager._graphs_captured = True
    return manager.dispatch(requests, requests * (1 + depth), 1 + depth, 0, max_query_len=1 + depth)


def full_graphs(manager):
    return {graph for graph in planned(manager) if graph.cg_mode.name == "FULL"}


@pytest.mark.parametrize(("method", "depth", "ceiling"), LAUNCHES)
def test_capture_is_at_most_two_and_a_half_times_that_of_vllm_serve(launch, gpu, method, depth, ceiling):
    ours, theirs = count(launch(method, depth, ceiling)), count(launch(method, depth))
    print(f"{method} at {depth}: {ours} graphs against {theirs}, {ours / theirs:.2f}")
    assert theirs < ours <= 2.5 * theirs


@pytest.mark.parametrize("requests", [1024, 30])
@pytest.mark.parametrize(("depth", "ceiling", "depths"), [(4, 7, (0, 1, 4, 7)), (7, 7, (0, 1, 3, 7))])
def test_small_batches_have_a_full_graph_and_every_graph_has_a_batch(
    launch, requests, depth, ceiling, depths
):
    manager = target_manager(launch("eagle3", depth, ceiling, requests=requests))
    used = {(size, each): replayed(manager, size, each) for size in range(1, requests + 1) for each in depths}
    assert full_graphs(manager) <= set(used.values())
    for (size, each), graph in used.items():
        if size <= min(64, requests - 3):
            assert (graph.cg_mode.name, graph.uniform_token_count) == ("FULL", 1 + each), (size, each)
            assert size <= graph.num_reqs <= size + 7


@pytest.mark.parametrize(("method", "depth", "ceiling"), LAUNCHES)
def test_every_captured_depth_is_one_that_the_governor_can_choose(launch, method, depth, ceiling):
    captured = {
        graph.uniform_token_count - 1 for graph in full_graphs(target_manager(launch(method, depth, ceiling)))
    }
    assert {0, depth} <= captured <= set(candidate_depths(ceiling, depth))


def test_the_usual_depth_has_a_full_graph_wherever_vllm_serve_has_one(launch, gpu):
    ours, theirs = target_manager(launch("eagle3", 4, 7)), target_manager(launch("eagle3", 4))
    covered = [size for size in range(1, 1025) if replayed(theirs, size, 4).cg_mode.name == "FULL"]
    assert len(covered) >= 96
    assert {replayed(ours, size, 4).cg_mode.name for size in covered} == {"FULL"}


def test_a_block_drafter_captures_only_its_own_width(launch):
    [manager] = drafter_managers(launch("dflash", 7, 7))
    assert {graph.uniform_token_count for graph in planned(manager)} == {8}


@pytest.mark.parametrize("method", ["eagle3", "dflash"])
def test_a_prefill_worker_captures_no_more_than_vllm_serve(launch, method):
    assert count(launch(method, 4, 7, only_prefills=True)) == count(launch(method, 7))


def with_our_drafts(config, has_varlen, usual_depth):
    """The target's graphs and EAGLE's, as the worker amends them."""
    from draftlane.engines.vllm.ngram import graphs as ngram_graphs

    [drafter, *_] = drafter_managers(config) or [None]
    runner = SimpleNamespace(
        cudagraph_manager=target_manager(config),
        speculator=SimpleNamespace(prefill_cudagraph_manager=drafter),
        num_speculative_steps=config.num_speculative_tokens,
        max_num_reqs=config.scheduler_config.max_num_seqs,
    )
    with patch.object(ngram_graphs, "takes_unequal_drafts", return_value=has_varlen):
        ngram_graphs.plan(runner, usual_depth)
    return [manager for manager in (runner.cudagraph_manager, drafter) if manager]


@pytest.mark.parametrize("has_varlen", [True, False], ids=["varlen", "uniform"])
@pytest.mark.parametrize(("method", "depth", "ceiling"), [("ngram", 0, 32), ("eagle3", 2, 7)])
def test_every_step_of_our_drafts_has_a_full_graph(launch, gpu, method, depth, ceiling, has_varlen):
    config = launch(method, depth, ceiling, ngram=NgramConfig())
    for manager in with_our_drafts(config, has_varlen, depth):
        most = config.compilation_config.max_cudagraph_capture_size
        assert max(graph.num_tokens for graph in full_graphs(manager)) <= most
        assert replayed(manager, 256, 0).uniform_token_count == 1
        for width in (*padded_widths(32), *candidate_depths(ceiling if depth else 0, depth)):
            assert {replayed(manager, size, width).cg_mode.name for size in range(1, 16)} == {"FULL"}, width
        for requests, tokens in [(2, 5), (2, 17), (40, 97), (128, 500)] if has_varlen else ():
            graph = manager.dispatch(requests, tokens, None, 0, max_query_len=1 + MAX_CUT_WIDTH)
            assert graph.cg_mode.name == "FULL" and tokens <= graph.num_tokens <= 1.6 * tokens


@pytest.mark.parametrize(
    ("method", "depth", "ceiling"), [("ngram", 4, 32), ("eagle3", 2, 7), ("eagle3", 4, 7)]
)
def test_the_default_launch_captures_at_most_two_and_a_half_times_as_much(launch, method, depth, ceiling):
    config = launch(method, depth, ceiling, ngram=NgramConfig())
    managers = [*with_our_drafts(config, True, depth * (method != "ngram")), *drafter_managers(config)[1:]]
    ours, theirs = sum(len(planned(manager)) for manager in managers), count(launch(method, depth))
    print(f"{method} at {depth}: {ours} graphs against {theirs}, {ours / theirs:.2f}")
    assert ours <= 2.5 * theirs


def test_a_fused_drafters_loop_has_a_graph_at_every_depth(launch):
    _, loop = drafter_managers(launch("eagle3", 2, 7, ngram=NgramConfig()))
    assert {graph.num_speculative_tokens for graph in planned(loop)} == {2, 3, 4, 6, 7}


@pytest.mark.parametrize("family", ["NemotronH", "Jamba", "Lfm2"])
def test_mamba_and_short_convolutions_accept_every_graph_of_theirs(launch, family):
    import torch
    import transformers
    from vllm.v1.attention.backends.mamba_attn import BaseMambaAttentionMetadataBuilder

    def capture_all(config):
        builder = SimpleNamespace(num_spec_tokens=7, build=lambda *_, **__: None)
        for graph in full_graphs(target_manager(config)):
            batch = SimpleNamespace(**vars(graph), query_start_loc=torch.zeros(2))
            batch.max_query_len = graph.uniform_token_count
            builder.decode_cudagraph_max_bs = graph.num_reqs
            BaseMambaAttentionMetadataBuilder.build_for_cudagraph_capture(builder, batch)

    hybrid = launch("mtp", 4, 7, model=getattr(transformers, f"{family}Config")())
    assert not hybrid.speculative_config.uses_dynamic_speculative_decoding()
    assert count(hybrid) <= 2.5 * count(launch("mtp", 4))
    capture_all(hybrid)
    with pytest.raises(AssertionError):
        capture_all(launch("mtp", 4, 7))


def test_fused_decode_kernels_are_given_no_table(launch):
    config = launch("eagle3", 4, 7)
    assert config.speculative_config.uses_dynamic_speculative_decoding()
    if not hasattr(config.kernel_config, "monokernel"):
        pytest.skip("this vLLM has none")
    config.kernel_config.monokernel = True
    graphs.settle(config, keep_sizes=False)
    assert not config.speculative_config.uses_dynamic_speculative_decoding()


def test_linear_attention_keeps_its_depths(launch):
    from transformers import Qwen3NextConfig

    manager = target_manager(launch("mtp", 4, 7, model=Qwen3NextConfig()))
    assert {graph.uniform_token_count for graph in full_graphs(manager)} == {1, 2, 5, 8}
