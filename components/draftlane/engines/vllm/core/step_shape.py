"""Tells the decoding in a `SchedulerOutput` from the prefill."""

from collections.abc import Mapping, Sequence, Set
from typing import Any, NamedTuple

from draftlane.speculation.governor.load import Load


class StepShape(NamedTuple):
    load: Load
    drafts: Mapping[str, Sequence[int]]
    """Without the dummies that vLLM pads an arrival with."""
    decode_tokens: int
    prefill_tokens: int
    """A request that arrives with its KV has at least one."""
    arrivals: int


def step_shape(output: Any, opted_out: Set[str]) -> StepShape:
    scheduled, drafts = output.num_scheduled_tokens, output.scheduled_spec_decode_tokens
    cached, arrivals = output.scheduled_cached_reqs, output.scheduled_new_reqs
    computed = dict(zip(cached.req_ids, cached.num_computed_tokens, strict=True))
    if arrivals:
        drafts = {request_id: draft for request_id, draft in drafts.items() if request_id in computed}

    decode_tokens = len(computed) + sum(map(len, drafts.values()))
    if decode_tokens < output.total_num_scheduled_tokens:
        for request_id in [each for each in computed if scheduled[each] > 1 and each not in drafts]:
            del computed[request_id]  # A further chunk of its prompt.
            decode_tokens -= 1

    batch = computed or scheduled
    load = Load(len(batch), sum(batch.values()) // len(batch), len(opted_out & batch.keys()))
    prefill_tokens = output.total_num_scheduled_tokens - decode_tokens
    return StepShape(load, drafts, decode_tokens, prefill_tokens, len(arrivals))
