"""Runs a command with the offline bundle that this file came in. Call it from the root of a checkout.

    python3 OUT/run.py python3 -m draftlane serve MODEL
    python3 OUT/run.py python3 dev/benchmarks/gpu.py

Each part is unpacked once, under $DRAFTLANE_BUNDLE_HOME or the temporary folder.
"""

import os
import sys
import tarfile
import tempfile
import tomllib
from concurrent.futures import ProcessPoolExecutor
from importlib.util import find_spec
from pathlib import Path

HOME = Path(
    os.environ.get("DRAFTLANE_BUNDLE_HOME") or Path(tempfile.gettempdir(), f"draftlane-{os.getuid()}")
)
PARTS = ("vllm", "dynamo", "libraries")
PLUGINS = "vllm.general_plugins"
OFFLINE = {
    "HF_HUB_OFFLINE": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",  # FlashInfer is not in the bundle.
    "VLLM_USE_LAYERNAME": "0",  # These two need parts of PyTorch's compiler that are new in 2.11.
    "VLLM_USE_MEGA_AOT_ARTIFACT": "0",
    "VLLM_TRITON_JIT_WARMUP_NUM_THREADS": str(os.cpu_count()),
    "TRITON_CACHE_DIR": str(HOME / "triton"),  # vLLM would keep one for each configuration.
    "DRAFTLANE_TRANSCRIPTS": str(HOME / "transcripts" / "transcripts"),
}


def main() -> None:
    checkout = Path.cwd()
    if not sys.argv[1:] or not (checkout / "components" / "draftlane").is_dir():
        sys.exit(__doc__)
    HOME.mkdir(mode=0o700, parents=True, exist_ok=True)
    if HOME.stat().st_uid != os.getuid():
        sys.exit(f"{HOME} belongs to another user. Set DRAFTLANE_BUNDLE_HOME to a folder of your own.")
    with ProcessPoolExecutor() as pool:
        list(pool.map(unpack, Path(__file__).parent.glob("*.tar.xz")))
    if missing := [name for name in PARTS if not (HOME / name).exists()]:
        sys.exit(f"These parts have yet to come: {', '.join(missing)}. Put them beside {__file__}.")
    describe_draftlane(checkout)
    if find_spec("llguidance") is None:  # vLLM's annotations need two names. xgrammar does the work.
        (HOME / "draftlane" / "llguidance.py").write_text("LLMatcher = LLTokenizer = object\n")

    paths = [checkout / "components", checkout / "dev" / "offline", HOME / "draftlane"]
    paths += [HOME / name for name in PARTS]
    paths += filter(None, [os.environ.get("PYTHONPATH")])
    env = OFFLINE | os.environ | {"PYTHONPATH": os.pathsep.join(map(str, paths))}
    env.pop("PYTHONDONTWRITEBYTECODE", None)
    os.execvpe(sys.argv[1], sys.argv[1:], env)


def unpack(part: Path) -> None:
    """A link without the digest marks the part as whole, and as the one in use."""
    folder = HOME / part.name.removesuffix(".tar.xz")
    link = HOME / part.name.partition("-")[0]
    if link.resolve() != folder.resolve():
        with tarfile.open(part, "r|xz") as tar:
            tar.extractall(folder, filter="data")
        link.unlink(missing_ok=True)
        link.symlink_to(folder.name)


def describe_draftlane(checkout: Path) -> None:
    """Writes the metadata that pip would, without which vLLM finds no plugin."""
    project = tomllib.loads((checkout / "pyproject.toml").read_text())["project"]
    info = HOME / "draftlane" / "draftlane.dist-info"
    info.mkdir(parents=True, exist_ok=True)
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: draftlane\nVersion: {project['version']}\n")
    plugins = project.get("entry-points", {}).get(PLUGINS, {}) | {"older_torch": "older_torch:register"}
    lines = [f"[{PLUGINS}]", *(f"{name} = {target}" for name, target in plugins.items())]
    (info / "entry_points.txt").write_text("\n".join(lines))


if __name__ == "__main__":
    main()
