"""How much memory a frontend may give to requests."""

import psutil
from vllm.utils.cpu_resource_utils import get_cgroup_memory_limit

LEAST_BYTES = 2**28


def default_held_bytes(processes: int) -> int:
    """Half of what is free. The rest is for tokenizers, and for the prompt that is being tokenized."""
    free: int = psutil.virtual_memory().available
    if limit := get_cgroup_memory_limit():
        free = min(free, limit - processes * psutil.Process().memory_info().rss)
    return max(free // 2, LEAST_BYTES)
