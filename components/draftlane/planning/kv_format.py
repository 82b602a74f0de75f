"""What a prefill and a decode worker must agree on before KV may pass between them."""

from dataclasses import asdict, dataclass
from enum import StrEnum
from typing import Any

from draftlane.planning.hardware import Hardware
from draftlane.speculation.methods import Speculation


class Role(StrEnum):
    AGG = "agg"
    PREFILL = "prefill"
    DECODE = "decode"


class Connector(StrEnum):
    """The values are vLLM's names."""

    NIXL = "NixlConnector"
    MORIIO = "MoRIIOConnector"


@dataclass(frozen=True)
class KvFormat:
    """NIXL checks some of this, but only once a request is under way. MoRI-IO checks none of it."""

    connector: Connector
    engine: str
    """With its version."""
    model: str
    """As typed, which is what NIXL compares."""
    revision: str | None
    dtype: str
    quantization: str | None
    kv_cache_dtype: str
    fp8_format: str | None
    attention_backend: str
    block_size: int
    context_length: int
    hybrid_cache: bool
    tensor_parallel: int
    drafter: str | None
    """Only one with KV of its own, which travels with the target's. The depth does not matter."""
    drafter_revision: str | None
    drafter_kv_cache_dtype: str | None
    drafter_attention_backend: str | None
    sharded: bool = True
    """False where no rank holds more than one KV head, or each holds the whole latent cache."""
    drafter_digest: str | None = None
    """Of its files. None where they are not on the worker's machine."""

    def mismatches(self, decode: "KvFormat") -> list[str]:
        """Each field that keeps this prefill worker from serving `decode`, with both values."""
        ours, theirs = asdict(self), asdict(decode)
        del ours["sharded"]
        if None in (self.drafter_digest, decode.drafter_digest):
            del ours["drafter_digest"]
        if self._can_regroup(decode):
            del ours["tensor_parallel"]
        return [
            f"{name}: {value or 'none'} on prefill, {theirs[name] or 'none'} on decode"
            for name, value in ours.items()
            if value != theirs[name]
        ]

    def _can_regroup(self, decode: "KvFormat") -> bool:
        """NIXL splits and gathers heads. MoRI-IO only copies all that a rank holds."""
        if self.connector is Connector.MORIIO and (self.sharded or decode.sharded):
            return False
        fewer, more = sorted((self.tensor_parallel, decode.tensor_parallel))
        return more % fewer == 0


def describe_kv(hardware: Hardware, speculation: Speculation | None, **engine: Any) -> KvFormat:
    """`engine` has the fields that only the engine knows. The rest follow from its config."""
    drafter, options = None, {}
    if speculation is not None and speculation.method.has_weights:
        drafter, options = str(speculation.method), dict(speculation.options)
        if speculation.drafter:
            drafter += f":{speculation.drafter}"
        if options.get("parallel_drafting"):
            drafter += " (parallel)"
    # The same eight bits mean twice as much on an MI355X as on an MI300X.
    fp8_format = None
    cache_dtypes = (engine["kv_cache_dtype"], options.get("kv_cache_dtype") or "")
    if any(dtype.startswith("fp8") for dtype in cache_dtypes):
        fp8_format = "fnuz" if hardware is Hardware.MI300X else "ocp"
    return KvFormat(
        **engine,
        fp8_format=fp8_format,
        drafter=drafter,
        drafter_revision=options.get("revision"),
        drafter_kv_cache_dtype=options.get("kv_cache_dtype"),
        drafter_attention_backend=options.get("attention_backend"),
    )
