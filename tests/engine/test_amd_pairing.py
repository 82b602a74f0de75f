"""Prefill on an MI300X pairs with decode on an MI355X, going by what vLLM makes of each side's flags."""

import json
from pathlib import Path

import pytest

from tests.support.checkpoints import write_pair
from tests.support.kv_sides import arguments_of, plan, vllm_environment  # noqa: F401

FP8_KV = {
    "quant_method": "compressed-tensors",
    "format": "dense",
    "config_groups": {},
    "kv_cache_scheme": {"num_bits": 8, "type": "float", "strategy": "tensor", "symmetric": True},
}


@pytest.fixture
def pair(tmp_path):
    return write_pair("eagle3", tmp_path)


def with_fp8_kv(target):
    path = Path(target, "config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"quantization_config": FP8_KV}))
    return target


def formats(target, speculate, *flags):
    from draftlane.engines.vllm.driver.transfer import kv_format

    for role, hardware in (("prefill", "mi300x"), ("decode", "mi355x")):
        planned = plan(target, "--speculate", speculate, "--role", role, "--hardware", hardware, *flags)
        config = arguments_of(planned, Path(target)).create_engine_config()
        yield kv_format(planned, config, config.cache_config.block_size)


@pytest.mark.parametrize("connector", ["nixl", "moriio"])
@pytest.mark.parametrize("case", ["dense", "eagle3", "a checkpoint that asks for FP8 KV"])
def test_the_two_chips_pair_by_default(pair, case, connector):
    target = with_fp8_kv(pair.target) if "FP8" in case else pair.target
    prefill, decode = formats(target, pair.speculate if case == "eagle3" else "off", "--connector", connector)
    assert prefill.mismatches(decode) == []
    assert (decode.kv_cache_dtype, decode.attention_backend) == ("bfloat16", "TRITON_ATTN")
    assert decode.drafter_attention_backend == ("TRITON_ATTN" if case == "eagle3" else None)


@pytest.mark.parametrize("asked", ["fp8", "auto"])
def test_fp8_kv_keeps_them_apart_whether_the_flag_or_the_checkpoint_asks(pair, asked):
    target = with_fp8_kv(pair.target) if asked == "auto" else pair.target
    prefill, decode = formats(target, "off", "--kv-cache-dtype", asked)
    assert prefill.mismatches(decode) == ["fp8_format: fnuz on prefill, ocp on decode"]
