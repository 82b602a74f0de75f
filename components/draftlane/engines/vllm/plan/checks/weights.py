"""Does a checkpoint hold the weights that its config promises?"""

import re

from draftlane.engines.vllm.plan.context import CheckContext
from draftlane.planning.checkpoints import drafters
from draftlane.planning.checkpoints.checkpoint import Checkpoint
from draftlane.planning.finding import Findings, error
from draftlane.speculation.methods import Method

_FIRST_NUMBER = re.compile(r"\.(\d+)\.")
_FETCH_AGAIN = "fetch the whole checkpoint again, config and weights from one revision"


def every_layer(context: CheckContext) -> Findings:
    for model in context.models:
        # An MTP checkpoint has its model's config, and only the layers that come after that model's.
        is_mtp = model is context.drafter and context.method is Method.MTP
        if is_mtp or not model.tensors or not model.layers:
            continue
        matches = [_FIRST_NUMBER.search(name) for name in model.tensors]
        numbers = {int(match[1]) for match in matches if match}
        held = sum(number < model.layers for number in numbers)
        if numbers and held < model.layers and "midlayer.hidden_norm.weight" not in model.tensors:
            problem = f"{model.name} promises {model.layers} layers, and holds {held}"
            yield error("num_hidden_layers", problem, _FETCH_AGAIN)


def embedding_shape(context: CheckContext) -> Findings:
    for model in context.models:
        promised = (model.vocab_size, model.hidden_size)
        for name in ("model.embed_tokens.weight", "embed_tokens.weight"):
            tensor = (model.tensors or {}).get(name)
            if tensor and tensor.is_plain and all(promised) and tensor.shape != promised:
                problem = f"{model.name} holds {list(tensor.shape)}, and its config promises {list(promised)}"
                yield error(name, problem, _FETCH_AGAIN)


def head_tensors(context: CheckContext) -> Findings:
    """A drafter's missing tensor may stay as it was allocated, and then no draft is ever accepted."""
    head = context.aux_head
    if not (head and head.tensors):
        return
    for needed, reason in _needed_tensors(head).items():
        if not any(f".{needed}." in f".{name}." for name in head.tensors):
            yield error(needed, f"{head.name} has no such tensor, though {reason}", _FETCH_AGAIN)
    rows, lm_head = head.integer("draft_vocab_size", "vocab_size"), head.tensors.get("lm_head.weight")
    if rows and lm_head and lm_head.is_plain and lm_head.shape[:1] != (rows,):
        problem = f"its shape is {list(lm_head.shape)}, and the config promises {rows:,} draft tokens"
        yield error("lm_head.weight", problem, _FETCH_AGAIN)


def _needed_tensors(head: Checkpoint) -> dict[str, str]:
    needed = {}
    # Drafters with latent attention have classes of their own, which may name it otherwise.
    if drafters.uses_aux_layers(head) and not head.get("kv_lora_rank"):
        needed["fc"] = "it must fuse the target's layers"
    reduced = head.integer("draft_vocab_size")
    if reduced and head.vocab_size and reduced < head.vocab_size:
        needed["d2t"] = needed["lm_head"] = f"draft_vocab_size is {reduced:,} of {head.vocab_size:,}"
    rank = head.integer("markov_rank")
    if rank:
        needed["markov_head"] = f"markov_rank is {rank}"
    return needed


def native_dspark(context: CheckContext) -> Findings:
    target = context.target
    if context.method is not Method.DSPARK or context.drafter is not None or not target.config:
        return
    is_promised = target.get("dspark_block_size") or target.get("dspark_target_layer_ids")
    is_held = any("markov" in name for name in target.tensors or ())
    if not is_held and (target.tensors or not is_promised):
        problem = f"{target.name} holds no DSpark drafter of its own"
        yield error("--speculate", problem, "name one, as in --speculate dspark:DRAFTER")
