"""Does a checkpoint hold the weights that its config promises?"""

import re

from draftlane.engines.vllm.context import CheckContext
from draftlane.planning.checkpoints import drafters, mtp
from draftlane.planning.checkpoints.checkpoint import Checkpoint
from draftlane.planning.finding import Findings, error, warning
from draftlane.speculation.methods import Method

_FIRST_NUMBER = re.compile(r"\.(\d+)\.")
_FETCH_AGAIN = "fetch the whole checkpoint again, config and weights from one revision"


def _models(context: CheckContext) -> list[Checkpoint]:
    return [context.served, context.drafter] if context.drafter else [context.served]


def present(context: CheckContext) -> Findings:
    for model in _models(context):
        if model.tensors is not None and not model.tensors:
            fix = "download them, or pass --load-format dummy to check the configs alone"
            yield error("weights", f"{model.name} has a config.json but no weights", fix)


def every_layer(context: CheckContext) -> Findings:
    for model in _models(context):
        # An MTP checkpoint has its model's config, and only the layers that come after that model's.
        if (
            not model.tensors
            or not model.layers
            or (model is context.drafter and context.method is Method.MTP)
        ):
            continue
        held = {int(found[1]) for name in model.tensors if (found := _FIRST_NUMBER.search(name))}
        missing = model.layers - sum(layer < model.layers for layer in held)
        if held and missing and "midlayer.hidden_norm.weight" not in model.tensors:
            problem = f"{model.name} promises {model.layers} layers, and holds {model.layers - missing}"
            yield error("num_hidden_layers", problem, _FETCH_AGAIN)


def embedding_shape(context: CheckContext) -> Findings:
    for model in _models(context):
        promised = (model.vocab_size, model.hidden_size)
        for name in ("model.embed_tokens.weight", "embed_tokens.weight"):
            tensor = (model.tensors or {}).get(name)
            if tensor and tensor.is_plain and all(promised) and tensor.shape != promised:
                problem = f"{model.name} holds {list(tensor.shape)}, and its config promises {list(promised)}"
                yield error(name, problem, _FETCH_AGAIN)


def head_tensors(context: CheckContext) -> Findings:
    """vLLM leaves a missing tensor of a drafter as it was allocated, and then no draft is ever accepted."""
    head = context.head
    if not (head and head.tensors and context.method and context.method.reads_aux_layers):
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
    if drafters.reads_taps(head) and not head.get("kv_lora_rank"):
        needed["fc"] = "it must fuse the target's layers"
    reduced = head.integer("draft_vocab_size")
    if reduced and head.vocab_size and reduced < head.vocab_size:
        needed["d2t"] = needed["lm_head"] = f"draft_vocab_size is {reduced:,} of {head.vocab_size:,}"
    if rank := head.integer("markov_rank"):
        needed["markov_head"] = f"markov_rank is {rank}"
    return needed


def native_mtp(context: CheckContext) -> Findings:
    model = context.draft_source
    if context.method is not Method.MTP or model is None or not model.config:
        return
    if drafters.trained_method(model) not in (Method.DRAFT, None):
        return  # a checkpoint of MTP layers alone, or one that another rule refuses
    promised, is_held = mtp.promised_layers(model), bool(mtp.mtp_tensors(model))
    others = "name a separate drafter, as in mtp:ASSISTANT for Gemma 4, or use --speculate ngram"
    if model.model_type == "deepseek_v41":
        yield error("--speculate", "the mtp weights of DeepSeek-V4.1 are DSpark's", "pass --speculate dspark")
    elif promised and model.tensors and not is_held:
        problem = f"{model.name} promises {promised[1]} MTP layer(s), and holds no MTP tensor"
        yield error(promised[0], problem, f"use a copy that kept them, {others}")
    elif not promised and not is_held and (model.tensors or not mtp.is_mtp_family(model)):
        yield error("num_nextn_predict_layers", f"{model.name} has no MTP layer", others)
    elif not mtp.is_mtp_family(model):
        problem = f"vLLM 0.32 has no MTP drafter for {model.model_type or model.architecture}"
        yield warning("model_type", problem, "a later vLLM may have one")


def native_dspark(context: CheckContext) -> Findings:
    target = context.target
    if context.method is not Method.DSPARK or context.drafter is not None or not target.config:
        return
    is_promised = target.get("dspark_block_size") or target.get("dspark_target_layer_ids")
    is_held = any("markov" in name for name in target.tensors or ())
    if not is_held and (target.tensors or not is_promised):
        problem = f"{target.name} holds no DSpark drafter of its own"
        yield error("--speculate", problem, "name one, as in --speculate dspark:DRAFTER")
