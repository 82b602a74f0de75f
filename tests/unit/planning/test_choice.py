"""What `auto` picks, how deep it may draft, and which defaults come with it."""

from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from draftlane.engines.vllm.command_line.speculative_config import to_vllm_config
from draftlane.engines.vllm.plan.checks import check
from draftlane.engines.vllm.plan.memory import kv_bytes_per_token
from draftlane.errors import DraftlaneError
from draftlane.planning import recipes
from draftlane.planning.checkpoints.checkpoint import Checkpoint
from draftlane.planning.config import EngineConfig
from draftlane.planning.hardware import GIB, Devices, Hardware
from draftlane.planning.speculative_args import SpeculativeArgs
from draftlane.speculation.methods import Method
from tests.unit.planning.specimens import (
    CPU,
    CUDA,
    MI300X,
    MI355X,
    assistant,
    chosen,
    deepseek,
    dflash,
    dspark,
    eagle3,
    edited,
    hybrid,
    model,
    small_model,
    speculator,
)

QWEN = model("Qwen/Qwen3-8B")
DSPARK, DFLASH = dspark("deepseek-ai/dspark_qwen3_8b_block7"), dflash("z-lab/Qwen3-8B-DFlash-b16")
QUICK = settings(max_examples=150, derandomize=True, deadline=None, database=None)


def test_the_book_holds_the_published_pairs():
    pairs = [recipe for target in recipes.targets() for recipe in target.recipes]
    measured = [recipe for recipe in pairs if "amd" in recipe.source]
    assert (len(pairs), len(measured)) == (32, 21)
    assert all(0 < recipe.speedup[0] <= recipe.speedup[1] for recipe in measured)


@pytest.mark.parametrize(
    "name",
    ["qwen/qwen3-8b", "/models/Qwen3-8B/", "/cache/models--Qwen--Qwen3-8B/snapshots/b968"],
)
def test_a_copy_of_a_model_finds_its_recipes(name):
    assert recipes.find(name).names == ["Qwen/Qwen3-8B"]


@pytest.mark.parametrize("name", ["Qwen/Qwen3-8B-Base", "/models/Qwen3-8B/tuned", "."])
def test_a_relative_finds_none(name):
    assert recipes.find(name) is None


def test_auto_takes_the_recipe_with_the_best_worst_case():
    choice = chosen(QWEN, SpeculativeArgs(), [DSPARK, DFLASH], on=MI300X)
    assert to_vllm_config(choice.context.speculation) == {
        "method": "dspark",
        "model": DSPARK.name,
        "num_speculative_tokens": 7,
    }
    assert "1.15-1.63x" in choice.why


def test_auto_passes_over_a_recipe_that_fails_its_checks_and_says_why():
    choice = chosen(QWEN, SpeculativeArgs(), [edited(DSPARK, mask_token_id=None), DFLASH])
    assert (choice.context.method, choice.context.speculation.max_depth) == (Method.DFLASH, 11)
    assert f"Passed over dspark:{DSPARK.name}: " in choice.why and "mask" in choice.why


def test_auto_falls_back_when_no_drafter_can_be_fetched():
    choice = chosen(QWEN, SpeculativeArgs(), [])
    assert choice.context.method is Method.NGRAM
    assert choice.why.count("cannot be fetched") == 2
    warnings = [finding.problem for finding in check(choice.context) if finding.severity == "warning"]
    assert [DSPARK.name in warnings[0], DFLASH.name in warnings[1], len(warnings)] == [True, True, 2]


def test_auto_does_not_claim_that_no_drafter_exists():
    assert "Draftlane knows no drafter" in chosen(model(), SpeculativeArgs(), []).why


def test_only_auto_has_candidates():
    target, head = model("openai/gpt-oss-120b"), eagle3("nvidia/gpt-oss-120b-Eagle3-v3")
    assert chosen(target, SpeculativeArgs(), [head]).context.auto_candidates == (
        f"eagle3:{head.name}",
        "ngram",
    )
    assert chosen(target, SpeculativeArgs(Method.EAGLE3, head.name), [head]).context.auto_candidates == ()


@pytest.mark.parametrize("drafter", [eagle3(), dflash(), dspark(), speculator("eagle3")])
@pytest.mark.parametrize("on", [MI300X, MI355X])
def test_on_rocm_a_drafter_keeps_vllms_attention_backend_so_the_target_keeps_its_kernel(drafter, on):
    context = chosen(model(), SpeculativeArgs("auto", drafter.name), [drafter], on=on).context
    assert "attention_backend" not in context.options and "attention-backend" not in context.flags
    (finding,) = check(context)
    assert (finding.severity, finding.field) == ("note", "attention_backend") and "selftest" in finding.fix


@pytest.mark.parametrize(("flags", "notes"), [("", 1), ("--attention-backend TRITON_ATTN", 0)])
def test_on_rocm_another_backend_for_the_drafter_alone_has_its_price_noted(flags, notes):
    asked = SpeculativeArgs("auto", DFLASH.name, options={"attention_backend": "TRITON_ATTN"})
    findings = check(chosen(model(), asked, [DFLASH], flags, MI300X).context)
    assert ["loses its native kernel" in finding.problem for finding in findings] == [True] * notes


@pytest.mark.parametrize(
    ("on", "flags", "is_fitted"),
    [
        (CUDA, "", False),
        (MI300X, "", False),
        (Devices(Hardware.CUDA, 1, 24 * GIB), "", True),
        (Devices(Hardware.CUDA, 1, 24 * GIB), "--max-model-len 4096", False),
        (Devices(Hardware.CUDA, 1, 24 * GIB), "--max-model-len auto", False),
        (Devices(Hardware.CUDA, 2, 80 * GIB, may_have_less=True), "", True),
        (Devices(Hardware.CUDA), "", True),
        (CUDA, "--gpu-memory-utilization 0.42", True),
        (CUDA, "--kv-cache-memory-bytes 2G", True),
    ],
)
def test_a_gpus_context_is_fitted_unless_it_surely_fits_or_was_chosen(on, flags, is_fitted):
    choice = chosen(model(max_position_embeddings=131_072), SpeculativeArgs(), [], flags, on)
    assert choice.context.fits_context == ("context will be cut" in choice.why) == is_fitted
    assert (choice.context.flags.argv[:2] == ("--max-model-len", "auto")) == (is_fitted or "auto" in flags)


@pytest.mark.parametrize(
    ("full", "fitted", "nominal"),
    [(40_960, 40_960, 40_960), (40_960, 40_944, 32_768), (131_072, 65_536, 65_536), (None, 5000, 5000)],
)
def test_a_shortened_context_is_rounded_in_the_lanes_name(full, fitted, nominal):
    assert EngineConfig("m", Hardware.CUDA, None, "", full_context=full).nominal_context(fitted) == nominal


def test_auto_never_takes_a_recipe_that_was_slower_than_no_drafter():
    slower = eagle3("RedHatAI/Qwen3-8B-Thinking-speculator.eagle3")
    assert chosen(QWEN, SpeculativeArgs(), [slower]).context.method is Method.NGRAM


def test_a_fault_of_the_target_does_not_change_the_choice():
    assert chosen(QWEN, SpeculativeArgs(), [DSPARK], "--max-model-len 100k").context.method is Method.DSPARK


@pytest.mark.parametrize(
    ("target", "on", "method"),
    [
        (QWEN, CPU, Method.NGRAM),
        (model(), CUDA, Method.NGRAM),
        (deepseek(), CUDA, Method.MTP),
        (hybrid(), CUDA, Method.MTP),
        (edited(deepseek(), {"model.layers.36.mlp.up_proj.weight": None}), CUDA, Method.NGRAM),
        (Checkpoint("acme/pickled", deepseek().config), CUDA, Method.NGRAM),
        (hybrid(with_mtp=False), CUDA, None),
        (hybrid("Qwen/Qwen3.5-27B", with_mtp=False), CUDA, None),
    ],
)
def test_auto_without_a_usable_recipe(target, on, method):
    assert chosen(target, SpeculativeArgs(), [DSPARK], on=on).context.method is method


def test_auto_says_when_it_leaves_a_depth_unused():
    why = chosen(hybrid(with_mtp=False), SpeculativeArgs(depth=3), []).why
    assert "hybrid" in why and "no effect" in why


@pytest.mark.parametrize(
    ("drafter", "method"),
    [
        (eagle3(), Method.EAGLE3),
        (dflash(), Method.DFLASH),
        (dspark(), Method.DSPARK),
        (speculator("dspark"), Method.DSPARK),
        (assistant(), Method.MTP),
        (small_model(), Method.DRAFT),
        (Checkpoint("s3://bucket/my-eagle3"), Method.EAGLE3),
    ],
)
def test_a_drafter_alone_tells_its_method(drafter, method):
    assert chosen(model(), SpeculativeArgs("auto", drafter.name), [drafter]).context.method is method


@pytest.mark.parametrize(
    ("method", "drafter", "requested", "depths"),
    [
        (Method.DSPARK, dspark(block_size=5), {}, (5, 5)),
        (Method.DSPARK, speculator("dspark"), {}, (3, 7)),
        (Method.DFLASH, dflash(), {}, (7, 15)),
        (Method.DFLASH, dflash(), {"depth": 3}, (3, 3)),
        (Method.DFLASH, dflash(), {"depth": 3, "max_depth": 9}, (3, 9)),
        (Method.EAGLE3, eagle3(), {"depth": 2}, (2, 7)),
        (Method.EAGLE3, eagle3(), {"depth": 9}, (9, 9)),
        (Method.EAGLE3, eagle3(), {"max_depth": 2}, (2, 2)),
    ],
)
def test_first_depth_and_ceiling(method, drafter, requested, depths):
    speculation = chosen(
        model(), SpeculativeArgs(method, drafter.name, **requested), [drafter]
    ).context.speculation
    assert (speculation.start_depth, speculation.max_depth) == depths


@QUICK
@given(modules=st.integers(1, 9), depth=st.none() | st.integers(0, 20))
def test_a_ceiling_of_our_own_is_one_that_vllm_takes(modules, depth):
    context = chosen(deepseek(modules), SpeculativeArgs(Method.MTP, depth=depth), []).context
    assert (depth or 1) <= context.speculation.start_depth <= context.speculation.max_depth
    assert [finding for finding in check(context) if finding.severity == "error"] == []


@pytest.mark.parametrize(
    ("modules", "depth", "ceiling"), [(1, None, 7), (3, None, 3), (3, 2, 2), (3, 4, 6), (8, None, 8)]
)
def test_several_mtp_modules_always_draft_to_the_ceiling_so_it_is_not_raised(modules, depth, ceiling):
    context = chosen(deepseek(modules), SpeculativeArgs(Method.MTP, depth=depth), []).context
    assert context.speculation.max_depth == ceiling


def test_one_end_of_the_lookup_range_keeps_vllms_meaning():
    requested = SpeculativeArgs(Method.NGRAM, options={"prompt_lookup_max": 1})
    assert chosen(model(), requested, []).context.options == {"prompt_lookup_max": 1}


def test_a_short_drafter_leaves_room_for_its_block():
    short = dflash(max_position_embeddings=2048)
    requested = SpeculativeArgs(Method.DFLASH, short.name)
    assert chosen(model(), requested, [short]).context.drafter_context == 2048 - 16
    assert chosen(model(), requested, [short], "--max-model-len 2048").context.drafter_context is None


class TestRecipeSettings:
    target, head = model("MiniMaxAI/MiniMax-M3-MXFP8"), eagle3("Inferact/MiniMax-M3-EAGLE3")

    def test_rocm_gets_all_but_the_lossy_ones(self):
        context = chosen(self.target, SpeculativeArgs(), [self.head], on=MI355X).context
        assert (context.tensor_parallel, context.flags.text("attention-backend")) == (8, "TRITON_ATTN")
        assert context.options == {"attention_backend": "TRITON_ATTN"}
        assert context.env["VLLM_ROCM_USE_AITER"] == "1"
        assert "VLLM_ROCM_QUICK_REDUCE_QUANTIZATION" not in context.env
        assert "fp8" not in context.flags.argv

    def test_cuda_gets_none_of_rocms(self):
        context = chosen(
            self.target, SpeculativeArgs(), [self.head], on=Devices(Hardware.CUDA, 3, 80 * GIB)
        ).context
        assert context.flags.argv == (
            "--language-model-only",
            "--block-size",
            "128",
            "--tensor-parallel-size",
            "2",
        )
        assert not context.options and not context.env

    def test_the_operator_wins_in_every_spelling(self):
        flags = "-tp 4 --block_size=64 --no-language-model-only -ac.backend FLASH_ATTN --linear-backend auto"
        requested = SpeculativeArgs(
            Method.EAGLE3, self.head.name, options={"attention_backend": "FLASH_ATTN"}
        )
        context = chosen(
            self.target, requested, [self.head], flags, MI355X, {"VLLM_ROCM_USE_AITER": "0"}
        ).context
        assert context.flags.argv == tuple(flags.split())
        assert (context.options["attention_backend"], context.env["VLLM_ROCM_USE_AITER"]) == (
            "FLASH_ATTN",
            "0",
        )


@QUICK
@given(
    layers=st.integers(1, 80),
    length=st.integers(16, 2**20),
    memory=st.integers(4, 512),
    dtype=st.sampled_from(["auto", "float32"]),
)
def test_a_cpus_cache_holds_one_context_and_leaves_room_for_other_workers(layers, length, memory, dtype):
    target = model(num_hidden_layers=layers, max_position_embeddings=length, num_key_value_heads=2)
    choice = chosen(
        target, SpeculativeArgs(), [], f"--dtype {dtype}", Devices(Hardware.CPU, None, memory * GIB)
    )
    context = choice.context
    size = context.flags.count("kv-cache-memory-bytes")
    assert context.max_model_len * kv_bytes_per_token(context) < size <= memory * GIB / 4 + 2**20
    assert ("context is cut" in choice.why) == (context.max_model_len < length)


@pytest.mark.parametrize(
    ("flags", "absent"),
    [
        ("--gpu_memory_utilization=0.5", "kv-cache-memory-bytes"),
        ("-O3", "enforce-eager"),
        ("-cc.mode 3", "enforce-eager"),
    ],
)
def test_a_cpu_default_yields_to_a_flag_that_it_would_defeat(flags, absent):
    assert absent in chosen(small_model(), SpeculativeArgs(), [], on=CPU).context.flags
    assert absent not in chosen(small_model(), SpeculativeArgs(), [], flags, CPU).context.flags


@pytest.mark.parametrize(
    ("has_bfloat16", "gibibytes", "flags", "dtype"),
    [
        (False, 512, "", "float32"),
        (True, 512, "", None),
        (False, 32, "", None),
        (False, 512, "--dtype half", "half"),
    ],
)
def test_a_cpu_that_would_emulate_bfloat16_gets_float32_if_that_fits(has_bfloat16, gibibytes, flags, dtype):
    cpu = Devices(Hardware.CPU, None, gibibytes * GIB, has_bfloat16)
    assert chosen(model(), SpeculativeArgs(), [], flags, cpu).context.flags.text("dtype") == dtype


JSON = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 5000) | st.floats() | st.text("ab(", max_size=3),
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["factor", "exclude"]), inner)
    ),
    max_leaves=3,
)
PAIRS = [
    (model(rope_scaling={}, layer_types=[]), eagle3(eagle_config={})),
    (hybrid(quantization_config={"quant_method": "quark"}), dspark()),
    (deepseek(), speculator("dflash")),
    (model(), assistant()),
]


@settings(QUICK, max_examples=600)
@given(st.data())
def test_no_value_in_a_config_causes_a_traceback(data):
    pair = list(data.draw(st.sampled_from(PAIRS)))
    side = data.draw(st.integers(0, 1))
    pair[side] = edited(pair[side], **{data.draw(st.sampled_from(list(pair[side].config))): data.draw(JSON)})
    requested = data.draw(
        st.sampled_from(
            [SpeculativeArgs(), SpeculativeArgs("auto", pair[1].name), SpeculativeArgs(Method.MTP)]
        )
    )
    with suppress(DraftlaneError):
        check(
            chosen(pair[0], requested, pair[1:], "-tp 2", data.draw(st.sampled_from([CPU, MI300X]))).context
        )
