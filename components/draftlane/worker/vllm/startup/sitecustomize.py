"""Hides the packages that `environment.prepare` hid, in the processes that vLLM starts.

Some of those are plain `python -m` commands, so the only hook that reaches them all is Python's own:
it imports `sitecustomize` at start-up, and this folder is first on their PYTHONPATH.
"""

import os
import sys
from importlib.machinery import PathFinder
from importlib.util import module_from_spec

for name in filter(None, os.environ.get("DRAFTLANE_HIDDEN_PACKAGES", "").split(",")):
    sys.modules[name] = None  # type: ignore[assignment]

# Python imports one sitecustomize only: run the one that this file shadows.
here = os.path.dirname(__file__)  # noqa: PTH120
shadowed = PathFinder.find_spec("sitecustomize", [entry for entry in sys.path if entry != here])
if shadowed and shadowed.loader:
    shadowed.loader.exec_module(module_from_spec(shadowed))
