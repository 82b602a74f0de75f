"""Calls `each_process.begin` in the processes that vLLM starts.

Some of those are plain `python -m` commands, so the only hook that reaches them all is Python's own:
it imports `sitecustomize` at start-up, and `environment.prepare` puts this folder first on their PYTHONPATH.
"""

import sys
from importlib.machinery import PathFinder
from importlib.util import find_spec, module_from_spec
from pathlib import Path

if find_spec("draftlane"):  # A compiler's helper may run on another Python.
    from draftlane.engines.vllm import each_process

    each_process.die_with_the_worker()
    each_process.begin()

# Python imports one sitecustomize only: run the one that this file shadows.
later = sys.path[sys.path.index(str(Path(__file__).parent)) + 1 :]
shadowed = PathFinder.find_spec("sitecustomize", later)
if shadowed and shadowed.loader:
    shadowed.loader.exec_module(module_from_spec(shadowed))
