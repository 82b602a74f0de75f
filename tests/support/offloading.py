"""The flags that make an engine on a CPU offload through offload_on_cpu.py, which is slow to import."""

import json


def offloading_flags(gib, *, is_split=False, has_disk=False):
    """For `vllm serve` or a worker, whose engine must be able to import that module."""
    options = {
        "spec_module_path": "tests.support.offload_on_cpu",
        "spec_name": "TieredSpec" if has_disk else "MemorySpec",
    }
    config = {"kv_connector_extra_config": {"offloading": options} if is_split else options}
    return "--kv-offloading-size", str(gib), "--kv-transfer-config", json.dumps(config)
