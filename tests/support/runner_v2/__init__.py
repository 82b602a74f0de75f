"""Runs Model Runner V2, which vLLM uses on GPUs, on a CPU: Triton's interpreter executes its kernels.

It makes a few tokens a second, so keep prompts and answers short.

    with serve(model, env=runner_v2.environment()) as server: ...
"""

import os
from pathlib import Path


def environment() -> dict[str, str]:
    """Variables to add to those of the process that starts the engine."""
    paths = [str(Path(__file__).parent), *filter(None, [os.environ.get("PYTHONPATH")])]
    return {"VLLM_USE_V2_MODEL_RUNNER": "1", "TRITON_INTERPRET": "1", "PYTHONPATH": os.pathsep.join(paths)}
