"""A vLLM plugin with which a request dictates its answer, so that random weights can accept drafts.

vLLM does the forcing under `--enable-trace-replay`, in one kernel after sampling, and accepts a draft as
far as it equals the answer. Its OpenAI routes have no field for the tokens, so they come in `vllm_xargs`.
"""

import copy
import os
from pathlib import Path
from typing import Any

FIELD = "forced_answer"


def environment(folder: Path) -> dict[str, str]:
    """Under it, a server finds this plugin. The entry point is written in `folder`."""
    info = folder / "forced_answers.dist-info"
    info.mkdir(exist_ok=True)
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: forced-answers\nVersion: 1\n")
    (info / "entry_points.txt").write_text(f"[vllm.general_plugins]\n{__name__} = {__name__}:register\n")
    paths = [os.environ.get("PYTHONPATH"), str(folder), str(Path(__file__).parent)]
    return {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, paths))}


def register() -> None:
    from vllm.v1.engine.input_processor import InputProcessor

    process_inputs = InputProcessor.process_inputs

    def process_forced(
        processor: Any, request_id: str, prompt: Any, params: Any, *args: Any, **kwargs: Any
    ) -> Any:
        return process_inputs(processor, request_id, prompt, _with_trace(params), *args, **kwargs)

    InputProcessor.process_inputs = process_forced


def _with_trace(params: Any) -> Any:
    extra = dict(params.extra_args or {})
    if FIELD not in extra:
        return params
    forced = copy.copy(params)
    forced.trace_decode_token_ids, forced.extra_args = extra.pop(FIELD), extra
    return forced
