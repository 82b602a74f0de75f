"""Packs what an offline machine with a Hopper GPU and PyTorch lacks to run Draftlane on vLLM.

    python dev/offline_bundle.py OUT [--transcripts FILE...]

Copy the checkout and OUT to that machine, and put `python3 OUT/run.py` before any command there. Each part
is under 60 MiB, and they may arrive one at a time. Only the kernels for dense bfloat16 models with heads
of 128 are kept. It needs pip and binutils. A part that is up to date is not built again.
"""

import argparse
import hashlib
import lzma
import re
import shutil
import subprocess
import sys
import tarfile
import tomllib
import zipfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from offline import device_code

DEV = Path(__file__).resolve().parent
MAX_PART_BYTES = 60 * 2**20
HOPPER = 90
KERNELS = {
    "vllm/_C_stable_libtorch.abi3.so": "activation_kernels|cache_kernels\\.|layernorm_kernels|pos_encoding"
    "|merge_attn_states|_sampler\\.|_topk\\.|vocab_parallel_embedding|fused_qknorm_rope",
    "vllm/vllm_flash_attn/_vllm_fa3_C.abi3.so": "prepare|combine|hdim128_bf16_(?!.*softcap)",
}
"""vLLM's libraries that are packed, and the source files whose kernels they keep."""
LEFT_OUT = (
    r".*\.(a|c|cc|cu|cuh|h|hpp|inl|pxd|pyi|pyx|css|js)",
    r".*\.dist-info/(RECORD|sboms/.*|.*THIRD-PARTY.*)",
    r"vllm/(.*\.so|vllm-rs|.*/configs/.*\.json)",
    r"vllm/(third_party/(deep_gemm|fmha_sm100|tml_fa4)|vllm_flash_attn/cute)/.*",
    r"vllm/models/\w+/(amd|xpu)/.*",
    r"(llama_)?models/(?!llama3/tokenizer\.model).*",
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("out", type=Path, metavar="OUT")
    parser.add_argument("--transcripts", type=Path, nargs="+", default=[], metavar="FILE", help="for gpu.py")
    parser.add_argument("--python", default="3.12", help="that machine's version (default: %(default)s)")
    args = parser.parse_args()
    if missing := [path for path in args.transcripts if not path.is_file()]:
        parser.error(f"there is no file {missing[0]}")
    if missing := [program for program in ("readelf", "strip") if not shutil.which(program)]:
        parser.error(f"{missing[0]} is not on the PATH; install binutils")

    args.out.mkdir(parents=True, exist_ok=True)
    for name, wheels in wheels_by_part().items():
        build(
            args.out,
            name,
            repr((wheels, args.python, KERNELS, LEFT_OUT)),
            partial(unpack, wheels, args.python),
        )
    if args.transcripts:
        recipe = repr([path.read_bytes() for path in args.transcripts])
        build(args.out, "transcripts", recipe, partial(copy_transcripts, args.transcripts))
    shutil.copy(DEV / "offline" / "run.py", args.out)
    for part in sorted(args.out.glob("*.xz*")):
        print(f"{part.stat().st_size / 2**20:5.1f} MiB  {part}")


def wheels_by_part() -> dict[str, list[str]]:
    project = tomllib.loads((DEV.parent / "pyproject.toml").read_text())["project"]
    locked = {line.partition("==")[0]: line for line in requirements(DEV / "locks" / "cpu.txt")}
    return {
        "vllm": requirements(DEV / "locks" / "vllm-gpu.txt")[:1],
        "dynamo": [line for line in project["dependencies"] if line.startswith("ai-dynamo-runtime")],
        "libraries": [locked.get(line, line) for line in requirements(DEV / "offline" / "libraries.txt")],
    }


def requirements(path: Path) -> list[str]:
    return re.findall(r"^\w\S*", path.read_text(), re.MULTILINE)


def build(out: Path, name: str, recipe: str, fill: Callable[[Path], None]) -> None:
    """The part's name has a digest of its `recipe`, by which a later call, and `run.py`, know it."""
    part = out / f"{name}-{hashlib.sha256(recipe.encode()).hexdigest()[:8]}.tar.xz"
    if part.exists():
        return
    print(f"Packing {name}", file=sys.stderr)
    with TemporaryDirectory() as scratch:
        tree, archive = Path(scratch, "tree"), Path(scratch, "archive")
        tree.mkdir()
        fill(tree)
        compress(tree, archive)
        if archive.stat().st_size >= MAX_PART_BYTES:
            sys.exit(f"The part {name} has outgrown 60 MiB. Divide its wheels in `wheels_by_part`.")
        for outdated in out.glob(f"{name}-*.tar.xz"):
            outdated.unlink()
        shutil.move(archive, part)


def unpack(wheels: Sequence[str], python: str, tree: Path) -> None:
    left_out = re.compile("|".join(LEFT_OUT))
    with TemporaryDirectory() as downloads:
        command = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--only-binary", ":all:"]
        command += [f"--platform=manylinux{glibc}_x86_64" for glibc in ("_2_28", "_2_17", "2014")]
        subprocess.run([*command, "--python-version", python, "--dest", downloads, *wheels], check=True)
        for wheel in Path(downloads).iterdir():
            with zipfile.ZipFile(wheel) as archive:
                names = [
                    name for name in archive.namelist() if name in KERNELS or not left_out.fullmatch(name)
                ]
                archive.extractall(tree, names)
    device_code.keep_only(HOPPER, {tree / name: KERNELS[name] for name in KERNELS if (tree / name).exists()})
    for library in tree.rglob("*.so"):
        if b"$ORIGIN/../" not in library.read_bytes():  # auditwheel has edited it, and strip would break it.
            subprocess.run(["strip", "--strip-unneeded", library], check=True)


def copy_transcripts(paths: Sequence[Path], tree: Path) -> None:
    (tree / "transcripts").mkdir()
    for number, path in enumerate(paths):  # Two folders may have files of one name.
        shutil.copyfile(path, tree / "transcripts" / f"{number}-{path.name}")


def compress(tree: Path, archive: Path) -> None:
    """Files of one type go together, and the x86 filter makes calls in machine code repeat."""
    filters = [{"id": lzma.FILTER_X86}, {"id": lzma.FILTER_LZMA2, "preset": 9, "dict_size": 2**27, "pb": 0}]
    files = [path for path in tree.rglob("*") if path.is_file()]
    with lzma.open(archive, "wb", filters=filters) as stream, tarfile.open(fileobj=stream, mode="w|") as tar:
        for path in sorted(files, key=lambda path: (path.suffix, path)):
            tar.add(path, path.relative_to(tree))


if __name__ == "__main__":
    main()
