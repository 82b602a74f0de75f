"""Makes this process, and those that it spawns, fit to import vLLM. Call `prepare` before that import."""

import os
from collections.abc import Mapping


def prepare(defaults: Mapping[str, str]) -> None:
    for name, value in defaults.items():
        os.environ.setdefault(name, value)
