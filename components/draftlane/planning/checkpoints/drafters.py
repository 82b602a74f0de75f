"""What a drafter's checkpoint was trained for, in its authors' format or in that of `speculators`."""

from dataclasses import dataclass
from typing import Any

from draftlane.planning.checkpoints.checkpoint import Checkpoint
from draftlane.planning.checkpoints.mtp import is_mtp_family
from draftlane.speculation.methods import Method

_SPECULATORS_TYPES = {
    "eagle3": Method.EAGLE3,
    "peagle": Method.EAGLE3,
    "dflash": Method.DFLASH,
    "dflash2": Method.DFLASH,
    "dspine": Method.DFLASH,
    "dspark": Method.DSPARK,
}
_ARCHITECTURE_MARKS = {
    "dspark": Method.DSPARK,
    "dflash": Method.DFLASH,
    "lilicorr": Method.DFLASH,
    "dspine": Method.DFLASH,
    "xpress": Method.DFLASH,
    "museglimmerassistant": Method.DFLASH,
    "eagle3": Method.EAGLE3,
    "peagle": Method.EAGLE3,
    "mtp": Method.MTP,
}
_AUX_LAYER_FIELDS = {
    "eagle_aux_hidden_state_layer_ids": 0,
    "aux_hidden_state_layer_ids": 0,
    "eagle_config.eagle_aux_hidden_state_layer_ids": 0,
    "dflash_config.target_layer_ids": 1,
    "dspark_target_layer_ids": 1,
    "target_layer_ids": 1,
}
"""In vLLM's order. With 0, layer N means that layer's input; with 1, its output."""
_PROJECTOR = "dflash_config.projector_type"
_MASK_FIELDS = (
    "dflash_config.mask_token_id",
    "mask_token_id",
    "dspark_noise_token_id",
    "pard_token",
    "ptd_token_id",
)


@dataclass(frozen=True)
class AuxLayers:
    """The target's layers whose hidden states a drafter reads."""

    field: str
    layers: tuple[int, ...]
    offset: int

    def missing_from(self, target_layers: int) -> list[int]:
        return [layer for layer in self.layers if not 0 <= layer + self.offset <= target_layers]


def trained_method(drafter: Checkpoint) -> Method | None:
    """DRAFT for a whole language model. None when the files do not tell."""
    if kind := drafter.config.get("speculators_model_type"):
        return _SPECULATORS_TYPES.get(str(kind))
    architecture = (drafter.architecture or "").lower()
    for mark, method in _ARCHITECTURE_MARKS.items():
        if mark in architecture:
            return method
    if drafter.model_type.endswith(("_assistant", "_mtp")):
        return Method.MTP
    if drafter.get("dflash_config"):
        return Method.DFLASH
    names = drafter.tensors or ()
    # The first EAGLE-3 heads call themselves LlamaForCausalLM.
    if drafter.get("draft_vocab_size") or any(".hidden_norm." in name for name in names if "mtp" not in name):
        return Method.EAGLE3
    return Method.DRAFT if names and "fc.weight" not in names else None


def runs_as(drafter: Checkpoint) -> Method | None:
    """Likewise, except that of a whole model in an MTP family vLLM will run only the MTP layers."""
    method = trained_method(drafter)
    return Method.MTP if method in (Method.DRAFT, None) and is_mtp_family(drafter) else method


def is_domino(drafter: Checkpoint) -> bool:
    """DFlash with a GRU that corrects its logits. Some go by DFlash's own class."""
    kinds = (drafter.architecture, drafter.get("speculators_model_type"), _dig(drafter, _PROJECTOR))
    has_gru = any("prefix_gru." in name for name in drafter.tensors or ())
    return has_gru or any("domino" in str(kind).lower() for kind in kinds)


def needs_whole_block(drafter: Checkpoint) -> bool:
    """DSpine and XPress run only at the depth that they were trained for. Fewer drafts can be verified."""
    kind = f"{drafter.architecture} {drafter.get('speculators_model_type')}".lower()
    return "dspine" in kind or "xpress" in kind


def verifier(drafter: Checkpoint) -> str | None:
    """The target that a `speculators` checkpoint names."""
    name = _dig(drafter, "speculators_config.verifier.name_or_path")
    return str(name) if name else None


def suggested_depth(drafter: Checkpoint) -> int | None:
    proposals = _dig(drafter, "speculators_config.proposal_methods")
    first = proposals[0] if isinstance(proposals, list) and proposals else None
    depth = first.get("speculative_tokens") if isinstance(first, dict) else None
    return depth if isinstance(depth, int) and depth > 0 else None


def target_width(drafter: Checkpoint) -> tuple[str, int] | None:
    """The field that holds the hidden size of the target that it was trained for, and its value."""
    for field in ("target_hidden_size", "backbone_hidden_size", "hidden_size"):
        if width := drafter.integer(field):
            return field, width
    return None


def uses_aux_layers(drafter: Checkpoint) -> bool:
    fields = (f"{section}use_aux_hidden_state" for section in ("eagle_config.", "dflash_config.", ""))
    return all(_dig(drafter, field) is not False for field in fields)


def aux_layers(drafter: Checkpoint) -> AuxLayers | None:
    for field, offset in _AUX_LAYER_FIELDS.items():
        if layers := _dig(drafter, field):
            if not isinstance(layers, list) or not all(isinstance(layer, int) for layer in layers):
                raise drafter.malformed(field, layers, "a list of layer numbers")
            return AuxLayers(field, tuple(layers), 0 if drafter.model_type == "deepseek_v41" else offset)
    return None


def mask_token(drafter: Checkpoint) -> tuple[str, int] | None:
    for field in _MASK_FIELDS:
        token = _dig(drafter, field)
        if token is not None:
            if not isinstance(token, int):
                raise drafter.malformed(field, token, "a token id")
            return field, token
    return None


def block_size(drafter: Checkpoint) -> int | None:
    if "XPress" in str(drafter.architecture):
        return drafter.integer("xpress_block_size") or (drafter.integer("num_speculative_steps") or 15) + 1
    nested = _dig(drafter, "dflash_config.block_size")
    size = drafter.integer("dspark_block_size", "block_size") or nested
    return size if isinstance(size, int) else None


def block_depth(drafter: Checkpoint, method: Method) -> int | None:
    """How many tokens one block drafts. Its first slot holds the last real token, and may predict too."""
    size = block_size(drafter)
    if not size:
        return None
    anchor_predicts = drafter.get("sample_from_anchor")
    if anchor_predicts is None:
        anchor_predicts = "speculators_model_type" not in drafter.config
    return size if method is Method.DSPARK and anchor_predicts else max(1, size - 1)


def _dig(checkpoint: Checkpoint, path: str) -> Any:
    first, *rest = path.split(".")
    value = checkpoint.get(first)
    for key in rest:
        value = value.get(key) if isinstance(value, dict) else None
    return value
