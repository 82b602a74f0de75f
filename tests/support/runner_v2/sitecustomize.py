"""Python imports this at start-up in every process that has this folder on its path, the engine core too.

A CPU build of vLLM uses Triton only if Triton lists a "cpu" backend while `vllm.triton_utils` loads.
The interpreter needs no backend, and Triton trips over a false one, so it is listed for that moment alone.
"""

import sys
from importlib.machinery import PathFinder, SourceFileLoader
from types import SimpleNamespace
from unittest.mock import patch

_PROBE = "vllm.triton_utils.importing"


class _WithCpuBackend(SourceFileLoader):
    def exec_module(self, module):
        from triton.backends import backends

        with patch.dict(backends, cpu=SimpleNamespace(driver=None)):
            super().exec_module(module)


class _Finder:
    @staticmethod
    def find_spec(name, path, target=None):
        if name != _PROBE:
            return None
        spec = PathFinder.find_spec(name, path)
        spec.loader = _WithCpuBackend(name, spec.origin)
        return spec


sys.meta_path.insert(0, _Finder)
