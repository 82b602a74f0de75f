"""Depth and context length, against what the drafter and the scheduler can take."""

from draftlane.engines.vllm.plan.context import CheckContext
from draftlane.planning.checkpoints import drafters
from draftlane.planning.finding import Findings, error, warning
from draftlane.speculation.methods import Method, Speculation

_V1_SAMPLER_DEPTH = 128


def fixed_block(context: CheckContext) -> Findings:
    """Other block drafters only draft badly past their block. These do not load."""
    speculation, head = context.speculation, context.head
    trained = drafters.block_depth(head, Method.DFLASH) if head else None
    if not (speculation and head and trained):
        return
    depth = speculation.max_depth
    if drafters.needs_whole_block(head) and depth != trained:
        problem = f"it is {depth}, and {head.name} drafts exactly {trained} tokens"
        yield error("num_speculative_tokens", problem, "leave it out; --depth or policy can verify fewer")
    elif head.architecture == "LiLiCorrDraftModel" and depth > trained:
        problem = f"it is {depth}, and {head.name} drafts at most {trained} tokens"
        yield error("num_speculative_tokens", problem, f"keep the depth at {trained} or less")


def sampler_depth(context: CheckContext) -> Findings:
    ceiling = context.speculation.ceiling if context.speculation else 0
    if ceiling > _V1_SAMPLER_DEPTH and not context.uses_runner_v2:
        problem = f"it is {ceiling}, and vLLM verifies at most {_V1_SAMPLER_DEPTH} drafts"
        yield error("num_speculative_tokens", problem, f"keep the depth at {_V1_SAMPLER_DEPTH} or less")


def batch_budget(context: CheckContext) -> Findings:
    flag = "--max-num-batched-tokens"
    budget = context.flags.count("max-num-batched-tokens")
    requests = context.flags.count("max-num-seqs") or 1
    speculation = context.speculation
    if budget is None or speculation is None:
        return
    slots = least = _draft_slots(speculation)
    if not context.vllm.block_drafts_take_slots:
        slots, least = int(speculation.method is Method.DRAFT), _lookahead(speculation)
    depth = speculation.start_depth
    needed = requests * (depth + 1 + slots)
    if budget <= least:
        problem = f"it is {budget}, and at depth {speculation.ceiling} the drafter alone takes {least}"
        remedy = "use --no-mix-ngram" if speculation.mixes_ngram else "lower --max-depth"
        yield error(flag, problem, f"raise it, or {remedy}")
    elif budget < needed:
        problem = f"it is {budget:,}, and {requests:,} request(s) at depth {depth} take {needed:,}"
        yield warning(flag, problem, "raise it, or drafts are cut short and requests wait")


def _draft_slots(speculation: Speculation) -> int:
    """What drafting takes of each request's share, as `max_num_new_slots_for_drafting` has it."""
    depth, is_parallel = speculation.ceiling, speculation.options.get("parallel_drafting")
    if speculation.method is Method.DRAFT:
        return depth if is_parallel else 1
    if speculation.method is Method.DFLASH:
        return depth
    return depth - 1 if is_parallel or speculation.method is Method.DSPARK else 0


def _lookahead(speculation: Speculation) -> int:
    """As `num_lookahead_tokens` has it."""
    if speculation.method is Method.DFLASH:
        return speculation.ceiling + 1
    return speculation.ceiling if speculation.method.has_weights else 0


def served_context(context: CheckContext) -> Findings:
    asked, limit = context.requested_max_model_len, context.served.context
    is_waived = (
        "hf-overrides" in context.flags or context.env.get("VLLM_ALLOW_LONG_MAX_MODEL_LEN", "0") != "0"
    )
    if asked and limit and asked > limit and not is_waived:
        problem = f"it is {asked:,}, and {context.target.name} covers {limit:,} positions"
        yield error("--max-model-len", problem, "lower it, or extend the model's RoPE with --hf-overrides")


def drafter_context(context: CheckContext) -> Findings:
    if context.drafter_context:
        yield warning(
            "max_position_embeddings",
            f"the drafter covers {context.drafter_positions:,} positions, and the served context is "
            f"{context.max_model_len:,}",
            f"requests over {context.drafter_context:,} tokens are kept off this worker, so add one with "
            "--speculate off if you need them",
        )
