"""Will the engine load the adapters of `--lora-modules`? One on the hub is left for it to judge."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from draftlane.engines.vllm.command_line.flag_table import table_of
from draftlane.engines.vllm.command_line.lora_modules import read_adapters
from draftlane.engines.vllm.plan.checks.ngram import suffix_remembers
from draftlane.engines.vllm.plan.context import CheckContext
from draftlane.planning.checkpoints.folders import read_json
from draftlane.planning.finding import Findings, error

_FIELD = "--lora-modules"
_CONFIG = "adapter_config.json"
_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin", "adapter_model.pt", "adapter_model.tensors")
_DEFAULT_MAX_RANK = 16
_UNSUPPORTED = ("use_dora", "lora_bias", "use_qalora", "layer_replication", "alora_invocation_tokens")
_MERGE = "merge the adapter into the model, and serve that"


def adapters_load(context: CheckContext) -> Findings:
    for adapter in read_adapters(context.flags):
        folder = Path(adapter.path).expanduser()
        if not folder.exists():
            if adapter.path.startswith(("/", ".", "~")) or adapter.path.count("/") > 1:
                yield error(_FIELD, f"there is no folder {adapter.path}", "check the path")
        elif not (folder / _CONFIG).is_file() or not any((folder / name).is_file() for name in _WEIGHTS):
            problem = f"{adapter.path} lacks {_CONFIG} or {_WEIGHTS[0]}"
            yield error(_FIELD, problem, "name the folder that peft saved")
        else:
            yield from _suits_engine(adapter.name, read_json(folder / _CONFIG), context)


def adapters_keep_apart(context: CheckContext) -> Findings:
    if suffix_remembers(context) and read_adapters(context.flags):
        problem = "vLLM's suffix decoding has one memory for the model and all its adapters"
        yield error(_FIELD, problem, "use --speculate ngram, which has one for each")


def _suits_engine(name: str, config: Mapping[str, Any], context: CheckContext) -> Findings:
    for key in _UNSUPPORTED:
        if config.get(key):
            yield error(_FIELD, f"{name} has {key}, which vLLM lacks", _MERGE)
    rank, limit = config.get("r"), context.flags.count("max-lora-rank") or _DEFAULT_MAX_RANK
    if isinstance(rank, int) and rank > limit:
        sizes = sorted(map(int, table_of(context.vllm.version).specs["max-lora-rank"].choices))
        enough = next((size for size in sizes if size >= rank), None)
        fix = f"raise it to {enough}" if enough else _MERGE
        yield error("--max-lora-rank", f"it is {limit}, and {name} has rank {rank}", fix)
