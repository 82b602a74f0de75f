"""Can vLLM load these checkpoints as a pair?"""

from draftlane.engines.vllm.plan.checks.pairing import OTHER_DRAFTER
from draftlane.engines.vllm.plan.context import CheckContext
from draftlane.planning.checkpoints import drafters, mtp
from draftlane.planning.finding import Findings, error, note, warning
from draftlane.speculation.methods import Method

_PADDING = 0.01
"""Models that share a tokenizer pad its vocabulary differently, by less than this share."""


def vocabulary(context: CheckContext) -> Findings:
    """A head's `draft_vocab_size` may be smaller, and is not compared: `d2t` maps it to the target's."""
    draft_size = context.drafter.vocab_size if context.drafter else None
    target_size = context.served.vocab_size
    if not draft_size or not target_size or draft_size == target_size:
        return
    problem = f"the drafter has {draft_size:,} tokens, and the target {target_size:,}"
    has_rows_for_its_mask = context.method is Method.DSPARK and draft_size > target_size
    if context.method is Method.DRAFT:
        if not context.options.get("use_heterogeneous_vocab"):
            fix = "use another drafter"
            if "use_heterogeneous_vocab" in context.vllm.speculative_keys:
                fix += ', or set "use_heterogeneous_vocab": true in --speculative-config'
            yield error("vocab_size", problem, fix)
    elif abs(draft_size - target_size) > _PADDING * target_size:
        yield error("vocab_size", problem, OTHER_DRAFTER)
    elif not has_rows_for_its_mask:
        fix = "that is harmless if they share a tokenizer and differ in padding"
        yield warning("vocab_size", problem, fix)


def aux_layers_are_distinct(context: CheckContext) -> Findings:
    head, layers = context.aux_head, context.served.layers
    if not (head and head.config and layers and drafters.uses_aux_layers(head)):
        return
    aux = drafters.aux_layers(head)
    defaults = {layer for layer in (2, layers // 2, layers - 3) if 0 <= layer <= layers}
    if aux is None and len(defaults) < 3:
        yield error(
            "eagle_aux_hidden_state_layer_ids",
            f"the drafter names no layers, and vLLM's default three are not distinct in a target of {layers}",
            "add the layers that it was trained on to its config.json",
        )
    elif aux and not aux.missing_from(layers) and len(set(aux.layers)) < len(aux.layers):
        problem = f"{list(aux.layers)} names a layer twice, and vLLM hands over each only once"
        yield error(aux.field, problem, "list the distinct layers that the drafter was trained on")


def aux_layers_are_counted(context: CheckContext) -> Findings:
    count = context.drafter_overrides.get("num_aux_hidden_states")
    if count and context.head and context.head.get("num_aux_hidden_states") != count:
        problem = f"the drafter reads {count} layers, and Draftlane tells vLLM so, which would assume 3"
        yield note(
            "num_aux_hidden_states", problem, "under `vllm serve`, set it in the drafter's config.json"
        )


def unread_drafters(context: CheckContext) -> Findings:
    for message in context.unread_drafters:
        cause, _, fix = message.partition("; ")
        problem = f"auto runs {context.method or 'no drafter'} in place of a recipe's drafter: {cause}"
        yield warning("--speculate", problem, fix or "name a drafter to choose for yourself")


def has_weights(context: CheckContext) -> Findings:
    for model in context.models:
        if model.tensors is not None and not model.tensors:
            fix = "download them, or pass --load-format dummy to check the configs alone"
            yield error("weights", f"{model.name} has a config.json but no weights", fix)


def native_mtp(context: CheckContext) -> Findings:
    model = context.draft_source
    if context.method is not Method.MTP or model is None or not model.config:
        return
    others = "name a separate drafter, as in mtp:ASSISTANT for Gemma 4, or use --speculate ngram"
    if field := mtp.switched_off_by(model):
        yield error(field, f"it is 0, so vLLM builds no MTP layer for {model.name}", others)
        return
    if drafters.trained_method(model) not in (Method.DRAFT, None):
        return  # a checkpoint of MTP layers alone, or one that another rule refuses
    promised, is_held = mtp.promised_layers(model), bool(mtp.mtp_tensors(model))
    if model.model_type == "deepseek_v41":
        yield error("--speculate", "the mtp weights of DeepSeek-V4.1 are DSpark's", "pass --speculate dspark")
    elif promised and model.tensors and not is_held:
        field, count = promised
        problem = f"{model.name} promises {count} MTP layer(s), and holds no MTP tensor"
        yield error(field, problem, f"use a copy that kept them, {others}")
    elif not promised and not is_held and (model.tensors or not mtp.is_mtp_family(model)):
        yield error("num_nextn_predict_layers", f"{model.name} has no MTP layer", others)
    elif not mtp.is_mtp_family(model):
        problem = f"Draftlane knows of no MTP drafter for {model.model_type or model.architecture}"
        yield warning("model_type", problem, "your vLLM may have one, or else will not start")
