"""The flags that make a worker one side of a KV transfer, and what `check` says of MoRI-IO's limits."""

import json

import pytest

from draftlane.engines.vllm.command_line.reader import read_flags
from draftlane.engines.vllm.plan.checks import check
from draftlane.engines.vllm.plan.transfer_flags import FLAG, refuse_lost_offloading, with_transfer_config
from draftlane.errors import UsageError
from draftlane.planning.args import EngineArgs
from draftlane.planning.kv_format import Connector, Role
from draftlane.planning.speculative_args import SpeculativeArgs
from draftlane.speculation.methods import Method
from tests.unit.planning.specimens import CPU, CUDA, MI300X, chosen, dspark, eagle3, hybrid, model

EXTRA = f"--{FLAG}.kv_connector_extra_config"
DENSE, CHUNKED = model(), model(attention_chunk_size=8192)


def flags_for(role, connector, flags=""):
    return with_transfer_config(read_flags(flags.split()), role, connector)


def context_of(flags="", target=DENSE, method="off", drafter=None, connector=Connector.MORIIO, on=MI300X):
    planned = flags_for(Role.DECODE, connector, flags)
    words = [*planned.without(FLAG).argv, f"--{FLAG}", json.dumps(planned.mapping(FLAG), separators=",:")]
    requested = SpeculativeArgs(method, drafter and drafter.name)
    return chosen(target, requested, [drafter] if drafter else [], " ".join(words), on).context


def test_nixl_is_the_default_and_recomputes_what_it_cannot_fetch():
    config = flags_for(Role.PREFILL, None).mapping(FLAG)
    assert (config["kv_connector"], config["kv_role"]) == ("NixlConnector", "kv_producer")
    assert config["kv_load_failure_policy"] == "recompute"


def test_the_operators_config_adds_to_ours():
    flags = flags_for(Role.DECODE, Connector.MORIIO, f"{EXTRA}.backend xgmi --{FLAG}.kv_role kv_both -tp 2")
    assert flags.count("tensor-parallel-size") == 2
    assert flags.mapping(FLAG) == {
        "kv_connector": "MoRIIOConnector",
        "kv_role": "kv_consumer",
        "kv_connector_extra_config": {"backend": "xgmi", "read_mode": True},
    }


def test_an_aggregated_worker_gets_no_connector():
    assert flags_for(Role.AGG, None, "-tp 2").argv == ("-tp", "2")


@pytest.mark.parametrize(
    ("role", "connector", "flags", "message"),
    [
        (Role.DECODE, None, f"--{FLAG}.kv_connector MooncakeConnector", "names MooncakeConnector"),
        (Role.DECODE, Connector.MORIIO, f"--{FLAG}.kv_connector NixlConnector", "names NixlConnector"),
        (Role.DECODE, None, f"--{FLAG}.kv_role kv_producer", "drop kv_role"),
        (Role.DECODE, None, f"{EXTRA} 3", "give a JSON object"),
    ],
)
def test_a_config_that_contradicts_the_role_is_refused(role, connector, flags, message):
    with pytest.raises(UsageError, match=message):
        flags_for(role, connector, flags)


@pytest.mark.parametrize(
    ("case", "dtype", "backend"),
    [
        ({}, "bfloat16", "TRITON_ATTN"),
        ({"target": model(torch_dtype="float16")}, "float16", "TRITON_ATTN"),
        ({"target": model(dtype="bfloat16"), "flags": "--dtype half"}, "float16", "TRITON_ATTN"),
        ({"target": model(kv_lora_rank=512)}, "bfloat16", "ROCM_AITER_MLA"),
        ({"target": model(kv_lora_rank=512, index_topk=2048)}, "bfloat16", "ROCM_AITER_MLA_SPARSE"),
        ({"flags": "--kv-cache-dtype fp8 -ac.backend ROCM_AITER_FA"}, "fp8", "ROCM_AITER_FA"),
        ({"on": CUDA}, None, None),
    ],
)
def test_amd_gpus_get_kv_settings_that_both_chips_share(case, dtype, backend):
    flags = context_of(**case).flags
    assert (flags.text("kv-cache-dtype"), flags.text("attention-backend")) == (dtype, backend)


def test_float32_is_refused_rather_than_given_a_narrower_cache():
    with pytest.raises(UsageError, match="use bfloat16"):
        context_of("--dtype float32")
    assert context_of("--dtype float32 --kv-cache-dtype auto").flags.text("kv-cache-dtype") == "auto"


MORIIO_LIMITS = {
    "read_mode": {"flags": f"{EXTRA}.read_mode false"},
    "backend": {"flags": f"{EXTRA}.backend tcp"},
    "transfer_timeout": {"flags": f"{EXTRA}.transfer_timeout 0"},
    "defer_timeout": {"flags": f"{EXTRA}.defer_timeout soon"},
    "--pipeline-parallel-size": {"flags": "-pp 2"},
    "--data-parallel-size": {"flags": "-dp 2 -tp 2"},
    "attention_chunk_size": {"target": CHUNKED},
}


def errors(context):
    return [finding.field for finding in check(context) if finding.severity == "error"]


@pytest.mark.parametrize(("field", "case"), MORIIO_LIMITS.items())
def test_check_refuses_each_limit_of_moriio_and_only_for_moriio(field, case):
    assert errors(context_of(**case)) == [field]
    assert errors(context_of(**case, connector=Connector.NIXL)) == []


@pytest.mark.parametrize(
    "case",
    [
        {"flags": f"-tp 8 {EXTRA}.backend XGMI {EXTRA}.defer_timeout 300"},
        {"flags": "-dp 8"},
        {"target": model(sliding_window=1024), "method": Method.NGRAM},
        {"target": CHUNKED, "flags": "--disable-hybrid-kv-cache-manager"},
        {"target": CHUNKED, "method": Method.EAGLE3, "drafter": eagle3()},
        {"target": hybrid()},
        {"target": hybrid(), "method": Method.MTP},
        {
            "target": model(layer_types=18 * ["mamba", "full_attention"]),
            "method": Method.DSPARK,
            "drafter": dspark(),
        },
    ],
)
def test_check_passes_what_moriio_can_do(case):
    assert errors(context_of(**case)) == []


@pytest.mark.parametrize(
    ("flags", "more", "fix"),
    [
        ("", {"kv_offloading_dir": "/kv"}, "add --kv-offloading-size"),
        ("--kv-offloading-size 0", {}, "above 0"),
        ("--kv-offloading-size nan", {}, "above 0"),
        ("--kv-offloading-size 8 --kv-offloading-backend lmcache", {"role": Role.DECODE}, "only native"),
        (
            "--kv-offloading-size 8 --kv-offloading-backend lmcache",
            {"kv_offloading_dir": "/kv"},
            "only native",
        ),
    ],
)
def test_offloading_never_drops_the_disk_or_the_transfer_silently(flags, more, fix):
    with pytest.raises(UsageError, match=fix):
        refuse_lost_offloading(EngineArgs("m", engine_flags=read_flags(flags.split()), **more))


@pytest.mark.parametrize(
    ("connector", "on", "is_refused"),
    [(Connector.NIXL, CUDA, False), (Connector.NIXL, CPU, True), (Connector.MORIIO, MI300X, True)],
)
def test_a_decode_worker_offloads_from_a_gpu_beside_nixl(connector, on, is_refused):
    findings = check(context_of("--kv-offloading-size 8", connector=connector, on=on))
    assert any("--kv-offloading-size" in str(finding) for finding in findings) == is_refused
