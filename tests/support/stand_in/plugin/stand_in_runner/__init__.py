"""A vLLM plugin that makes up what the host reads back from the stand-in GPU, on which no kernel runs."""

import sys
from importlib.machinery import PathFinder, SourceFileLoader

_RUNNER = "vllm.v1.worker.gpu.model_runner"


def register():
    """The API process loads plugins too, and should not pay for importing the runner."""
    if _RUNNER in sys.modules:
        _patch(sys.modules[_RUNNER])
    else:
        sys.meta_path.insert(0, _Finder)


def _patch(module):
    from vllm.distributed.device_communicators import cuda_wrapper

    from stand_in_runner.runner import patch

    # vLLM would open the real runtime by its path, past the preloaded library. This name is the stand-in's.
    cuda_wrapper.find_loaded_library = lambda _: "libcudart.so"
    patch(module.GPUModelRunner)


class _Loader(SourceFileLoader):
    def exec_module(self, module):
        super().exec_module(module)
        _patch(module)


class _Finder:
    @staticmethod
    def find_spec(name, path, target=None):
        if name != _RUNNER:
            return None
        spec = PathFinder.find_spec(name, path)
        spec.loader = _Loader(name, spec.origin)
        return spec
