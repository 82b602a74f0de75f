"""Which depths get full CUDA graphs. Each costs start time, and memory that the KV cache loses.

vLLM captures a depth only if the speculative config's table of depth by batch size names it, and only up to
the largest batch that it is named for. The scheduler never follows our table. A depth without graphs still
runs, in piecewise mode, and the governor measures what that costs.
"""

from typing import Any

from draftlane.speculation.governor.modes import candidate_depths

DEPTH_TABLE = "num_speculative_tokens_per_batch_size"
DEFAULT_MAX_BATCHES = (128, 256, 1024)
CEILING_BATCH = 64
"""Drafts deeper than the usual pay only in small batches, so their graphs end here."""
MAX_GRAPH_TOKENS = 1024
"""Twice the size at which the target's decode graphs end without a table, on any GPU but Blackwell."""

_SIZE_SETTINGS = (
    "cudagraph_capture_sizes",
    "max_cudagraph_capture_size",
    "decode_cudagraph_capture_request_sizes",
    "max_decode_cudagraph_capture_requests",
)


def graph_depths(usual: int, ceiling: int) -> tuple[int, ...]:
    """At most four, `usual` first. Depths 0 and 1 are cheap: a drafter has no decode graphs for them."""
    other = ceiling
    if usual == ceiling:
        other = max(depth for depth in candidate_depths(ceiling, usual) if depth <= ceiling // 2)
    return tuple(dict.fromkeys((usual, 0, 1, other)))


def capture_table(depths: tuple[int, ...], max_batch: int | None) -> list[list[int]]:
    """The first depth is the usual one. A row lasts until the next begins.

    Deeper ones take the first rows. The others take the last rows before the largest batch, or before each
    that vLLM may default to.
    """
    usual, tops = depths[0], (max_batch,) if max_batch else DEFAULT_MAX_BATCHES
    shallow = [depth for depth in depths if depth <= usual]
    deepest, *deeper = [*sorted((depth for depth in depths if depth > usual), reverse=True), usual]
    first_usual = min(CEILING_BATCH + len(deeper), tops[0] - len(shallow) + 1)
    table = {1: deepest} | dict(zip(range(first_usual, 1, -1), reversed(deeper), strict=False))
    for top in tops:
        table |= zip(range(top, 0, -1), shallow, strict=False)
    return [[batch, batch, depth] for batch, depth in sorted(table.items())]


def has_own_sizes(engine_args: Any) -> bool:
    """Whether the operator chose the batch sizes to capture."""
    sources = (engine_args, engine_args.compilation_config)
    return any(getattr(source, name, None) is not None for source in sources for name in _SIZE_SETTINGS)


def settle(vllm_config: Any, *, keep_sizes: bool) -> None:
    """Finishes our table's work, once vLLM has resolved the model and the capture sizes."""
    compilation = vllm_config.compilation_config
    if _refuses_a_table(vllm_config):
        vllm_config.speculative_config.num_speculative_tokens_per_batch_size = None
    elif compilation.cudagraph_mode.has_full_cudagraphs() and not keep_sizes:
        _thin_request_sizes(compilation, vllm_config.scheduler_config.max_num_seqs)
        if vllm_config.performance_mode != "interactivity":
            _thin_piecewise_sizes(compilation)
        _resolve_again(vllm_config)


def _refuses_a_table(vllm_config: Any) -> bool:
    """Mamba and short convolutions assert that a graph is at the ceiling. GDN and its kin do not."""
    if getattr(vllm_config.kernel_config, "monokernel", False):  # Some models' fused decode kernels.
        return True
    model = vllm_config.model_config
    text = model.hf_text_config
    if getattr(text, "ple_layer_ids", None):  # Short convolutions beside GDN.
        return True
    has_linear_attention = hasattr(text, "linear_conv_kernel_dim") or hasattr(text, "linear_attn_config")
    return bool(model.is_hybrid or model.is_attention_free) and not has_linear_attention


def _thin_request_sizes(compilation: Any, max_batch: int) -> None:
    """vLLM gives each depth the batch sizes of all the others too. Its grid for Blackwell is enough."""
    from vllm.config.compilation import decode_cudagraph_capture_grid

    sizes = compilation.decode_cudagraph_capture_request_sizes
    grid = set(decode_cudagraph_capture_grid(max(sizes, default=0)))
    compilation.decode_cudagraph_capture_request_sizes = [size for size in sizes if size in grid]
    if compilation.max_decode_cudagraph_capture_tokens is None:  # A drafter's own graphs reach `max_batch`.
        compilation.max_decode_cudagraph_capture_tokens = max(MAX_GRAPH_TOKENS, max_batch)


def _thin_piecewise_sizes(compilation: Any) -> None:
    """vLLM adds the token counts of every depth's graphs to its grid, which already covers them."""
    sizes = compilation.prefill_cudagraph_capture_token_sizes
    kept = (1, 2, 4, max(sizes, default=0))
    compilation.prefill_cudagraph_capture_token_sizes = [
        size for size in sizes if size in kept or size % 8 == 0
    ]


def _resolve_again(vllm_config: Any) -> None:
    """The engine core resolves the sizes once more, and refuses totals that do not follow from the parts."""
    compilation = vllm_config.compilation_config
    compilation.cudagraph_capture_sizes = compilation.max_cudagraph_capture_size = None
    vllm_config._set_cudagraph_sizes()
