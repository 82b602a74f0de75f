"""Was the drafter made for this target?"""

from draftlane.engines.vllm.context import CheckContext
from draftlane.planning.checkpoints import drafters
from draftlane.planning.finding import Findings, error, warning
from draftlane.speculation.methods import Method

_OTHER_DRAFTER = "use a drafter that was trained for this target"
_PADDING = 0.01
"""Models that share a tokenizer pad its vocabulary differently, by less than this share."""


def hidden_size(context: CheckContext) -> Findings:
    expected = drafters.target_width(context.head) if context.head else None
    actual = context.served.hidden_size
    if expected and actual and expected[1] != actual:
        field, width = expected
        yield error(field, f"the drafter expects {width:,}, and the target has {actual:,}", _OTHER_DRAFTER)


def vocabulary(context: CheckContext) -> Findings:
    """A head's `draft_vocab_size` may be smaller, and is not compared: `d2t` maps it to the target's."""
    ours, theirs = context.drafter.vocab_size if context.drafter else None, context.served.vocab_size
    if not ours or not theirs or ours == theirs:
        return
    problem = f"the drafter has {ours:,} tokens, and the target {theirs:,}"
    if context.method is Method.DRAFT:
        if not context.options.get("use_heterogeneous_vocab"):
            fix = 'use another drafter, or set "use_heterogeneous_vocab": true in --speculative-config'
            yield error("vocab_size", problem, fix)
    elif abs(ours - theirs) > _PADDING * theirs:
        yield error("vocab_size", problem, _OTHER_DRAFTER)
    elif not (context.method is Method.DSPARK and ours > theirs):  # DSpark may add rows, for its mask
        yield warning(
            "vocab_size", problem, "that is harmless if they share a tokenizer and differ in padding"
        )


def tapped_layers(context: CheckContext) -> Findings:
    head, layers = context.head, context.served.layers
    if not (
        head and layers and context.method and context.method.reads_aux_layers and drafters.reads_taps(head)
    ):
        return
    if taps := drafters.taps(head):
        if missing := taps.missing_from(layers):
            problem = (
                f"the drafter reads layer {', '.join(map(str, missing))}, and the target has {layers} layers"
            )
            yield error(taps.field, problem, _OTHER_DRAFTER)
        elif len(set(taps.layers)) < len(taps.layers):
            problem = f"{list(taps.layers)} names a layer twice, and vLLM hands over each only once"
            yield error(taps.field, problem, "list the distinct layers that the drafter was trained on")
    elif head.config and len({tap for tap in (2, layers // 2, layers - 3) if 0 <= tap <= layers}) < 3:
        yield error(
            "eagle_aux_hidden_state_layer_ids",
            f"the drafter names no layers, and vLLM's default three are not distinct in a target of {layers}",
            "add the layers that it was trained on to its config.json",
        )


def trained_on_as_many_layers(context: CheckContext) -> Findings:
    """Neighbouring models can agree in width and vocabulary, and then only this tells them apart."""
    if context.head is None or (taps := drafters.taps(context.head)) is None:
        return
    trained, layers = context.head.integer("num_target_layers"), context.served.layers
    # Some trainers put the number of taps in this field.
    if trained and layers and trained not in (layers, len(taps.layers)) and not taps.missing_from(layers):
        problem = f"the drafter was trained on a target of {trained} layers, and this one has {layers}"
        yield warning("num_target_layers", problem, f"expect few accepted drafts, or {_OTHER_DRAFTER}")


def fusion_width(context: CheckContext) -> Findings:
    """`fc` takes the hidden states of all tapped layers, side by side."""
    head = context.head
    if not (
        head
        and head.tensors
        and context.method
        and context.method.reads_aux_layers
        and drafters.reads_taps(head)
    ):
        return
    fc, width, taps = head.tensors.get("fc.weight"), drafters.target_width(head), drafters.taps(head)
    count = len(taps.layers) if taps else 3
    if fc and fc.is_plain and width and fc.shape[-1:] != (count * width[1],):
        yield error(
            "fc.weight",
            f"it is {list(fc.shape)}, and {count} tapped layers of {width[1]:,} give {count * width[1]:,}",
            "restore the config.json that came with these weights, or use another drafter",
        )


def mask_token(context: CheckContext) -> Findings:
    head = context.head
    is_parallel = (context.method and context.method.drafts_blocks) or context.options.get(
        "parallel_drafting"
    )
    if not (head and head.config and is_parallel):
        return
    fix = "set the id that the drafter was trained with in its config.json"
    mask = drafters.mask_token(head)
    if mask is None:
        yield error("mask_token_id", f"{head.name} has none, and drafts from masked positions", fix)
    elif head.vocab_size and not 0 <= mask[1] < head.vocab_size:
        yield error(mask[0], f"it is {mask[1]:,}, outside the vocabulary of {head.vocab_size:,}", fix)
