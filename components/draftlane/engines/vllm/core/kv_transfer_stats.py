"""Schedulers for decode workers, which tell each request how much of its prompt arrived as KV.

vLLM knows that only in the engine core, and passes it on only as a total over all requests.
"""

from typing import Any

from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler

from draftlane.engines.vllm.core.scheduler_choice import governed_class
from draftlane.engines.vllm.driver.transfer import TRANSFERRED


def plain_scheduler(*, vllm_config: Any, **arguments: Any) -> Any:
    base = AsyncScheduler if vllm_config.scheduler_config.async_scheduling else Scheduler
    return _with_transfer_stats(base)(vllm_config=vllm_config, **arguments)


def governed_scheduler(*, vllm_config: Any, **arguments: Any) -> Any:
    return _with_transfer_stats(governed_class(vllm_config))(vllm_config=vllm_config, **arguments)


def _with_transfer_stats(base: Any) -> Any:
    class KvTransferStatsScheduler(base):  # type: ignore[misc]
        def __init__(self, **arguments: Any) -> None:
            super().__init__(**arguments)
            self._transferred: dict[str, int] = {}

        def add_request(self, request: Any) -> None:
            super().add_request(request)
            if (request.kv_transfer_params or {}).get(TRANSFERRED):
                self._transferred[request.request_id] = 0

        def update_from_output(self, output: Any, result: Any) -> Any:
            outputs = super().update_from_output(output, result)
            if self._transferred:
                # On every output, because those that wait to be read are merged, and the last one's is kept.
                for each in (each for client in outputs.values() for each in client.outputs):
                    if each.request_id in self._transferred:
                        if each.prefill_stats is not None:
                            self._transferred[each.request_id] = each.prefill_stats.num_external_cached_tokens
                        each.kv_transfer_params = {TRANSFERRED: self._transferred[each.request_id]}
                self._transferred = {
                    key: count for key, count in self._transferred.items() if key in self.requests
                }
            return outputs

    return KvTransferStatsScheduler
