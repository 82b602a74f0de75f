"""Patches the rejection sampler in vLLM 0.32's CPU build, where sampling with a drafter is otherwise wrong.

Its kernel that repeats a request's temperature, top-k and top-p for each draft position writes to a temporary
copy, so drafts are judged under uninitialised values. And a top-k step with no draft kills the engine. Greedy
decoding meets neither fault. Each patch applies only if the fault shows, so a fixed build is left alone.

That runner also leaves `min_p` and `logit_bias` out of a speculating engine. Put back, they act on the
one token of a request that has no drafts.
"""

from typing import Any

import torch

from draftlane.engines.vllm.core.setup_report import SetupReport


class CpuSamplerPatch(SetupReport):
    """A `worker_extension_cls`, of which vLLM takes only one."""

    model_runner: Any
    vllm_config: Any

    def patch_cpu_sampler(self) -> None:
        from vllm.v1.sample import rejection_sampler

        values, ends = torch.tensor([0.25, 0.75]), torch.tensor([2, 3], dtype=torch.int32)
        if rejection_sampler.expand_batch_to_tokens(values, ends, 3).tolist() != [0.25, 0.25, 0.75]:
            rejection_sampler.expand_batch_to_tokens = _expand

        constrain = rejection_sampler.apply_top_k_top_p
        try:
            constrain(torch.empty(0, 2), torch.empty(0, dtype=torch.int32), None)
        except RuntimeError:
            rejection_sampler.apply_top_k_top_p = lambda rows, k, p: (
                constrain(rows, k, p) if len(rows) else rows
            )
        if not self.vllm_config.use_v2_model_runner:
            _restore(self.model_runner.input_batch.logitsprocs, self.vllm_config)


def _restore(processors: Any, vllm_config: Any) -> None:
    from vllm.v1.sample.logits_processor import LogitBiasLogitsProcessor, MinPLogitsProcessor

    arguments = vllm_config, torch.device("cpu"), False
    processors.argmax_invariant.append(MinPLogitsProcessor(*arguments))
    processors.non_argmax_invariant.append(LogitBiasLogitsProcessor(*arguments))


def _expand(values: Any, ends: Any, total: int, replace_from: int = 0, replace_to: int = 0) -> Any:
    counts = torch.diff(ends, prepend=ends.new_zeros(1))
    return values.masked_fill(values == replace_from, replace_to).repeat_interleave(counts, output_size=total)
