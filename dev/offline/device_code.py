"""Drops the CUDA kernels that a machine will not launch from a shared library. It needs `readelf`.

The compiler leaves one fat binary for each source file, and that holds an image for each chip. Images are
overwritten with zeros, which compress to nothing, so that no address in the library moves.
"""

import re
import struct
import subprocess
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

_FAT_HEADER = struct.Struct("<IHHQ")  # magic, version, its own size, the size of its images
_IMAGE_HEADER = struct.Struct("<HHIQ12xI")  # kind, version, its own size, the code's size, chip
_MAGIC, _MACHINE_CODE = 0xBA55ED50, 2


class _Image(NamedTuple):
    chip: int | None
    """90 for sm_90. None for PTX, which the driver would have to compile."""
    content: bytes


def keep_only(chip: int, sources_by_library: Mapping[Path, str]) -> None:
    """Keeps `chip`'s code from the source files that match. The others then fail with "no kernel image"."""
    # The driver rejects an empty fat binary, and passes over one that was built for another chip.
    foreign = []
    for library in sources_by_library:
        content = library.read_bytes()
        images = (image for _, at in _fat_binaries(library) for image in _images(content, at))
        foreign += [image.content for image in images if image.chip not in (chip, None)]
    for library, sources in sources_by_library.items():
        _prune(library, chip, sources, filler=min(foreign, key=len))


def _prune(library: Path, chip: int, sources: str, filler: bytes) -> None:
    content = bytearray(library.read_bytes())
    for source, at in _fat_binaries(library):
        images = _images(content, at)
        wanted = [image.content for image in images if image.chip == chip and re.search(sources, source)]
        kept = b"".join(wanted) or filler
        magic, version, header_size, size = _FAT_HEADER.unpack_from(content, at)
        if len(kept) <= size:
            _FAT_HEADER.pack_into(content, at, magic, version, header_size, len(kept))
            content[at + header_size : at + header_size + size] = kept + bytes(size - len(kept))
    library.write_bytes(content)


def _fat_binaries(library: Path) -> Iterator[tuple[str, int]]:
    """Each one's source file and offset. In the symbol table a file's name comes before its symbols."""
    listing = subprocess.check_output(["readelf", "--wide", "--sections", "--syms", library], text=True)
    [(address, offset)] = re.findall(r"\.nv_fatbin\s+PROGBITS\s+(\w+)\s+(\w+)", listing)
    source = ""
    for value, kind, name in re.findall(
        r"^\s*\d+: (\w+)\s+\w+ (FILE|NOTYPE|OBJECT) .* (\S+)$", listing, re.M
    ):
        if kind == "FILE":
            source = name
        elif name == "fatbinData":
            yield source, int(value, 16) + int(offset, 16) - int(address, 16)


def _images(content: bytes | bytearray, at: int) -> Iterator[_Image]:
    magic, _, header_size, size = _FAT_HEADER.unpack_from(content, at)
    if magic != _MAGIC:
        raise ValueError(f"There is no fat binary at offset {at}")
    start, end = at + header_size, at + header_size + size
    while start < end:
        kind, _, header_size, size, chip = _IMAGE_HEADER.unpack_from(content, start)
        stop = start + header_size + size
        yield _Image(chip if kind == _MACHINE_CODE else None, bytes(content[start:stop]))
        start = stop
