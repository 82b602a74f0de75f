"""vLLM's `AsyncLLM` behind the engine seam. Import this only after `environment.prepare`."""

import asyncio
import logging
import signal
import threading
import time
from collections import Counter
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import aclosing
from multiprocessing import resource_tracker
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import vllm
from vllm.exceptions import MaxQueuedTokensError, QueueOverflowError, VLLMClientError
from vllm.sampling_params import SamplingParams
from vllm.usage.usage_lib import UsageContext
from vllm.v1.engine import exceptions as vllm_errors
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.metrics.loggers import PrometheusStatLogger

from draftlane.child_cleanup import kill_descendants
from draftlane.cluster.messages import QUEUE_FULL, EngineStats
from draftlane.cluster.settings import stall_seconds
from draftlane.engines.base import (
    EngineDeadError,
    EngineInfo,
    EngineOutput,
    EngineRequest,
    ImagePrompt,
    InvalidRequest,
)
from draftlane.engines.tokenizer import tokenizer_folder
from draftlane.engines.vllm.core import setup_report
from draftlane.engines.vllm.driver import (
    convert,
    images,
    offloading,
    sampler_limits,
    structured_output,
    transfer,
)
from draftlane.engines.vllm.driver.adapters import load_adapter, lora_requests
from draftlane.engines.vllm.driver.arguments import engine_arguments, needs_cpu_sampler_patch
from draftlane.engines.vllm.driver.governor_client import GovernorClient
from draftlane.engines.vllm.driver.headless import run_headless
from draftlane.engines.vllm.driver.stall import StallWatch, work_of_children
from draftlane.engines.vllm.driver.start_watch import StartWatch
from draftlane.engines.vllm.driver.stats import StatLogger
from draftlane.engines.vllm.patches.install import Patches
from draftlane.engines.vllm.plan.capabilities import uses_runner_v2
from draftlane.errors import DraftlaneError
from draftlane.planning.config import EngineConfig
from draftlane.planning.kv_format import Role
from draftlane.speculation.depth import DepthPolicy
from draftlane.speculation.stats import SpecDecodeStats

log = logging.getLogger(__name__)

_SOMETIMES_REFUSED: dict[str, Any] = {"min_p": 0.5, "logit_bias": {0: 1.0}}
"""Options that some releases reject while speculating, each with a value to ask about."""


class VllmEngine:
    name = "vllm"

    def __init__(self, config: EngineConfig) -> None:
        self._config = config
        self._sockets = TemporaryDirectory(prefix="draftlane-")
        self._stat_logger = StatLogger()
        self._stall = StallWatch(stall_seconds())
        self._llm: Any = None
        self._vocab_size = 0
        self._adapters = lora_requests(config.adapters)
        self._refused: frozenset[str] = frozenset()
        self._governor: GovernorClient | None = None

    async def _arguments(self) -> Any:
        directory = Path(self._sockets.name)
        arguments = engine_arguments(self._config, directory)
        speculation = self._config.speculation
        if speculation is not None:
            policy, only_prefills = DepthPolicy(self._config.depth), self._config.role is Role.PREFILL
            self._governor = GovernorClient(speculation, policy, directory, only_prefills=only_prefills)
            self._governor.configure(arguments)
            await self._governor.start()
        if self._config.role is not Role.AGG:
            transfer.configure(arguments, self._config)
        offloading.configure(arguments, self._config)
        return arguments

    async def start(self) -> EngineInfo:
        return await StartWatch(Path(self._sockets.name)).run(self._start())

    async def _start(self) -> EngineInfo:
        arguments = await self._arguments()
        try:
            # In a thread, so that `/health` answers and Ctrl-C works while the weights load.
            self._llm = await asyncio.to_thread(self._load, arguments)
        except (ValueError, RuntimeError, OSError, VLLMClientError) as error:
            log.debug("vLLM's traceback", exc_info=True)
            raise DraftlaneError(f"vLLM could not start: {error}") from None
        finally:
            offloading.unlink_shared_memory(arguments, self._config)
        if needs_cpu_sampler_patch(self._config):
            await self._llm.collective_rpc("patch_cpu_sampler")
        vllm_config = self._llm.vllm_config
        if vllm_config.parallel_config.pipeline_parallel_size > 1 and not uses_runner_v2(vllm_config):
            # A later stage gets its input buffers in a dummy run, which an eager CPU engine would skip.
            await self._llm.collective_rpc("execute_dummy_batch")
        self._warn_of_cut_context()
        for adapter in self._adapters.values():
            await load_adapter(self._llm, adapter)
        info = await self._describe()
        if info.sampling_defaults.get("min_p") and "min_p" in info.refuses:
            raise DraftlaneError(
                "The model's generation config sets min_p, which vLLM refuses while speculating. "
                """Use --override-generation-config '{"min_p": 0}', or --speculate off."""
            )
        if info.sampling_defaults.get("min_p") and "min_p" in info.undrafted:
            log.warning(
                "The model's generation config sets min_p, so only requests that set it to 0 get drafts. "
                """To draft for all, use --override-generation-config '{"min_p": 0}'."""
            )
        self._refused = info.refuses
        await self._warm_up()
        return info

    def run_headless(self) -> None:
        """In place of `start`, on a node that holds only a share of the engine."""
        loop = asyncio.new_event_loop()  # A data-parallel rank's scheduler reports to the governor's socket.
        arguments = loop.run_until_complete(self._arguments())
        threading.Thread(target=loop.run_forever, daemon=True).start()
        try:
            run_headless(self._config, self._vllm_config(arguments, headless=True))
        except (ValueError, RuntimeError, OSError, VLLMClientError) as error:
            log.debug("vLLM's traceback", exc_info=True)
            raise DraftlaneError(f"vLLM could not run headless: {error}") from None

    def _load(self, arguments: Any) -> Any:
        # Ctrl-C and a closing terminal signal the whole process group, and would end the engine core's
        # requests. The core inherits this thread's mask. Starting the resource tracker unblocks SIGINT.
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGHUP})
        resource_tracker.ensure_running()
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
        vllm_config = self._vllm_config(arguments)
        self._vocab_size = vllm_config.model_config.get_vocab_size()
        llm = AsyncLLM.from_vllm_config(vllm_config, stat_loggers=[lambda *_: self._stat_logger])
        # vLLM adds one for Prometheus, which works at every step for a registry that nothing reads.
        loggers = llm.logger_manager.stat_loggers
        loggers[:] = [each for each in loggers if type(each) is not PrometheusStatLogger]
        return llm

    def _vllm_config(self, arguments: Any, headless: bool = False) -> Any:
        # Without the context, a large GPU gets an eighth of the batch limits that `vllm serve` gives it.
        vllm_config = arguments.create_engine_config(UsageContext.OPENAI_API_SERVER, headless)
        vllm_config.structured_outputs_config.draftlane_patches = Patches()
        if self._config.drafter_overrides:
            vllm_config.speculative_config.draft_model_config.hf_config.update(self._config.drafter_overrides)
        if self._governor is not None:
            self._governor.adjust(vllm_config)
        return vllm_config

    def _warn_of_cut_context(self) -> None:
        model = self._llm.model_config
        if model.max_model_len < (self._config.full_context or 0):
            log.warning(
                "The context is cut from %d to %d tokens to fit the GPU; --max-model-len sets it",
                self._config.full_context,
                model.max_model_len,
            )

    async def _describe(self) -> EngineInfo:
        vllm_config, model = self._llm.vllm_config, self._llm.model_config
        defaults = model.get_diff_sampling_param()
        # As in `vllm serve`, a length that the operator set is a limit; the model's own is only a default.
        if model.generation_config in ("auto", "vllm"):
            cap = model.override_generation_config.get("max_new_tokens")
        else:
            cap = defaults.get("max_tokens")
        events = vllm_config.kv_events_config if vllm_config.cache_config.enable_prefix_caching else None
        if events is None and self._config.has_peers:
            log.info("No KV events without prefix caching or with data parallelism; routing is by load alone")
        block_size = await self._attention_block_size()
        context_length = min(model.max_model_len, self._config.drafter_context or model.max_model_len)
        is_split = self._config.role is not Role.AGG
        rejected = frozenset(name for name, value in _SOMETIMES_REFUSED.items() if self._refuses(name, value))
        samples_in_full = uses_runner_v2(vllm_config) or needs_cpu_sampler_patch(self._config)
        return EngineInfo(
            tokenizer_folder=await asyncio.to_thread(
                tokenizer_folder, model.tokenizer, model.tokenizer_revision
            ),
            context_length=context_length,
            block_size=block_size,
            kv_blocks=vllm_config.cache_config.num_gpu_blocks or 0,
            max_batch_size=vllm_config.scheduler_config.max_num_seqs,
            version=vllm.__version__,
            weights=f"{model.revision} {model.dtype} {model.quantization}",
            target_context_length=model.max_model_len,
            can_limit_thinking=bool(vllm_config.reasoning_config and vllm_config.reasoning_config.enabled),
            uses_prediction=bool(self._config.speculation and self._config.speculation.ngram),
            sampling_defaults=defaults,
            max_tokens_cap=cap,
            refuses=frozenset() if samples_in_full else rejected,
            undrafted=rejected if samples_in_full else frozenset(),
            adapters=self._config.adapters,
            images=await asyncio.to_thread(images.image_support, self._llm),
            kv_events=events.endpoint if events else None,
            kv=transfer.kv_format(self._config, vllm_config, block_size) if is_split else None,
            setup=await setup_report.ask(self._llm, block_size),
        )

    async def _attention_block_size(self) -> int:
        """The size in KV events. In a hybrid model it is not the configured one."""
        groups = await self._llm.engine_core.call_utility_async("get_kv_cache_group_metadata")
        sizes = [
            group["block_size"]
            for group in groups
            if group["kind"].endswith(("full_attention", "mla_attention"))
        ]
        return int(sizes[0] if sizes else self._llm.vllm_config.cache_config.block_size)

    def _refuses(self, option: str, value: Any) -> bool:
        vllm_config = self._llm.vllm_config
        try:
            SamplingParams(**{option: value}).verify(
                vllm_config.model_config, vllm_config.speculative_config, None, None
            )
        except (VLLMClientError, ValueError):
            return True
        return False

    async def _warm_up(self) -> None:
        """The first steps compile kernels for drafts and logprobs. No client should wait for that."""
        sampling = {"max_tokens": 4, "temperature": 0.0, "ignore_eos": True, "logprobs": 1}
        async for _ in self.generate(EngineRequest("warm-up", [0, 1] * 4, sampling)):
            pass
        self._stat_logger.reset()

    async def generate(self, request: EngineRequest) -> AsyncGenerator[EngineOutput, None]:
        generated: Counter[int] = Counter()
        try:
            params = convert.sampling_params(request, self._vocab_size)
            sampler_limits.check(params, self._llm, self._refused)
            if request.resumed:
                sampler_limits.check_resumable(params, self._llm.vllm_config)
            await structured_output.choose_backend(params, request, self._llm)
            results = self._llm.generate(
                convert.prompt(request),
                params,
                request.id,
                lora_request=self._adapters[request.adapter] if request.adapter else None,
                priority=request.priority,
                trace_headers=request.trace_headers,
                **request.reasoning,
            )
            async with (
                aclosing(results),
                aclosing(self._stat_logger.pacer.pace(request.id, results)) as paced,
            ):
                async for result, steps in paced:
                    for completion in result.outputs:
                        if completion.finish_reason == "error":
                            raise structured_output.failure(request, bool(generated or completion.token_ids))
                        output = convert.output(completion, result, steps)
                        generated[output.index] += len(output.tokens)
                        if output.finish_reason and output.spec_decode is None:  # No drafter: a token a step.
                            output.spec_decode = SpecDecodeStats(steps=max(generated[output.index] - 1, 0))
                        yield output
        except (VLLMClientError, ValueError) as error:
            raise InvalidRequest(str(error)) from None
        except (QueueOverflowError, MaxQueuedTokensError):
            raise InvalidRequest(QUEUE_FULL) from None
        except vllm_errors.EngineDeadError:
            raise EngineDeadError from None

    async def read_images(self, prompt: list[int], urls: Sequence[str]) -> ImagePrompt:
        try:
            return await images.read_images(self._llm, prompt, urls)
        except Exception as error:  # Each model's processor has its own errors for what it cannot take.
            raise InvalidRequest(f"The model cannot take these images: {error}") from None

    async def abort(self, request_id: str) -> None:
        await self._llm.abort(request_id)

    async def decline(self, request_id: str, handoff: Mapping[str, Any]) -> None:
        await self._llm.notify_kv_transfer_request_rejected(request_id, dict(handoff))

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        tokenizer = self._llm.get_tokenizer()
        return list(tokenizer.encode(text, add_special_tokens=add_special_tokens))

    def set_policy(self, policy: DepthPolicy) -> None:
        if self._governor is not None:
            self._governor.set_policy(policy)

    def report(self) -> EngineStats:
        if self._llm.errored:
            raise DraftlaneError("vLLM's engine core has died. Its own error, if it left one, is above.")
        has_requests = self._llm.output_processor.has_unfinished_requests()
        steps = self._stat_logger.records
        if self._stall.has_stalled(time.monotonic(), has_requests, steps, work_of_children):
            kill_descendants()  # It would not answer to anything less.
            raise DraftlaneError("vLLM's engine core has frozen. DRAFTLANE_STALL_SECONDS sets the timeout.")
        return self._stat_logger.stats(self._governor.state if self._governor else None)

    async def stop(self) -> None:
        llm, self._llm = self._llm, None
        if llm is not None:
            llm.shutdown()
        if self._governor is not None:
            self._governor.close()
        self._sockets.cleanup()
