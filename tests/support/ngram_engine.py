"""Runs batches through a real vLLM with our n-gram drafter, or through a plain one, and records the answers.

python -m tests.support.ngram_engine plain|drafting CASES.json    # adds the answers to the file
"""

import asyncio
import itertools
import json
import os
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from draftlane.engines.vllm.core.ipc import MEMORY_TENANT, PREDICTION, RESUMED
from draftlane.engines.vllm.driver.governor_client import GovernorClient
from draftlane.engines.vllm.ngram import counts
from draftlane.engines.vllm.plan.capabilities import installed, uses_runner_v2
from draftlane.speculation.depth import DepthPolicy
from draftlane.speculation.governor.plan import Fit
from draftlane.speculation.methods import Method, NgramConfig, Speculation
from tests.support import runner_v2
from tests.support.governed_engine import arguments, forked, import_vllm

TOKENS = 32
MODEL_DEPTH = 3
DIGITS = list(b"012")
SHORT = list(b"Say: abc")
LONG = [
    list((letter + "The quick brown fox jumps over the lazy dog. " * 3).encode()[:108]) for letter in "abcd"
]
"""Each fills most of a KV block, so that the four answers need more blocks than the engine has."""


def batches(samples, answer):
    """By name, each request's prompt, tenant and options. `answer` is plain decoding's to `SHORT`."""
    from vllm.sampling_params import RequestOutputKind, StructuredOutputsParams

    text = bytes(answer).decode()
    predicted = {"extra_args": {PREDICTION: answer}}
    edited = {"extra_args": {PREDICTION: [*answer[:12], *b"###", *answer[15:]]}}
    resumed = {"extra_args": {PREDICTION: answer, RESUMED: answer[:10]}}
    grammar = StructuredOutputsParams(regex=f"{text[:9]}[0-9]{{3}}[a-z ]{{40}}")
    sampled = {"temperature": 2, "allowed_token_ids": DIGITS, "max_tokens": 16}
    sampled["extra_args"] = {PREDICTION: DIGITS[:1] * 16}
    return {
        "first": [(SHORT, "a", {})],
        "remembered": [(SHORT, "a", {})],
        "strangers": [(SHORT, None, {}), (SHORT, "another", {})],
        "predicted": [(SHORT, "b", predicted), (SHORT, "c", edited), (SHORT + answer[:10], "d", resumed)],
        "stopped": [(SHORT, "e", {**predicted, "stop": [text[14:20]]})],
        "structured": [(SHORT, "f", {**predicted, "structured_outputs": grammar}), (SHORT, "g", predicted)],
        "choices": [
            (
                SHORT,
                "h",
                {
                    **predicted,
                    "n": 2,
                    "output_kind": RequestOutputKind.FINAL_ONLY,
                    "temperature": 0.01,
                    "seed": 0,
                },
            )
        ],
        "preempted": [(prompt, "i", {"max_tokens": 28}) for prompt in LONG],
        "sampled": [(SHORT, f"s{seed}", {**sampled, "seed": seed}) for seed in range(samples)],
    }


def run_batch(engine, name, requests):
    from vllm import SamplingParams

    for index, (prompt, tenant, options) in enumerate(requests):
        extra = {MEMORY_TENANT: tenant, **options.get("extra_args", {})}
        params = SamplingParams(**{"temperature": 0, "max_tokens": TOKENS, **options, "extra_args": extra})
        prompt = {"type": "token", "prompt_token_ids": prompt, "cache_salt": tenant}
        engine.add_request(f"{name}-{index:04}", prompt, params)
    scheduler, finished, preempted = engine.engine_core.engine_core.scheduler, {}, False
    while engine.has_unfinished_requests():
        finished |= {each.request_id: each.outputs for each in engine.step() if each.finished}
        preempted |= any(request.num_preemptions for request in scheduler.requests.values())
    choices = [choice for _, outputs in sorted(finished.items()) for choice in outputs]
    return {"answers": list(map(describe, choices)), "preempted": preempted}


def describe(choice):
    answer = {"text": choice.text, "tokens": list(choice.token_ids)}
    if metrics := choice.spec_decode_metrics:
        answer["steps"], answer["drafted"] = sum(metrics.histogram), metrics.num_draft_tokens
        answer["longest"] = max(length for length, steps in enumerate(metrics.histogram) if steps)
        answer["ngram_drafted"], answer["ngram_accepted"] = counts.of_request(metrics)
    return answer


def start(config):
    from vllm import LLMEngine
    from vllm.v1.executor import Executor

    from draftlane.engines.vllm.patches.install import Patches

    Patches()
    # Five blocks for each kind of attention, and vLLM's null block.
    kinds = len(set(getattr(config.model_config.hf_text_config, "layer_types", None) or ["full"]))
    config.cache_config.num_gpu_blocks_override = 5 * kinds + 1
    return LLMEngine(config, Executor.get_class(config), log_stats=False)


async def plain(case):
    engine = start(arguments(case).create_engine_config())
    answer = run_batch(engine, "reference", [(SHORT, "a", {})])["answers"][0]["tokens"]
    return {name: run_batch(engine, name, each) for name, each in batches(case["samples"], answer).items()}


async def drafting(case):
    state = TemporaryDirectory()
    method, ngram = Method(case["method"]), NgramConfig(8 << 20, 16, state.name)
    speculation = Speculation(
        method, case["drafter"], MODEL_DEPTH if method.has_weights else 16, 2, {}, ngram
    )
    with state, TemporaryDirectory() as directory:
        depth = MODEL_DEPTH if method.has_weights else 8
        client = GovernorClient(speculation, DepthPolicy(depth), Path(directory))
        engine_args = arguments(case)
        client.configure(engine_args)
        await client.start()
        if case["asynchronous"]:
            os.environ.update(runner_v2.OVERLAP)
        config = engine_args.create_engine_config()
        engine = start(config)
        if installed().has_runner_v1:
            engine.collective_rpc(patch_sampler)
        # As on a GPU, more tokens make a step no longer. The interpreter's own times would stop long drafts.
        scheduler = engine.engine_core.engine_core.scheduler
        scheduler.clock = lambda: scheduler.current_step
        fits = take_turns_at_fitting(engine, can_cut=case["can_cut"]) if case["asynchronous"] else []
        results = {}
        for name, requests in batches(
            case["samples"], case["plain"]["first"]["answers"][0]["tokens"]
        ).items():
            if name == "sampled":  # Most of these drafts fail, and the interpreter is slow to find that out.
                client.set_policy(DepthPolicy(2))
            await asyncio.sleep(0.01)
            results[name] = run_batch(engine, name, requests)
        engine.engine_core.shutdown()
        client.close()
        saved = saved_answers(ngram, config.model_config, "a")
    return {
        "saved": saved,
        "batches": results,
        "fits": sorted(set(fits)),
        "runner_v2": uses_runner_v2(config),
        "scheduler": type(scheduler).__name__,
    }


def saved_answers(ngram, model_config, tenant):
    from draftlane.engines.vllm.ngram.create import _vocabulary
    from draftlane.speculation.ngram.memory import tenant_digest
    from draftlane.speculation.ngram.store import StateFile

    state = StateFile(Path(ngram.state_folder), model_config.model, _vocabulary(model_config), 10**6).load()
    digest = tenant_digest(json.dumps([None, tenant]))
    return [tokens.tolist() for owner, tokens in state.answers if owner == digest]


def take_turns_at_fitting(engine, can_cut):
    """The planner would settle on one. Returns a list that gets the fit of each step that we draft for."""
    core = engine.engine_core.engine_core
    planner, drafter = core.scheduler._governor, core.model_executor.driver_worker.worker._drafter
    drafter.clock, drafter._can_cut = core.scheduler.clock, can_cut
    rates, turns = planner._rates, itertools.cycle([*[Fit.PADDED] * 3, *[Fit.CUT] * 3, Fit.OWN])
    finish, fits = drafter.finish, []

    def favour_one(*arguments):
        favoured = next(turns)
        return {key: rate * (100 if key[0] is favoured else 1) for key, rate in rates(*arguments).items()}

    def note_fit(output):
        if drafter._drafts:
            fits.append("late" if drafter._is_late else "early")
        return finish(output)

    planner._rates, drafter.finish = favour_one, note_fit
    return fits


def patch_sampler(worker):
    from draftlane.engines.vllm.patches.cpu_sampler import CpuSamplerPatch

    CpuSamplerPatch.patch_cpu_sampler(worker)


def main(side, path):
    import_vllm()
    cases, baselines = json.loads(path.read_text()), {}
    for case in cases.values():
        if side == "drafting":
            case |= forked(drafting, case)
            continue
        key = case["target"], case["samples"]
        if key not in baselines:
            baselines[key] = forked(plain, case)
        case["plain"] = baselines[key]
    path.write_text(json.dumps(cases))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
