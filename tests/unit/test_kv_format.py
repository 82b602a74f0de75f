"""Which prefill workers may serve which decode workers, and the field that is named when one may not."""

import pytest

from draftlane.planning.hardware import Hardware
from draftlane.planning.kv_format import Connector, describe_kv
from draftlane.speculation.methods import Method, Speculation

ENGINE = {
    "connector": Connector.NIXL,
    "engine": "vllm 0.32.0",
    "model": "acme/target",
    "revision": None,
    "dtype": "bfloat16",
    "quantization": None,
    "kv_cache_dtype": "bfloat16",
    "attention_backend": "TRITON_ATTN",
    "block_size": 16,
    "context_length": 8192,
    "hybrid_cache": True,
    "tensor_parallel": 2,
}


def kv(speculation=None, on=Hardware.MI300X, **changes):
    return describe_kv(on, speculation, **ENGINE | changes)


def eagle3(name="acme/head", depth=4, **options):
    return Speculation(Method.EAGLE3, name, depth, 2, options)


def fields(prefill, decode):
    return [mismatch.partition(":")[0] for mismatch in prefill.mismatches(decode)]


@pytest.mark.parametrize("field", ENGINE)
def test_whatever_the_engines_differ_in_is_named(field):
    other = 3 if isinstance(ENGINE[field], int) else "other"
    assert fields(kv(), kv(**{field: other})) == [field]


def test_a_mismatch_gives_both_values():
    assert kv().mismatches(kv(eagle3())) == ["drafter: none on prefill, eagle3:acme/head on decode"]


@pytest.mark.parametrize(
    ("prefill", "decode", "expected"),
    [
        (eagle3(depth=2), eagle3(depth=8), []),
        (None, Speculation(Method.NGRAM, None, 8, 2), []),
        (None, Speculation(Method.MTP, None, 8, 2), ["drafter"]),
        (eagle3(), eagle3("acme/other"), ["drafter"]),
        (eagle3(), eagle3(parallel_drafting=True), ["drafter"]),
        (eagle3(revision="a"), eagle3(revision="b"), ["drafter_revision"]),
        (eagle3(), eagle3(attention_backend="TRITON_ATTN"), ["drafter_attention_backend"]),
    ],
)
def test_only_a_drafter_with_kv_of_its_own_must_match(prefill, decode, expected):
    assert fields(kv(prefill), kv(decode)) == expected


@pytest.mark.parametrize(
    "fp8", [{"kv_cache_dtype": "fp8_e4m3"}, {"speculation": eagle3(kv_cache_dtype="fp8")}]
)
def test_fp8_kv_of_target_or_drafter_stays_on_one_kind_of_chip(fp8):
    assert fields(kv(), kv(on=Hardware.MI355X)) == fields(kv(**fp8), kv(**fp8)) == []
    assert fields(kv(**fp8), kv(**fp8, on=Hardware.MI355X)) == ["fp8_format"]


@pytest.mark.parametrize(
    ("connector", "sizes", "sharded", "pairs"),
    [
        (Connector.NIXL, (2, 8), (True, True), True),
        (Connector.NIXL, (8, 2), (True, True), True),
        (Connector.NIXL, (4, 6), (True, True), False),
        (Connector.MORIIO, (4, 4), (True, True), True),
        (Connector.MORIIO, (4, 8), (True, False), False),
        (Connector.MORIIO, (8, 4), (False, True), False),
        (Connector.MORIIO, (4, 8), (False, False), True),
        (Connector.MORIIO, (4, 6), (False, False), False),
    ],
)
def test_tensor_parallel_sizes_differ_only_as_the_connector_allows(connector, sizes, sharded, pairs):
    sides = (
        kv(connector=connector, tensor_parallel=n, sharded=s) for n, s in zip(sizes, sharded, strict=True)
    )
    assert fields(*sides) == ([] if pairs else ["tensor_parallel"])
