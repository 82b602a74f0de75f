"""Has vLLM a class that loads this head? Unlike a target, a head cannot fall back on Transformers."""

from draftlane.engines.vllm.plan.capabilities import RELEASES
from draftlane.engines.vllm.plan.context import CheckContext
from draftlane.planning.checkpoints import drafters
from draftlane.planning.checkpoints.checkpoint import Checkpoint
from draftlane.planning.finding import Findings, error, warning
from draftlane.speculation.methods import Method

_OTHER_KIND = "use an EAGLE-3, DFlash or DSpark drafter that was published for vLLM"
_SPECULATORS_EAGLE_LAYERS = ("llama", "qwen3")
_CLASSES_OF_SOME_VERSIONS = {"peagle": "PeagleLlamaForCausalLM", "dspine": "DSpineDraftModel"}
"""By `speculators_model_type`."""
_DFLASH_UNDER_OTHER_NAMES = ("LiLiCorrDraftModel", "DSpineDraftModel")


def vllm_can_load(context: CheckContext) -> Findings:
    drafter = context.drafter
    if drafter is None:
        return
    if drafters.is_domino(drafter):
        problem = f"{drafter.name} is a Domino drafter, and vLLM has no code for its GRU head"
        yield error("architectures", problem, _OTHER_KIND)
    elif "speculators_model_type" in drafter.config and drafter.model_type in ("", "speculators"):
        yield from _speculators_format(drafter, context)
    elif context.aux_head and drafter.architecture:
        yield from _authors_format(drafter, context)


def _speculators_format(drafter: Checkpoint, context: CheckContext) -> Findings:
    kind, method = str(drafter.config["speculators_model_type"]), drafters.trained_method(drafter)
    layer_type = drafter.section("transformer_layer_config").get("model_type", "llama")
    needed = _CLASSES_OF_SOME_VERSIONS.get(kind)
    if method is None or (needed and needed not in context.vllm.drafter_classes):
        problem = f"it is {kind!r}, which vLLM {context.vllm.version} cannot load"
        finding = warning if context.software.unknown_version else error
        yield finding("speculators_model_type", problem, _OTHER_KIND)
    elif method is Method.EAGLE3 and layer_type not in _SPECULATORS_EAGLE_LAYERS:
        problem = f"it is {layer_type!r}, and vLLM has EAGLE-3 layers for llama and qwen3 only"
        yield error("transformer_layer_config.model_type", problem, _OTHER_KIND)


def _authors_format(drafter: Checkpoint, context: CheckContext) -> Findings:
    if context.method is Method.DSPARK and context.target.model_type.startswith("deepseek_v4"):
        return  # vLLM takes any class that it does not know for DeepSeek's.
    names = [_looked_up_as(name, context.method) for name in drafter.strings("architectures")]
    if not any(_is_registered(name, context) for name in names):
        problem = f"{drafter.name} is a {drafter.architecture}, and vLLM has no class {names[0]} to load it"
        yield error("architectures", problem, f"{_OTHER_KIND}, or pass --skip-check if a plugin adds it")


def _is_registered(name: str, context: CheckContext) -> bool:
    """The plan may be for another release than the installed one, or there may be none to read."""
    if any(name in release.drafter_classes for release in RELEASES) and not context.software.unknown_version:
        return name in context.vllm.drafter_classes
    installed = context.software.architectures
    return name in installed if installed else "peagle" not in name.lower()


def _looked_up_as(name: str, method: Method | None) -> str:
    """As vLLM's `EAGLEConfig` renames a class."""
    if method is Method.DSPARK or name in _DFLASH_UNDER_OTHER_NAMES:
        return name
    prefix = "Eagle3" if method is Method.EAGLE3 else "DFlash"
    return name if name.startswith(prefix) or name.endswith(prefix) else prefix + name
