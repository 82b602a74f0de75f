"""Reads a checkpoint from a folder. The hub's repositories have the same layout."""

import json
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import Any

from draftlane.errors import DraftlaneError
from draftlane.planning.checkpoints.checkpoint import Checkpoint, Tensor
from draftlane.planning.checkpoints.safetensors import read_header

CONFIG = "config.json"
INDEX = "model.safetensors.index.json"
_MODULES = "modules.json"
_EXPERT = re.compile(r"\.experts\.\d+\.")
_OTHER_WEIGHTS = (".bin", ".pt", ".pth", ".gguf", ".tensors")
_OTHER_CONFIGS = ("params.json", ".gguf")
_SAVE_AS_UTF8 = "save it as UTF-8 without a byte order mark"


class AccessError(DraftlaneError):
    """The model is not there, or the hub withholds it. The engine would fare no better."""


def read_folder(name: str, folder: Path, with_tensors: bool) -> Checkpoint:
    files = [path.name for path in folder.iterdir()]

    def headers(shards: list[str]) -> Iterable[dict[str, Tensor]]:
        return (read_header(folder / shard) for shard in shards)

    return read_files(name, files, folder.joinpath, headers if with_tensors else None)


def read_files(
    name: str,
    files: Collection[str],
    local_path: Callable[[str], Path],
    read_headers: Callable[[list[str]], Iterable[dict[str, Tensor]]] | None,
) -> Checkpoint:
    """`local_path` is asked only for JSON files. Without `read_headers` the weights are not looked at."""
    if CONFIG not in files:
        if any(file.endswith(_OTHER_CONFIGS) for file in files):
            return Checkpoint(name)
        raise DraftlaneError(f"{name} has no {CONFIG}; name the folder or repository that holds it")
    if not (config := read_json(local_path(CONFIG))):
        raise DraftlaneError(f"{name}: {CONFIG} is an empty object; restore the model's own config")
    pools = _MODULES in files and b"Pooling" in local_path(_MODULES).read_bytes()
    if read_headers is None:
        return Checkpoint(name, config, pools=pools)

    if INDEX in files:
        shards = _indexed_shards(local_path(INDEX))
        if missing := [shard for shard in shards if shard not in files and "/" not in shard]:
            raise DraftlaneError(
                f"{name} lacks {len(missing)} of the {len(shards)} files that {INDEX} lists, "
                f"first {missing[0]}; finish the download"
            )
    else:
        shards = sorted(file for file in files if file.endswith(".safetensors") and _is_loaded(file))
    if not shards and any(file.endswith(_OTHER_WEIGHTS) for file in files):
        return Checkpoint(name, config, pools=pools)
    return Checkpoint(name, config, _fold_experts(read_headers(shards)), pools)


def read_json(path: Path) -> dict[str, Any]:
    """As strict as vLLM's own reading, which takes UTF-8 without a byte order mark and nothing else."""
    try:
        value = json.loads(path.read_text("utf-8"))
    except UnicodeDecodeError:
        raise DraftlaneError(f"{path} is not plain UTF-8, which vLLM needs; {_SAVE_AS_UTF8}") from None
    except json.JSONDecodeError as error:
        if not error.doc.strip():
            raise DraftlaneError(f"{path} is empty; download it again") from None
        cause = f"{error.msg.removesuffix(' at')} at line {error.lineno}, column {error.colno}"
        raise DraftlaneError(
            f"{path} is not valid JSON ({cause}); correct it and {_SAVE_AS_UTF8}, or download it again"
        ) from None
    if not isinstance(value, dict):
        raise DraftlaneError(f"{path} holds no JSON object; download it again")
    return value


def _fold_experts(headers: Iterable[dict[str, Tensor]]) -> dict[str, Tensor]:
    """Expert 0 stands for all of its layer. No rule tells them apart, and a model may have 200,000."""
    tensors: dict[str, Tensor] = {}
    sizes: Counter[str] = Counter()
    for header in headers:
        for name, tensor in header.items():
            folded = _EXPERT.sub(".experts.0.", name)
            tensors[folded] = tensor
            sizes[folded] += tensor.size
    return {name: tensor._replace(size=sizes[name]) for name, tensor in tensors.items()}


def _indexed_shards(index: Path) -> list[str]:
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict):
        raise DraftlaneError(f"{index} has no weight_map; download it again")
    return sorted(set(map(str, weight_map.values())))


def _is_loaded(file: str) -> bool:
    """vLLM's pattern passes over subfolders and hidden files, such as the `._` twins that macOS leaves."""
    return "/" not in file and not file.startswith(".")
