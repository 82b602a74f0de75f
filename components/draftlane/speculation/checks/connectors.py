"""Does the KV connector go with the hardware, the model and the drafter?"""

from draftlane.speculation.checks.finding import Findings, error, note
from draftlane.speculation.methods import Method
from draftlane.speculation.planning.setup import Setup

_FLAG = "kv-transfer-config"
_MORIIO = "MoRIIOConnector"


def _connector(setup: Setup) -> object:
    return setup.flags.mapping(_FLAG).get("kv_connector")


def suits_hardware(setup: Setup) -> Findings:
    connector = _connector(setup)
    if connector == _MORIIO and not setup.hardware.is_rocm:
        problem = f"{_MORIIO} is for AMD GPUs, and the hardware is {setup.hardware}"
        yield error("kv_connector", problem, "use NixlConnector")
    if connector and (setup.flags.text("attention-backend") or "").upper() == "ROCM_ATTN":
        problem = f"ROCM_ATTN lays out KV in a way that {connector} cannot transfer"
        yield error("--attention-backend", problem, "use TRITON_ATTN or ROCM_AITER_UNIFIED_ATTN")


def moriio_suits_model(setup: Setup) -> Findings:
    if _connector(setup) != _MORIIO or setup.method is None:
        return
    extra = setup.flags.mapping(_FLAG).get("kv_connector_extra_config")
    reads = isinstance(extra, dict) and str(extra.get("read_mode")).lower() in ("true", "1")
    if setup.served.is_hybrid and setup.method is not Method.DSPARK:
        problem = f"for a hybrid model {_MORIIO} accepts only dspark, and the method is {setup.method}"
        yield error("--speculate", problem, "use dspark or off, or NixlConnector")
    elif setup.served.has_sliding_window and not reads:
        problem = f"{_MORIIO} in WRITE mode refuses speculation on a model with sliding-window attention"
        yield error("read_mode", problem, "set it to true in kv_connector_extra_config")


def same_drafter_on_both_sides(setup: Setup) -> Findings:
    if setup.draft_source and setup.flags.mapping(_FLAG).get("kv_role") in ("kv_producer", "kv_consumer"):
        problem = f"the KV cache of the {setup.method} drafter travels with the target's"
        yield note("kv_role", problem, "give prefill and decode workers the same --speculate")
