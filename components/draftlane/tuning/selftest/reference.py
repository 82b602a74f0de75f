"""What the model does with no drafter. It is recorded first, because a GPU holds one server at a time."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from draftlane.errors import DraftlaneError
from draftlane.tuning.compare import Answer
from draftlane.tuning.context_fit import prompts_that_fit
from draftlane.tuning.greedy import answer_greedily
from draftlane.tuning.lanes import LaneHandle
from draftlane.tuning.prompts import Prompt
from draftlane.tuning.selftest.checklist import Checklist
from draftlane.tuning.selftest.result import Check
from draftlane.tuning.selftest.verdicts.output import has_nan
from draftlane.tuning.selftest.workload import WITH_SCHEMA, Workload

SPEED_TRIALS = 3


@dataclass
class Reference:
    """What no open check needs is left empty."""

    workload: Workload
    """With only the prompts that fit."""
    answers: Sequence[Answer] = ()
    schema_answers: Sequence[Answer] = ()
    long_prompts: Sequence[Prompt] = ()
    long_answers: Sequence[Answer] = ()
    cached_tokens: int = 0
    """Of the longest prompt, when it is repeated."""
    block_size: int | None = None
    speeds: dict[int, list[float]] = field(default_factory=dict)
    """By concurrency."""


async def record_reference(
    lane: LaneHandle, workload: Workload, context: int, checklist: Checklist
) -> Reference:
    def needs(*checks: Check) -> bool:
        wanted = [check for check in checks if checklist.is_open(check)]
        if wanted:
            checklist.begin(wanted[0], "recording the reference, with no drafter")
        return bool(wanted)

    reference = Reference(workload)
    if needs(Check.GREEDY, Check.MIX_NGRAM, Check.SCHEMA, Check.BATCH, Check.RESUME, Check.SPEED):
        prompts = await prompts_that_fit(lane, workload.prompts, workload.max_tokens, context)
        workload = reference.workload = replace(workload, prompts=prompts)
        reference.answers = await answer_greedily(lane, prompts, workload.max_tokens, workload.concurrency)
    if needs(Check.SCHEMA):
        few = workload.few
        reference.schema_answers = await answer_greedily(
            lane, few, workload.max_tokens, len(few), **WITH_SCHEMA
        )
    if needs(Check.PREFIX, Check.TRANSFER, Check.CANCEL):
        reference.long_prompts = await workload.long_prompts(lane, context)
        reference.long_answers = await workload.answer_afresh(lane, reference.long_prompts)
    if has_nan([*reference.answers, *reference.long_answers]):
        raise DraftlaneError("Even with no drafter, the engine computes NaN. Try another --dtype.")
    if checklist.is_open(Check.PREFIX):
        setup = lane.status.workers[0].setup
        reference.block_size = setup.block_size if setup else None
        reference.cached_tokens = await cached_on_repeat(lane, reference.long_prompts[-1])
    if needs(Check.SPEED):
        for load in workload.loads:
            reference.speeds[load] = [await workload.speed(lane, load) for _ in range(SPEED_TRIALS)]
    return reference


async def cached_on_repeat(lane: LaneHandle, prompt: Prompt) -> int:
    _, repeated = await answer_greedily(lane, [prompt, prompt], max_tokens=1, concurrency=1)
    return repeated.cached_tokens
