"""A CPU worker whose linear layers keep their `weight`, as on a GPU. DSpine reads it directly."""

from vllm.model_executor.layers import utils
from vllm.v1.worker.cpu_worker import CPUWorker

_dispatch = utils.dispatch_cpu_unquantized_gemm


class Worker(CPUWorker):
    def init_device(self):
        utils.dispatch_cpu_unquantized_gemm = lambda layer, remove_weight: _dispatch(
            layer, remove_weight=False
        )
        super().init_device()
