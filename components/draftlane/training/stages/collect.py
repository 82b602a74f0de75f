"""The target answers the prompts on vLLM, which keeps the hidden states of that same pass."""

import asyncio
import shutil
import time
from collections.abc import Iterator
from contextlib import aclosing
from pathlib import Path
from typing import Any

from vllm.config import KVTransferConfig
from vllm.distributed.kv_transfer.kv_connector.v1.example_hidden_states_connector import load_hidden_states
from vllm.inputs import tokens_input
from vllm.sampling_params import SamplingParams
from vllm.usage.usage_lib import UsageContext
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.engine.async_llm import AsyncLLM

from draftlane.engines.vllm.driver.arguments import engine_arguments
from draftlane.errors import DraftlaneError
from draftlane.planning.hardware import Hardware
from draftlane.training.plan import MIN_PROMPTS
from draftlane.training.record import Collected
from draftlane.training.run import StageArgs
from draftlane.training.stages import cpu, samples
from draftlane.tuning.notes import Notes
from draftlane.tuning.progress import Progress
from draftlane.tuning.prompts import Prompt
from draftlane.tuning.prompts.messages import with_parsed_arguments

SHORTEST_CUT = 8
"""The deadline cuts answers off, and what they have is kept. It spares those with fewer tokens than this."""


class UndraftedScheduler(Scheduler):  # type: ignore[misc]
    """To vLLM, keeping hidden states is a way of drafting. Verifying its dummies would double the work."""

    def update_draft_token_ids(self, drafts: Any) -> None:
        pass


def run(args: StageArgs, deadline: float, progress: Progress) -> Collected:
    incoming = args.folder.work.resolve() / "incoming"
    shutil.rmtree(incoming, ignore_errors=True)
    incoming.mkdir()
    args.folder.states.mkdir(exist_ok=True)
    return asyncio.run(_collect(args, incoming, deadline, progress))


async def _collect(args: StageArgs, incoming: Path, deadline: float, progress: Progress) -> Collected:
    config = _engine_arguments(args, incoming).create_engine_config(UsageContext.OPENAI_API_SERVER)
    llm = AsyncLLM.from_vllm_config(config, disable_log_stats=True)
    try:
        if args.engine.hardware is Hardware.CPU:
            await llm.collective_rpc(cpu.WorkerExtension.patch_connector.__name__)
        return await Collector(llm, args, incoming, deadline, progress).run()
    finally:
        llm.shutdown()


def _engine_arguments(args: StageArgs, incoming: Path) -> Any:
    arguments = engine_arguments(args.engine, incoming)
    layers = [*args.shape.aux_layers, args.shape.target_layers]
    arguments.speculative_config = {
        "method": "extract_hidden_states",
        "num_speculative_tokens": 1,
        "draft_model_config": {"hf_config": {"eagle_aux_hidden_state_layer_ids": layers}},
    }
    arguments.kv_transfer_config = KVTransferConfig(
        kv_connector="ExampleHiddenStatesConnector",
        kv_role="kv_producer",
        kv_connector_extra_config={"shared_storage_path": str(incoming), "allow_custom_save_path": True},
    )
    arguments.scheduler_cls = f"{__name__}.{UndraftedScheduler.__name__}"
    arguments.async_scheduling = arguments.enable_prefix_caching = False
    arguments.kv_events_config = None
    if args.engine.hardware is Hardware.CPU:
        arguments.worker_extension_cls = f"{cpu.__name__}.{cpu.WorkerExtension.__name__}"
    return arguments


class Collector:
    def __init__(
        self, llm: Any, args: StageArgs, incoming: Path, deadline: float, progress: Progress
    ) -> None:
        self._llm, self._args, self._incoming = llm, args, incoming
        self._deadline, self._progress = deadline, progress
        self._longest = min(args.scale.longest, llm.model_config.max_model_len)
        kept = [samples.read(path) for path in args.folder.state_files()]
        self._answered = {sample.prompt for sample in kept}
        self._tokens = sum(len(sample.answer) for sample in kept)
        self._bytes = sum(len(sample.tokens) for sample in kept) * args.shape.bytes_per_token
        self._written = self._tokens
        """With the answers in flight."""
        self._notes = Notes()

    async def run(self) -> Collected:
        waiting = (each for each in enumerate(self._args.prompts) if each[0] not in self._answered)
        async with asyncio.TaskGroup() as clients:
            for _ in range(self._args.scale.concurrency):
                clients.create_task(self._answer_each(waiting))
        skipped = " ".join(self._notes.sentences())
        if len(self._answered) < MIN_PROMPTS:
            raise DraftlaneError(f"There is nothing to train on. {skipped or 'The answers are empty.'}")
        self._progress.finish(f"Answered {len(self._answered):,} prompts. {skipped}")
        return Collected(answers=len(self._answered), tokens=self._tokens)

    def _is_out_of_time(self) -> bool:
        return time.monotonic() > self._deadline

    def _is_done(self) -> bool:
        is_spent = self._is_out_of_time() or self._bytes >= self._args.state_bytes
        return is_spent and len(self._answered) >= MIN_PROMPTS

    async def _answer_each(self, waiting: Iterator[tuple[int, Prompt]]) -> None:
        for number, prompt in waiting:
            if self._is_done():
                return
            tokens = self._tokenize(prompt)
            if tokens is None:
                continue
            room = self._longest - self._args.job.max_tokens
            if len(tokens) > room:
                cause = f"Skipped a prompt of over {room} tokens; a lower --max-tokens leaves more room"
                self._notes.add(cause, prompt.place)
                continue
            file = self._incoming / f"{number}.safetensors"
            if await self._answer(number, tokens, file):
                self._keep(number, len(tokens), await asyncio.to_thread(load_hidden_states, str(file)))
                file.unlink()
                Path(f"{file}.lock").unlink()

    def _tokenize(self, prompt: Prompt) -> list[int] | None:
        tokenizer = self._llm.get_tokenizer()
        if prompt.raw:
            return list(tokenizer.encode(prompt.messages[-1]["content"]))
        template = self._args.job.chat_template
        if not (template or getattr(tokenizer, "chat_template", True)):
            raise DraftlaneError(
                "The model has no chat template. Give --chat-template or --raw, and a new -o."
            )
        try:
            text = tokenizer.apply_chat_template(
                [with_parsed_arguments(message) for message in prompt.messages],
                tools=list(prompt.tools) or None,
                chat_template=template,
                add_generation_prompt=True,
                tokenize=False,
            )
        except Exception as error:  # A template may raise anything.
            self._notes.add(f"Skipped a prompt that the chat template refuses ({error!s:.200})", prompt.place)
            return None
        return list(tokenizer.encode(text, add_special_tokens=False))

    async def _answer(self, number: int, prompt: list[int], file: Path) -> int:
        """How many tokens it wrote. vLLM saves their states in `file`, even if we hang up."""
        job, count = self._args.job, 0
        saving = {"include_output_tokens": True, "hidden_states_path": str(file)}
        params = SamplingParams(
            max_tokens=job.max_tokens,
            temperature=job.temperature,
            detokenize=False,
            extra_args={"kv_transfer_params": saving},
        )
        results = self._llm.generate(tokens_input(prompt), params, str(number))
        async with aclosing(results):
            async for result in results:
                self._written += len(result.outputs[0].token_ids) - count
                count = len(result.outputs[0].token_ids)
                self._progress.show(f"Answers: {len(self._answered):,}, tokens: {self._written:,}")
                if count >= SHORTEST_CUT and self._is_out_of_time():
                    break
        return count

    def _keep(self, number: int, prompt_tokens: int, saved: Any) -> None:
        sample = samples.Sample(number, prompt_tokens, saved["token_ids"])
        if not saved["hidden_states"].isfinite().all():
            raise DraftlaneError("The target's hidden states overflow. Give --dtype bfloat16.")
        if len(sample.answer):
            samples.write(self._args.folder.state_file(len(self._answered)), sample, saved["hidden_states"])
            self._answered.add(number)
            self._tokens += len(sample.answer)
            self._bytes += len(sample.tokens) * self._args.shape.bytes_per_token
