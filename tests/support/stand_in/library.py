"""Builds the library that plays CUDA, from `cuda/` and the headers in an environment's CUDA wheels."""

import hashlib
import re
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path
from tempfile import mkdtemp

SOURCES = Path(__file__).with_name("cuda")
LIBRARY = "libcuda.so.1"
OTHER_NAMES = ("libcuda.so", "libcudart.so", "libnvidia-ml.so.1")
REPLACED = ("libcudart.so.13", "libcublas.so.13", "libcublasLt.so.13")
PUBLIC_NAME = re.compile(r"(__)?cuda[A-Z]\w+|cublas[A-Z]\w+")
DRIVER_FUNCTION = re.compile(r"\bCUresult\s+(cu\w+)\s*\(")


def build(packages: Path, cache: Path) -> Path:
    """Returns the folder that holds it. `packages` is the site-packages that has torch."""
    digest = hashlib.sha256(str(packages).encode())
    for file in (Path(__file__), *sorted(SOURCES.iterdir())):
        digest.update(file.read_bytes())
    folder = cache / f"lib-{digest.hexdigest()[:12]}"
    if not folder.exists():
        cache.mkdir(parents=True, exist_ok=True)
        scratch = Path(mkdtemp(dir=cache))
        try:
            _compile(packages, scratch)
            with suppress(OSError):  # Another process has built the same meanwhile.
                scratch.rename(folder)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
    return folder


def _compile(packages, folder):
    cuda = packages / "nvidia/cu13"
    # The runtime's wheel lacks the `crt` headers that its own include. Triton's has them.
    includes = ["-isystem", cuda / "include", "-isystem", packages / "triton/backends/nvidia/include"]
    gcc = ["gcc", "-O2", "-fPIC", "-Wall", "-Werror", *includes]
    _run(*gcc, "-r", *sorted(SOURCES.glob("*.c")), "-o", folder / "written.o")

    names = set(DRIVER_FUNCTION.findall(_run(*gcc, "-E", cuda / "include/cuda.h")))
    for library in REPLACED:
        names.update(filter(PUBLIC_NAME.fullmatch, _functions("--dynamic", cuda / "lib" / library)))
    names -= _functions(folder / "written.o")
    # Every other function succeeds and does nothing.
    (folder / "rest.c").write_text("".join(f"int {name}(void) {{ return 0; }}\n" for name in sorted(names)))

    linking = ["-shared", f"-Wl,-soname,{LIBRARY}", "-Wl,-Bsymbolic", "-ldl", "-lpthread"]
    _run(*gcc, folder / "written.o", folder / "rest.c", *linking, "-o", folder / LIBRARY)
    for name in OTHER_NAMES:
        (folder / name).symlink_to(LIBRARY)


def _functions(*nm_arguments):
    rows = map(str.split, _run("nm", "--defined-only", *nm_arguments).splitlines())
    return {name.partition("@")[0] for _, kind, name in rows if kind == "T"}


def _run(*command):
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
