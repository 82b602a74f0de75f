"""Runs a real governed vLLM while its depth changes, or a plain one, and records what each case wrote.

    python -m tests.support.governed_engine CASES.json    # writes CASES.out

It is its own process because the model runner is chosen by environment, when vLLM is imported. The engine
core is in this process, so the policy can change between one step and the next.
"""

import asyncio
import importlib
import itertools
import json
import multiprocessing
import sys
from collections.abc import Callable, Coroutine
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from draftlane.engines.vllm import environment
from draftlane.engines.vllm.core.ipc import NO_DRAFTS
from draftlane.engines.vllm.driver.governor_client import GovernorClient
from draftlane.engines.vllm.plan.capabilities import uses_runner_v2
from draftlane.speculation.depth import DepthPolicy
from draftlane.speculation.methods import Method, Speculation

POLICIES = [DepthPolicy(depth=3), DepthPolicy(depth=0), DepthPolicy(), DepthPolicy(depth=1), DepthPolicy()]
STEPS_PER_POLICY = 3
OPT_OUT_TOKENS = 12


def arguments(case: dict[str, Any]) -> Any:
    from vllm import EngineArgs

    return EngineArgs(
        model=case["target"],
        dtype="float32",
        enforce_eager=True,
        max_model_len=512,
        max_num_seqs=8,
        max_num_batched_tokens=512,  # DFlash pads to it, in a loop that the interpreter is slow at.
        kv_cache_memory_bytes=256 << 20,
        gpu_memory_utilization=0.05,
        distributed_executor_backend="uni",
    )


async def generate(case: dict[str, Any], engine_args: Any, client: GovernorClient | None) -> dict[str, Any]:
    """The last prompt opts out, and has a shorter answer. The first arrives while the others decode."""
    from vllm import LLMEngine, SamplingParams
    from vllm.v1.executor import Executor

    config = engine_args.create_engine_config()
    # vLLM turns this off on a CPU because it gains nothing there, not because it cannot run.
    config.scheduler_config.async_scheduling = bool(client and case.get("asynchronous"))
    engine = LLMEngine(config, Executor.get_class(config), log_stats=False)
    last = len(case["prompts"]) - 1

    def add(index: int) -> None:
        tokens, extra = (OPT_OUT_TOKENS, {NO_DRAFTS: True}) if index == last else (case["max_tokens"], None)
        params = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True, extra_args=extra)
        [prompt] = engine.renderer.render_cmpl([{"prompt": case["prompts"][index]}])
        engine.add_request(str(index), prompt, params)

    for index in range(1, last + 1):
        add(index)
    answers = {}
    for step in itertools.count():
        if step == 2:
            add(0)
        if not engine.has_unfinished_requests():
            break
        if client and step % STEPS_PER_POLICY == 0:
            client.set_policy(POLICIES[step // STEPS_PER_POLICY % len(POLICIES)])
        await asyncio.sleep(0.001)
        answers |= {int(each.request_id): each.outputs[0] for each in engine.step() if each.finished}
    await asyncio.sleep(0.05)
    engine.engine_core.shutdown()
    ordered = [answers[index] for index in sorted(answers)]
    return {
        "tokens": [list(answer.token_ids) for answer in ordered],
        "metrics": [asdict(answer.spec_decode_metrics) for answer in ordered] if client else None,
        "runner_v2": uses_runner_v2(config),
    }


async def governed(case: dict[str, Any]) -> dict[str, Any]:
    speculation = Speculation(Method(case["method"]), case["drafter"], case["ceiling"], 2, case["options"])
    directory = TemporaryDirectory()
    client = GovernorClient(speculation, DepthPolicy(), Path(directory.name))
    engine_args = arguments(case)
    client.configure(engine_args)
    engine_args.per_request_spec_decode_metrics = "detailed"
    await client.start()
    try:
        result = await generate(case, engine_args, client)
        client.set_policy(DepthPolicy())
        assert client.state is not None
        return {**result, "state": asdict(client.state)}
    finally:
        client.close()
        directory.cleanup()


async def plain(case: dict[str, Any]) -> dict[str, Any]:
    return await generate(case, arguments(case), None)


def forked(engine: Callable[[dict[str, Any]], Coroutine[Any, Any, Any]], case: dict[str, Any]) -> Any:
    """A process can hold only one engine in its life. A fork at least spares each the imports."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
        return process.submit(_run, engine, case).result()


def _run(engine: Any, case: dict[str, Any]) -> Any:
    return asyncio.run(engine(case))


def import_vllm() -> None:
    environment.prepare({"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "OMP_NUM_THREADS": "1"})
    for module in ("vllm.v1.engine.llm_engine", "vllm.v1.worker.cpu_worker"):
        importlib.import_module(module)


def main(path: Path) -> None:
    import_vllm()
    cases = json.loads(path.read_text())
    results = {name: forked(governed if case["method"] else plain, case) for name, case in cases.items()}
    path.with_suffix(".out").write_text(json.dumps(results))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
