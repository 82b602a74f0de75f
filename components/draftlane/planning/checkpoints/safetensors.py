"""The header of a safetensors file: eight bytes of length, then JSON that places every tensor."""

from pathlib import Path

import msgspec

from draftlane.errors import DraftlaneError
from draftlane.planning.checkpoints.checkpoint import Tensor

_LONGEST_HEADER = 100_000_000  # the format's own limit
_LFS_POINTER = b"version "


class _Entry(msgspec.Struct):
    dtype: str
    shape: tuple[int, ...]
    data_offsets: tuple[int, int]


_decode_entry = msgspec.json.Decoder(_Entry).decode


def read_header(path: Path) -> dict[str, Tensor]:
    """Also makes sure that the file is as long as its header says."""
    size = path.stat().st_size
    with path.open("rb") as file:
        prefix = file.read(8)
        length = int.from_bytes(prefix, "little")
        if prefix == _LFS_POINTER:
            raise DraftlaneError(f"{path} is a Git LFS pointer, not the weights; run `git lfs pull` there")
        if length > _LONGEST_HEADER:
            raise _not_safetensors(path)
        if size < 8 + length:
            raise _truncated(path, size, 8 + length)
        header = file.read(length)
    try:
        raw = msgspec.json.decode(header, type=dict[str, msgspec.Raw])
        entries = {name: _decode_entry(text) for name, text in raw.items() if name != "__metadata__"}
    except (msgspec.DecodeError, UnicodeError):
        raise _not_safetensors(path) from None
    tensors = {
        name: Tensor(entry.dtype, entry.shape, entry.data_offsets[1] - entry.data_offsets[0])
        for name, entry in entries.items()
    }
    if size < (promised := 8 + length + sum(tensor.size for tensor in tensors.values())):
        raise _truncated(path, size, promised)
    return tensors


def _not_safetensors(path: Path) -> DraftlaneError:
    return DraftlaneError(f"{path} has no valid safetensors header; download it again")


def _truncated(path: Path, size: int, promised: int) -> DraftlaneError:
    return DraftlaneError(f"{path} is truncated: {size:,} bytes of at least {promised:,}; download it again")
