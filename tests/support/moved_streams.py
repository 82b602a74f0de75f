"""Answers requests on a real engine: each once whole, and again from several points within its answer.

python -m tests.support.moved_streams JOB.pickle    # adds the answers to the file
"""

import asyncio
import json
import os
import pickle
import sys
from dataclasses import replace
from pathlib import Path
from uuid import uuid4

from draftlane.engines.base import EngineRequest
from draftlane.engines.vllm.backend import VllmBackend
from tests.support.kv_sides import plan

THINK, END_THINK = 1, 2
CUTS = (1, 3, 8)


def add_thinking_marks(folder):
    """Two bytes of the tiny tokenizer become the marks."""
    path = Path(folder, "tokenizer.json")
    tokenizer = json.loads(path.read_text())
    marks = {THINK: "<think>", END_THINK: "</think>"}
    vocabulary = tokenizer["model"]["vocab"]
    tokenizer["model"]["vocab"] = {marks.get(token, text): token for text, token in vocabulary.items()}
    ordinary = tokenizer["added_tokens"][0] | {"special": False}
    tokenizer["added_tokens"][:0] = [ordinary | {"id": token, "content": marks[token]} for token in marks]
    path.write_text(json.dumps(tokenizer))


async def answer(engines, request):
    request = replace(request, id=uuid4().hex)
    if prefill := engines.get("prefill"):
        sampling = {"max_tokens": 1, "temperature": 0.0, "ignore_eos": True}
        async for output in prefill.generate(
            EngineRequest(request.id, request.prompt, sampling, keep_kv=True)
        ):
            request = replace(request, handoff=output.handoff, report=True)
    outputs = [each async for each in (engines.get("decode") or engines["agg"]).generate(request)]
    return {
        "tokens": [token for output in outputs for token in output.tokens],
        "finish_reason": outputs[-1].finish_reason,
        "accepted": outputs[-1].spec_decode.accepted,
        "transferred": outputs[-1].transferred_tokens,
    }


async def whole_and_moved(engines, request):
    whole = await answer(engines, request)
    cuts = [cut for cut in CUTS if cut < len(whole["tokens"])]
    moved = [replace(request, prompt=request.prompt + whole["tokens"][:cut], resumed=cut) for cut in cuts]
    rests = await asyncio.gather(*(answer(engines, each) for each in moved))
    return {"whole": whole, "moved": list(zip(cuts, rests, strict=True))}


async def run(job):
    engines = {}
    try:
        for role in job["roles"]:
            os.environ.pop("VLLM_NIXL_SIDE_CHANNEL_PORT", None)
            engines[role] = VllmBackend().create_engine(plan(*job["words"], "--role", role))
            await engines[role].start()
        requests = {name: EngineRequest(name, **fields) for name, fields in job["requests"].items()}
        results = await asyncio.gather(*(whole_and_moved(engines, each) for each in requests.values()))
        return dict(zip(requests, results, strict=True))
    finally:
        for engine in engines.values():
            await engine.stop()


if __name__ == "__main__":
    path = Path(sys.argv[1])
    job = pickle.loads(path.read_bytes())
    path.write_bytes(pickle.dumps(job | {"answers": asyncio.run(run(job))}))
