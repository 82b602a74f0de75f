"""Do the quantisation that is declared and the tensors on disk agree?"""

import re
from fnmatch import fnmatchcase

from draftlane.engines.vllm.plan.context import CheckContext
from draftlane.planning.checkpoints import mtp
from draftlane.planning.checkpoints.checkpoint import Checkpoint
from draftlane.planning.finding import Findings, error
from draftlane.speculation.methods import Method


def mtp_layer_is_excluded(context: CheckContext) -> Findings:
    """Quantisers often leave the MTP layer in 16 bits without saying so, and loading then dies on a shape."""
    model = context.draft_source
    if context.method is not Method.MTP or model is None:
        return
    key = _exclusion_key(model)
    if key is None:
        return
    tensors = mtp.mtp_tensors(model)
    linear = sorted(name.removesuffix(".weight") for name in tensors if name.endswith("_proj.weight"))
    if not linear or any("scale" in name or "packed" in name for name in tensors):
        return
    dtype = tensors[f"{linear[0]}.weight"].dtype
    patterns = model.section("quantization_config").get(key) or ()
    is_excluded = any(_matches(str(pattern), layer) for pattern in patterns for layer in linear)
    if tensors[f"{linear[0]}.weight"].is_plain and not is_excluded:
        prefix = re.sub(r"(mtp\w*|\d+)\..*", r"\1", linear[0], count=1)
        yield error(
            f"quantization_config.{key}",
            f"{linear[0]} and {len(linear) - 1} more MTP layers are {dtype} without scales, but are not "
            f"listed, so vLLM would load them as {model.quantization}",
            f'add "re:{prefix}.*" to that list in config.json',
        )


def _exclusion_key(model: Checkpoint) -> str | None:
    """The list of layers left unquantised, for formats that quantise every linear layer not on it."""
    config = model.section("quantization_config")
    if model.quantization == "quark":
        return "exclude"
    groups = config.get("config_groups")
    if model.quantization == "compressed-tensors" and isinstance(groups, dict):
        targets = (group.get("targets") or () for group in groups.values() if isinstance(group, dict))
        return "ignore" if any("Linear" in names for names in targets) else None
    return None


def _matches(pattern: str, layer: str) -> bool:
    if not pattern.startswith("re:"):
        return fnmatchcase(layer, pattern) or layer.startswith(f"{pattern}.")
    try:
        return re.match(pattern.removeprefix("re:"), layer) is not None
    except re.error:
        return True  # vLLM's `regex` package knows more syntax, so this one may well match
