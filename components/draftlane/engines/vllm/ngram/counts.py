"""Carries the n-gram drafter's share of the drafts from the engine core to the worker.

vLLM's statistics have no field for a draft's source. These counts must arrive together with the totals that
they are part of, so they ride in lists of those statistics that nothing else reads.
"""

from typing import Any


def count_for_request(metrics: Any, drafted: int, accepted: int) -> None:
    """`metrics` is a `RequestSpecDecodeMetrics` at the level "summary", where its lists are empty."""
    so_far = of_request(metrics)
    metrics.per_step_drafted, metrics.per_step_accepted = [so_far[0] + drafted], [so_far[1] + accepted]


def of_request(metrics: Any) -> tuple[int, int]:
    """Tokens drafted and accepted."""
    return sum(metrics.per_step_drafted), sum(metrics.per_step_accepted)


def count_for_step(stats: Any, drafted: int, accepted: int) -> None:
    """`stats` is a `SpecDecodingStats`. The two counts follow its list by position."""
    so_far = of_step(stats)
    stats.num_draft_tokens_per_pos[stats.num_spec_tokens :] = so_far[0] + drafted, so_far[1] + accepted


def of_step(stats: Any) -> tuple[int, int]:
    drafted, accepted = stats.num_draft_tokens_per_pos[stats.num_spec_tokens :] or (0, 0)
    return drafted, accepted
