"""Python imports this at start-up in every process that has this folder on its path, the engine core too.

A CPU build of vLLM uses Triton only if Triton lists a "cpu" backend while `vllm.triton_utils` loads.
The interpreter needs no backend, and Triton trips over a false one, so it is listed for that moment alone.
"""

import os
import sys
from dataclasses import replace
from importlib.machinery import PathFinder, SourceFileLoader
from types import SimpleNamespace
from unittest.mock import patch

_PROBE = "vllm.triton_utils.importing"


class _WithCpuBackend(SourceFileLoader):
    def exec_module(self, module):
        from triton.backends import backends

        with patch.dict(backends, cpu=SimpleNamespace(driver=None)):
            super().exec_module(module)
        _mend_masks()
        _skip_repeated_work()


def _mend_masks():
    """The interpreter widens a mask made with a scalar, and then fails to load or store with it.

    The grammar kernel stores with such a mask, and the n-gram and suffix kernels load with one.
    """
    from triton.language import int1
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    load, store = InterpreterBuilder.create_masked_load, InterpreterBuilder.create_masked_store

    def narrowed(mask):
        return TensorHandle(mask.data.astype(bool, copy=False), int1)

    def masked_load(builder, pointers, mask, *rest):
        return load(builder, pointers, narrowed(mask), *rest)

    def masked_store(builder, pointers, value, mask, *rest):
        return store(builder, pointers, value, narrowed(mask), *rest)

    InterpreterBuilder.create_masked_load = masked_load
    InterpreterBuilder.create_masked_store = masked_store


def _skip_repeated_work():
    """Most of the interpreter's time goes into bookkeeping that changes no result."""
    from triton.language.core import block_type
    from triton.runtime import interpreter

    # Outside debug mode, it computes each overflow check and then ignores it.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=False)

    # It replaces the language's functions anew for each kernel and each call inside one.
    patch_language = _memoized(interpreter._patch_lang, lambda kernel: kernel.__module__)
    nothing_to_restore = interpreter._LangPatchScope()
    interpreter._patch_lang = lambda kernel: patch_language(kernel) and nothing_to_restore

    interpreter._get_np_dtype = _memoized(interpreter._get_np_dtype, lambda dtype: dtype.name)
    block_type.to_ir = _memoized(block_type.to_ir, lambda block, _: block.name)
    block_type.with_element_ty = _memoized(
        block_type.with_element_ty, lambda block, element: (block.name, element.name)
    )


def _memoized(function, key_of):
    results = {}

    def memoized(*arguments):
        key = key_of(*arguments)
        if key not in results:
            results[key] = function(*arguments)
        return results[key]

    return memoized


class _WithOverlap(SourceFileLoader):
    """A CPU turns async scheduling off, as it gains nothing there, and again when some drafters load."""

    def exec_module(self, module):
        super().exec_module(module)
        check = module.CpuPlatform.check_and_update_config

        def keep_it_on(config):
            check(config)
            if "RUNNER_V2_OVERLAP" in os.environ:
                config.scheduler_config.async_scheduling = True

        module.CpuPlatform.check_and_update_config = staticmethod(keep_it_on)


class _Finder:
    @staticmethod
    def find_spec(name, path, target=None):
        loader = {_PROBE: _WithCpuBackend, "vllm.platforms.cpu": _WithOverlap}.get(name)
        if loader is None:
            return None
        spec = PathFinder.find_spec(name, path)
        spec.loader = loader(name, spec.origin)
        return spec


sys.meta_path.insert(0, _Finder)
