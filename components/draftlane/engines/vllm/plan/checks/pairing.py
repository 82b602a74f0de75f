"""Was the drafter made for this target, and for this depth?"""

from draftlane.engines.vllm.plan.context import CheckContext
from draftlane.planning.checkpoints import drafters
from draftlane.planning.finding import Findings, error, warning

OTHER_DRAFTER = "use a drafter that was trained for this target"


def target_is_a_model(context: CheckContext) -> Findings:
    target, method = context.target, drafters.trained_method(context.target)
    # A model may ship a drafter inside it, and then still has layers of its own.
    has_own_layers = any(name.startswith("model.layers.") for name in target.tensors or ())
    is_head = method is not None and method.reads_aux_layers and not has_own_layers
    if is_head or target.model_type.endswith("_assistant"):
        yield error(
            "MODEL",
            f"{target.name} is a drafter for {method}, not a model to serve",
            f"name its target as MODEL, and pass --speculate {method}:{target.name}",
        )


def lookup_on_hybrid(context: CheckContext) -> Findings:
    if context.method and not context.method.has_weights and context.served.is_hybrid:
        yield warning(
            "--speculate",
            f"{context.target.name} has recurrent layers, whose state lookup drafting is reported to corrupt",
            f"run `draftlane verify` before you rely on {context.method}, or use mtp or off",
        )


def hidden_size(context: CheckContext) -> Findings:
    expected = drafters.target_width(context.head) if context.head else None
    actual = context.served.hidden_size
    if expected is None or not actual:
        return
    field, width = expected
    if width != actual:
        yield error(field, f"the drafter expects {width:,}, and the target has {actual:,}", OTHER_DRAFTER)


def aux_layers_exist(context: CheckContext) -> Findings:
    head, layers = context.aux_head, context.served.layers
    if not (head and layers and drafters.uses_aux_layers(head)):
        return
    aux = drafters.aux_layers(head)
    if aux and aux.missing_from(layers):
        missing = ", ".join(map(str, aux.missing_from(layers)))
        problem = f"the drafter reads layer {missing}, and the target has {layers} layers"
        yield error(aux.field, problem, OTHER_DRAFTER)


def trained_on_as_many_layers(context: CheckContext) -> Findings:
    """Neighbouring models can agree in width and vocabulary, and then only this tells them apart."""
    aux = drafters.aux_layers(context.head) if context.head else None
    if context.head is None or aux is None:
        return
    trained, layers = context.head.integer("num_target_layers"), context.served.layers
    if not trained or not layers or aux.missing_from(layers):
        return
    # Some trainers put the number of aux layers in this field.
    if trained not in (layers, len(aux.layers)):
        problem = f"the drafter was trained on a target of {trained} layers, and this one has {layers}"
        yield warning("num_target_layers", problem, f"expect few accepted drafts, or {OTHER_DRAFTER}")


def fusion_width(context: CheckContext) -> Findings:
    """`fc` takes the hidden states of all aux layers, side by side."""
    head = context.aux_head
    if not (head and head.tensors and drafters.uses_aux_layers(head)):
        return
    fc, expected, aux = head.tensors.get("fc.weight"), drafters.target_width(head), drafters.aux_layers(head)
    if not (fc and fc.is_plain and expected):
        return
    _, width = expected
    count = len(aux.layers) if aux else 3
    if fc.shape[-1:] != (count * width,):
        yield error(
            "fc.weight",
            f"it is {list(fc.shape)}, and {count} aux layers of {width:,} give {count * width:,}",
            "restore the config.json that came with these weights, or use another drafter",
        )


def mask_token(context: CheckContext) -> Findings:
    head = context.head
    is_parallel = context.drafts_blocks or context.options.get("parallel_drafting")
    if not (head and head.config and is_parallel):
        return
    fix = "set the id that the drafter was trained with in its config.json"
    mask = drafters.mask_token(head)
    if mask is None:
        yield error("mask_token_id", f"{head.name} has none, and drafts from masked positions", fix)
        return
    field, token = mask
    if head.vocab_size and not 0 <= token < head.vocab_size:
        yield error(field, f"it is {token:,}, outside the vocabulary of {head.vocab_size:,}", fix)


def block_size(context: CheckContext) -> Findings:
    """A depth below the block is sound. One above it runs, but from masks that were never trained."""
    speculation, source = context.speculation, context.draft_source
    if not (speculation and source and context.drafts_blocks):
        return
    trained = drafters.block_depth(source, speculation.method)
    if trained and speculation.max_depth > trained:
        yield warning(
            "block_size",
            f"a block of {drafters.block_size(source)} drafts {trained} tokens, and the depth may reach "
            f"{speculation.max_depth}",
            f"acceptance may drop sharply, so keep the depth at {trained} or less",
        )
