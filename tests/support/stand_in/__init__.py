"""A stand-in H100, on which vLLM's CUDA build loads, compiles, captures graphs and serves. No kernel runs.

    .venv/cuda/bin/python -m tests.support.stand_in draftlane serve MODEL --load-format dummy

`cuda/` replaces the CUDA libraries, and `plugin/` makes up the tokens. So it shows whether the host's code
works and how long that takes, and nothing about a model's output or a GPU's speed.

- Kernels are compiled for the H100. A launch fails if it has no code for that card, and else does nothing.
- Each process has 80 GB of memory, and fails beyond that. Copies of up to 1 MiB happen.
- Waiting for the device during a graph's capture fails, as on a real one. A replay does nothing.
- Events measure the host's time.
- A request writes its `trace_decode_token_ids`, and then repeats its prompt. Sampling options and grammars
  have no effect. A draft that the host made is accepted as far as it equals that answer, and no other is.

Every process gets `DRAFTLANE_STAND_IN_GPU=1`, so that a benchmark can say where it ran.
"""

import os
import subprocess
from pathlib import Path

from tests.support.stand_in import library

HERE = Path(__file__).parent
MARK = "DRAFTLANE_STAND_IN_GPU"
"""Is 1 in every process on the stand-in, so that a benchmark can say so."""

_FIND_TORCH = "from importlib.util import find_spec; print(find_spec('torch').origin)"


def environment(python: str | Path) -> dict[str, str]:
    """Variables to add to those of a process. `python` has a torch for CUDA 13, and comes first on PATH."""
    programs = Path(python).absolute().parent
    packages = Path(subprocess.check_output([python, "-c", _FIND_TORCH], text=True).strip()).parents[1]
    toolkit = packages / "nvidia/cu13"
    if not toolkit.is_dir():
        raise FileNotFoundError(f"The stand-in GPU needs a torch for CUDA 13, and {python} has another")
    # Kernels are tuned by timing them, so what is compiled here must never reach a real card.
    cache = programs.parent / "stand-in"
    libraries = library.build(packages, cache)
    return {
        MARK: "1",
        "LD_PRELOAD": _before("LD_PRELOAD", libraries / library.LIBRARY),
        "LD_LIBRARY_PATH": _before("LD_LIBRARY_PATH", libraries),
        "PATH": _before("PATH", HERE / "bin", programs),
        "PYTHONPATH": _before("PYTHONPATH", HERE / "plugin"),
        "TRITON_LIBCUDA_PATH": str(libraries),
        "TRITON_CACHE_DIR": str(cache / "triton"),
        "TORCHINDUCTOR_CACHE_DIR": str(cache / "inductor"),
        "VLLM_CACHE_ROOT": str(cache / "vllm"),
        # Without its precompiled kernels, FlashInfer builds its sampler once, with the nvcc in the wheels.
        "CUDA_HOME": str(toolkit),
        "LIBRARY_PATH": _before("LIBRARY_PATH", libraries),
        "FLASHINFER_WORKSPACE_BASE": str(cache),
        "FLASHINFER_NO_DOWNLOAD": "1",
        # Each process has a card of its own, so NIXL cannot use CUDA IPC, and copies KV through the host.
        "UCX_TLS": "cuda_copy,tcp,self",
        "UCX_NET_DEVICES": "lo",
    }


def _before(variable, *entries):
    return os.pathsep.join(filter(None, [*map(str, entries), os.environ.get(variable)]))
