"""Keeps evicted KV in the host's memory and on disk, through vLLM's `OffloadingConnector`.

In vLLM, `--kv-offloading-size` replaces any other connector. Here both go in a `MultiConnector`.
"""

import hashlib
from dataclasses import asdict
from pathlib import Path
from typing import Any

import vllm
from vllm.config import KVTransferConfig

from draftlane.engines.vllm.plan.transfer_flags import OFFLOADING, OFFLOADING_OPTIONS, offloads_natively
from draftlane.planning.config import EngineConfig

_MULTI = "MultiConnector"


def configure(arguments: Any, plan: EngineConfig) -> None:
    """Call it once the other connector's config is complete."""
    if not offloads_natively(plan.engine_flags):
        return
    options: dict[str, Any] = {
        "cpu_bytes_to_use": int(arguments.kv_offloading_size * 2**30),
        "self_describing_kv_events": True,
    }
    if plan.kv_offloading_dir is not None:
        folder = plan.kv_offloading_dir / _kv_digest(arguments, plan)
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # KV gives away its prompt.
        disk = {"type": "fs", "root_dir": str(folder), "enable_kv_events": True}
        options |= {"spec_name": "TieringOffloadingSpec", "secondary_tiers": [disk]}
    arguments.kv_offloading_size = None
    arguments.kv_transfer_config = _with_offloading(
        arguments.kv_transfer_config or KVTransferConfig(), options
    )


def _with_offloading(config: Any, options: dict[str, Any]) -> Any:
    """The operator's own options win over `options`."""
    offloading = {"kv_connector": OFFLOADING, "kv_role": "kv_both"}
    extra = config.kv_connector_extra_config
    if config.kv_connector in (None, OFFLOADING):
        return KVTransferConfig(
            **asdict(config) | offloading | {"kv_connector_extra_config": options | extra}
        )
    options = options | extra.pop(OFFLOADING_OPTIONS, {})
    first = asdict(config)
    return KVTransferConfig(
        kv_connector=_MULTI,
        kv_role=config.kv_role,
        engine_id=first.pop("engine_id"),
        kv_load_failure_policy=config.kv_load_failure_policy,
        # The first that has any KV loads it. A hand-off must win, since fetching frees it on its worker.
        kv_connector_extra_config={
            "connectors": [first, offloading | {"kv_connector_extra_config": options}]
        },
    )


def unlink_shared_memory(arguments: Any, plan: EngineConfig) -> None:
    """Call it once the engine has loaded. With a disk tier, a crash would leave the whole size in use."""
    config = arguments.kv_transfer_config
    if plan.kv_offloading_dir and "async_init" not in str(config):  # That option opens the files later.
        for path in Path("/dev/shm").glob(f"vllm_offload_{config.engine_id}*"):
            path.unlink(missing_ok=True)


def transfer_connector(config: Any) -> str:
    """The name of the connector that carries KV between workers."""
    if config.kv_connector == _MULTI:
        return str(config.kv_connector_extra_config["connectors"][0]["kv_connector"])
    return str(config.kv_connector)


def _kv_digest(arguments: Any, plan: EngineConfig) -> str:
    """vLLM names its files by the model, the layers and the dtype. The bytes also depend on these."""
    settings = ("revision", "quantization", "kv_cache_dtype", "hf_overrides", "attention_backend")
    drafter = plan.speculation and (plan.speculation.drafter, plan.speculation.options.get("revision"))
    facts = (
        vllm.__version__,
        plan.hardware,
        drafter,
        plan.adapters,
        [getattr(arguments, name) for name in settings],
    )
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]
