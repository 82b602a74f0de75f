"""vLLM's side of moving KV between workers: addresses, the hand-off, and the format."""

import os
from typing import Any

import vllm
from vllm.platforms import current_platform

from draftlane.cluster.settings import LOOPBACK, free_ports, node_address
from draftlane.engines.base import EngineRequest
from draftlane.engines.vllm.driver.offloading import transfer_connector
from draftlane.engines.vllm.plan.transfer_flags import FP8_KV_MODELS
from draftlane.planning.config import EngineConfig
from draftlane.planning.hardware import Hardware
from draftlane.planning.kv_format import Connector, KvFormat, Role, describe_kv

TRANSFERRED = "draftlane_transferred"
"""The key in `kv_transfer_params` under which a decode request asks for, and gets, its count."""


def configure(arguments: Any, plan: EngineConfig) -> None:
    """Gives the connector this node's address and free ports, so that any number of workers share a node."""
    config, host = arguments.kv_transfer_config, node_address()
    ranks = arguments.tensor_parallel_size * arguments.data_parallel_size * arguments.pipeline_parallel_size
    if config.kv_connector == Connector.MORIIO:
        first = free_ports(2 * ranks + 1)  # Each rank adds its number to both ports.
        ports = {"handshake_port": first, "notify_port": first + ranks, "http_port": first + 2 * ranks}
        config.kv_connector_extra_config = {"host_ip": host, **ports, **config.kv_connector_extra_config}
        config.kv_connector_module_path = (
            config.kv_connector_module_path or "draftlane.engines.vllm.patches.moriio"
        )
    else:
        os.environ.setdefault("VLLM_NIXL_SIDE_CHANNEL_HOST", host)
        os.environ.setdefault("VLLM_NIXL_SIDE_CHANNEL_PORT", str(free_ports(ranks)))
        if plan.hardware is Hardware.CPU:
            os.environ.setdefault("UCX_TLS", "tcp,sm,self")
            if host == LOOPBACK:
                os.environ.setdefault("UCX_NET_DEVICES", "lo")
    # Offline, vLLM swaps a hub name for its path in this node's cache, and NIXL would compare those paths.
    arguments.tokenizer, arguments.model = arguments.tokenizer or arguments.model, plan.model
    if plan.role is Role.DECODE:
        governed = "governed" if plan.speculation else "plain"
        arguments.scheduler_cls = f"draftlane.engines.vllm.core.kv_transfer_stats.{governed}_scheduler"


def request_params(request: EngineRequest) -> dict[str, Any] | None:
    """The request's `kv_transfer_params`. NIXL and MoRI-IO's READ mode take the same shape."""
    if request.keep_kv:
        return {"do_remote_decode": True, "do_remote_prefill": False, "transfer_id": request.id}
    if request.handoff is not None:
        return {**request.handoff, TRANSFERRED: request.report}
    return None


def kv_format(plan: EngineConfig, config: Any, block_size: int) -> KvFormat:
    model, backend = config.model_config, config.attention_config.backend
    ranks = config.parallel_config.tensor_parallel_size
    return describe_kv(
        plan.hardware,
        plan.speculation,
        connector=Connector(transfer_connector(config.kv_transfer_config)),
        engine=f"vllm {vllm.__version__}",
        model=model.model,
        revision=model.revision,
        dtype=str(model.dtype).removeprefix("torch."),
        quantization=model.quantization,
        kv_cache_dtype=_cache_dtype(config, plan.hardware),
        attention_backend=backend.name if backend else _default_backend(plan.hardware),
        block_size=block_size,
        context_length=plan.nominal_context(model.max_model_len),
        hybrid_cache=not config.scheduler_config.disable_hybrid_kv_cache_manager,
        tensor_parallel=ranks,
        sharded=model.is_hybrid or not (model.use_mla or ranks >= model.get_total_num_kv_heads()),
    )


def _cache_dtype(config: Any, hardware: Hardware) -> str:
    """A model or its KV scheme turns `auto` into FP8 only as the layers are built, in another process."""
    dtype: str = config.cache_config.cache_dtype
    has_only_fp8 = hardware.is_rocm and config.model_config.hf_text_config.model_type in FP8_KV_MODELS
    if dtype == "auto" and (has_only_fp8 or getattr(config.quant_config, "kv_cache_scheme", None)):
        return "fp8"
    return dtype


def _default_backend(hardware: Hardware) -> str:
    """Only the engine's own process knows its choice. The same chip makes the same one."""
    chip = current_platform.get_device_capability() if hardware is Hardware.CUDA else None
    return f"the default for {hardware}" + (f" {chip.major}.{chip.minor}" if chip else "")
