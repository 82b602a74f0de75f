"""The names, shapes and sizes of a safetensors file's tensors, from its header alone."""

from pathlib import Path

import huggingface_hub as hub
from huggingface_hub.errors import SafetensorsParsingError
from huggingface_hub.utils import SafetensorsFileMetadata  # type: ignore[attr-defined]

from draftlane.errors import DraftlaneError
from draftlane.planning.checkpoints.checkpoint import Tensor

_LFS_POINTER = b"version "


def read_header(path: Path) -> dict[str, Tensor]:
    """Also makes sure that the file is as long as its header says, which the library does not."""
    with path.open("rb") as file:
        prefix = file.read(8)
    if prefix == _LFS_POINTER:
        raise DraftlaneError(f"{path} is a Git LFS pointer, not the weights; run `git lfs pull` there")
    header_size = int.from_bytes(prefix, "little")
    if header_size <= hub.constants.SAFETENSORS_MAX_HEADER_LENGTH:
        _refuse_if_shorter(path, 8 + header_size)
    try:
        tensors = tensors_of(hub.parse_local_safetensors_file_metadata(path))
    except (SafetensorsParsingError, AttributeError, TypeError, IndexError):  # JSON of another shape
        raise DraftlaneError(f"{path} has no valid safetensors header; download it again") from None
    _refuse_if_shorter(path, 8 + header_size + sum(tensor.size for tensor in tensors.values()))
    return tensors


def tensors_of(header: SafetensorsFileMetadata) -> dict[str, Tensor]:
    return {
        name: Tensor(info.dtype, tuple(info.shape), info.data_offsets[1] - info.data_offsets[0])
        for name, info in header.tensors.items()
    }


def _refuse_if_shorter(path: Path, promised: int) -> None:
    size = path.stat().st_size
    if size < promised:
        raise DraftlaneError(
            f"{path} is truncated: {size:,} bytes of at least {promised:,}; download it again"
        )
