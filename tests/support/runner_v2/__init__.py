"""Runs Model Runner V2, which vLLM uses on GPUs, on a CPU: Triton's interpreter executes its kernels.

It makes a few tokens a second, so keep prompts and answers short.

    with serve(model, env=runner_v2.environment()) as server: ...  # on the installed vLLM
    with serve(model, env=runner_v2.environment("0.36")) as server: ...

`pytest --vllm 0.36 FILE` runs a whole file on that release, with every process that it starts.
"""

import os
import sys
from importlib import import_module
from pathlib import Path

HERE = Path(__file__).parent
OVERLAP = {"RUNNER_V2_OVERLAP": "1"}
"""Added to `environment`, it makes scheduling asynchronous, as on a GPU."""


def environment(version: str | None = None) -> dict[str, str]:
    """Variables to add to those of the process that starts the engine."""
    paths = [str(HERE), *([str(folder_of(version))] if version else [])]
    paths += [path for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path]
    variables = {"TRITON_INTERPRET": "1", "PYTHONPATH": os.pathsep.join(dict.fromkeys(paths))}
    if version:  # In one cache, each release would replace what the other knows of a model.
        return variables | {"VLLM_CACHE_ROOT": str(folder_of(version) / "cache")}
    return variables | {"VLLM_USE_V2_MODEL_RUNNER": "1"}


def folder_of(version: str) -> Path:
    for entry in sys.path:
        if (folder := Path(entry, f"vllm-{version}")).is_dir():
            return folder
    raise FileNotFoundError(f"vLLM {version} is not here; run `bash dev/install_gpu_vllm.sh`")


def switch_to(version: str) -> None:
    """For this process, which has not imported vLLM yet, and its children."""
    folder = str(folder_of(version))
    if folder not in sys.path:
        os.environ.update(environment(version))
        sys.path.insert(0, folder)
        import_module(f"{__name__}.sitecustomize")
