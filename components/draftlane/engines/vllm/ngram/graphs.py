"""Adds the full graphs that our drafts replay to those that the runner has planned for its own.

Where attention allows it, those are the graphs for unequal lengths that vLLM has for adaptive verification.
They are keyed by the number of tokens, so a few dozen fit every step. Wider drafts are padded to one width.
"""

import copy
from typing import Any

from vllm.config import CUDAGraphMode
from vllm.v1.worker.gpu.attn_utils import get_varlen_cudagraph_unsupported_backend

from draftlane.speculation.governor.plan import MAX_CUT_WIDTH, padded_widths


def takes_unequal_drafts(runner: Any) -> bool:
    """Most kernels for latent attention would run them as prefills, and count placeholders as context."""
    if runner.model_config.use_mla:
        return False
    if runner.device.type == "cpu":
        return True
    length = _varlen_query_length(runner)
    return get_varlen_cudagraph_unsupported_backend(runner.attn_groups, runner.vllm_config, length) is None


def plan(runner: Any, model_depth: int) -> None:
    """Call it when the runner has made its graph managers, and before it captures."""
    target = runner.cudagraph_manager
    mode = target.cudagraph_mode
    if not mode.separate_routine() or mode.decode_mode() != CUDAGraphMode.FULL:
        return
    managers = [target]
    # EAGLE and MTP read the target's batch with the target's attention metadata, so they need its shapes.
    drafter = getattr(runner.speculator, "prefill_cudagraph_manager", None)
    if drafter and drafter.decode_max_reqs == target.decode_max_reqs:
        managers.append(drafter)

    varlen = _varlen_query_length(runner) if takes_unequal_drafts(runner) else 0
    widths = [width for width in padded_widths(runner.num_speculative_steps) if width >= varlen]
    uniform = target.decode_max_reqs | {1 + width: runner.max_num_reqs for width in widths}
    if varlen:  # They stand in for all but the model's usual depth, and the steps without drafts.
        uniform = {q: most for q, most in uniform.items() if q in (1, 1 + model_depth) or q > varlen}
    for manager in managers:
        _replan(manager, uniform)
        if varlen:
            _add_varlen_graphs(manager, varlen)


def keep_captured_bound(batch: Any, _output: Any, _state: Any, graph: Any, *_: Any) -> None:
    """Follows `prepare_inputs`. Attention must schedule its work for the tiles that the graph was given."""
    if graph.max_query_len:
        batch.max_query_len = graph.max_query_len


def _varlen_query_length(runner: Any) -> int:
    return 1 + int(min(runner.num_speculative_steps, MAX_CUT_WIDTH))


def _replan(manager: Any, max_requests_by_length: dict[int, int]) -> None:
    manager.decode_max_reqs, manager.decode_query_len = max_requests_by_length, max(max_requests_by_length)
    manager._capture_descs, manager._decode_descs, manager._candidates = {}, {}, {}
    manager._init_candidates()


def _add_varlen_graphs(manager: Any, query_length: int) -> None:
    twin = copy.copy(manager)
    twin.varlen_decode = True
    _replan(twin, {query_length: manager.max_num_reqs})
    most = manager.compilation_config.max_cudagraph_capture_size  # Attention sizes its buffers by this.
    graphs = manager._capture_descs.setdefault(CUDAGraphMode.FULL, [])
    graphs += [graph for graph in twin._capture_descs[CUDAGraphMode.FULL] if graph.num_tokens <= most]
    graphs.sort(key=lambda graph: graph.num_tokens, reverse=True)
    manager.decode_query_len = max(manager.decode_query_len, query_length)
    for key, candidates in twin._candidates.items():
        manager._candidates[key] = [graph for graph in candidates if graph.num_tokens <= most]
