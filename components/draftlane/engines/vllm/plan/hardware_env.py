"""The variables that vLLM gets on each hardware. A dry run shows them before any package is installed."""

from draftlane.planning.hardware import Hardware
from draftlane.planning.recipes import Target


def default_env(hardware: Hardware, published: Target | None) -> dict[str, str]:
    """A recipe that was measured on AMD GPUs stays as it was, with AITER's kernels or without."""
    if not hardware.is_rocm:
        return {}
    if published and published.ran_on_rocm:
        return dict(published.rocm_env)
    return {"VLLM_ROCM_USE_AITER": "1"}
