"""Lets a stream that has moved here go on with its answer so far as output, which vLLM has no way to take.

It arrives with that answer at the end of its prompt, so the prefix cache and KV transfer cover all of it.
When it is first scheduled, the answer becomes output. From then on it looks like a request that vLLM has
preempted, whose penalties, seed, `min_tokens`, bad words and thinking budget vLLM keeps by itself.
"""

from collections.abc import Callable
from typing import Any

import torch

from draftlane.engines.vllm.core.ipc import RESUMED


def answer_so_far(request: Any) -> list[int]:
    extra = request.sampling_params and request.sampling_params.extra_args
    return extra.get(RESUMED, []) if extra else []


def new_request_data(from_request: Callable[..., Any], request: Any, *args: Any, **kwargs: Any) -> Any:
    """The scheduler calls this once it has found the request's KV, to describe it to the model runner."""
    answer = answer_so_far(request)
    if answer and not request.num_output_tokens:
        prompt = request.prompt_token_ids
        request.prompt_token_ids = type(prompt)(prompt[: -len(answer)])  # `args` may hold the whole one.
        request.num_prompt_tokens -= len(answer)
        request._output_token_ids.extend(answer)
    return from_request(request, *args, **kwargs)


def add_to_v1_batch(add_request: Callable[..., int], batch: Any, request: Any) -> int:
    """Model runner V1 assumes that a new request has no output. V2 is told, and keys seeds by position."""
    if not request.output_token_ids:
        request.output_token_ids.extend(answer_so_far(request))
        if request.generator is not None and request.generator.device.type == "cpu":
            request.generator = _CpuGenerator().follow(request.sampling_params.seed, request.output_token_ids)
    return add_request(batch, request)


class _CpuGenerator(torch.Generator):  # type: ignore[misc]
    """A seeded request's generator, from which the CPU sampler draws one number for each token of output.

    The runner takes back the draw of a partial prefill by its offset, which PyTorch lacks on a CPU.
    """

    def follow(self, seed: int, output: list[int]) -> "_CpuGenerator":
        self._seed, self._output = seed, output
        self.set_offset(0)
        return self

    def get_offset(self) -> int:
        return 0

    def set_offset(self, _: int) -> None:
        """Goes to where the output so far has left it."""
        self.manual_seed(self._seed)
        torch.randint(0, 2**31, (len(self._output),), generator=self)
