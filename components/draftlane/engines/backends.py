"""The backends by name. Each is imported only when it is used."""

from draftlane.engines.base import Backend
from draftlane.errors import UsageError


def get_backend(name: str) -> Backend:
    if name == "vllm":
        from draftlane.engines.vllm.backend import VllmBackend

        return VllmBackend()
    if name == "sim":
        from draftlane.engines.sim.backend import SimBackend

        return SimBackend()
    raise UsageError(f"--engine is {name!r}; use vllm or sim")
