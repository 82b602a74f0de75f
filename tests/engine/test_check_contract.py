"""`draftlane check` restates conditions from vLLM's source. This holds it to what vLLM really does."""

import json
import re
import shlex
import shutil
from importlib.util import find_spec
from pathlib import Path

import pytest

from draftlane.cli import engine_options, main
from draftlane.engines.vllm.backend import VllmBackend
from draftlane.engines.vllm.command_line.speculative_config import (
    from_vllm_config,
    to_vllm_config,
    vllm_method,
)
from draftlane.engines.vllm.command_line.speculative_options import SpeculativeOptions
from draftlane.engines.vllm.plan import capabilities
from draftlane.engines.vllm.plan.checks.architecture import target_generates
from draftlane.engines.vllm.plan.context import CheckContext
from draftlane.planning import recipes
from draftlane.planning.checkpoints.checkpoint import Checkpoint
from tests.support.checkpoints import write_pair
from tests.support.vllm_verdicts import ask_vllm
from tests.unit.planning.specimens import CUDA

LOOKUPS = ("ngram", "ngram_gpu", "suffix")
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
VARIANTS = {
    "masked": ("eagle3", {"mask_token_id": 1}),
    "awq": ("llama", {"quantization_config": {"quant_method": "awq", "bits": 4, "group_size": 128}}),
    "wide": ("draft", {"vocab_size": 4096}),
    "linear": (
        "llama",
        {"max_position_embeddings": 512, "rope_scaling": {"rope_type": "linear", "factor": 4.0}},
    ),
    "yarn": ("llama", {"max_position_embeddings": 512, "rope_scaling": YARN}),
    "canvas": ("llama", {"single_forward": {"block_size": 8}}),
    "triple": ("mimo", {"num_nextn_predict_layers": 3}),
    "small-dflash-run": ("draft", {}),
}
ACCEPTED = [
    "{llama}",
    "{llama} --speculate off --max-model-len auto",
    "{llama} --speculate draft:{draft} --max-num-batched-tokens 7 --max-num-seqs 1",
    "{llama} --speculate dflash:{dflash} --max-num-batched-tokens 9 --max-num-seqs 1",
    "{llama} --speculate dflash:{dflash} --max-depth 12",
    "{llama} --speculate eagle3:{eagle3}",
    "{linear}",
    "{yarn}",
    "{triple} --speculate mtp",
    "{triple} --speculate mtp --max-depth 2",
    """{llama} -sc '{{"method": "ngram", "prompt_lookup_max": "4", "enforce_eager": "true"}}'""",
    """{llama} -sc '{{"method": "ngram_gpu", "use_local_argmax_reduction": 0}}'""",
    "{llama} --speculate eagle:{draft}",
]
REFUSED = [
    "{llama} --speculate draft:{wide}",
    "{llama} --speculate draft:{draft} --max-num-batched-tokens 1 --max-num-seqs 1",
    "{llama} --speculate dflash:{dflash} --max-num-batched-tokens 7 --max-num-seqs 1",
    "{llama} --speculate off -tp 3",
    "{llama} --gpu-memory-utilization 1.5",
    "{llama} --attention-backend FLASH",
    "{linear} --max-model-len 2049",
    "{yarn} --max-model-len 2048",
]
LEFT_TO_VLLM = [
    "{llama} -sc.method ngram -sc.draft_lm_head_quantization fp8",
    "{llama} -sc.model {dflash} -sc.prefill_context_kv_only true",
    "{llama} -sc.model {dflash} -sc.prefill_skip_draft_verification true",
    "{llama} -sc.model {eagle3} -sc.draft_temperature_scale 0.5",
    "{llama} -sc.method ngram -sc.draft_temperature_scale 0.5 -sc.draft_sample_method probabilistic",
    "{llama} --nnodes 2",
    "{llama} --max-num-batched-tokens 8 --max-num-seqs 16",
    "{llama} -sc.method ngram -sc.prompt_lookup_min 4 -sc.prompt_lookup_max 2",
    "{llama} -sc.method ngram -sc.use_heterogeneous_vocab true",
    "{llama} -sc.model {draft} -sc.draft_tensor_parallel_size 2",
    "{llama} -sc.model {draft} -sc.max_model_len 1000000",
    "{triple} --speculate mtp --max-depth 4",
    "{llama} -tp 2 --nnodes 2 --node-rank 2",
    "{awq} --quantization gptq",
]
"""vLLM refuses these before it loads any weights, so they need no rule."""
OVERRULED = ["{llama} --speculate draft:{mimo}"]

ONLY_0_32 = [
    "{llama} --spec-method draft_model --spec-model {wide} -sc.use_heterogeneous_vocab true",
    "{llama} -sc.model {eagle3} -sc.disable_padded_drafter_batch true",
    "{llama} -sc.model {eagle3} -sc.disable_eagle_block_drop false",
    "{llama} --speculate draft:{draft} --max-num-batched-tokens 2 --max-num-seqs 1",
    "{llama} --speculate dflash:{dflash} --max-num-batched-tokens 8 --max-num-seqs 1",
]
FROM_0_35 = [
    "{llama} --speculate dspark:{dspark}",
    "{llama} --speculate ngram --async-scheduling",
    "{llama} --speculate suffix --async-scheduling",
    "{llama} -sc.method suffix -sc.suffix_decoding_corpus_tokens 0",
    "{llama} -sc.model {eagle3} -sc.draft_lm_head_quantization fp8 -sc.draft_enable_eplb false",
    "{llama} -sc.model {eagle3} -sc.rejection_sample_method fly -sc.fly_window_size 2",
    "{nested} -sc.method eagle3 -sc.subfolder head",
    "{nested} -sc.method eagle3",
]
FROM_0_36 = [
    "{llama} -sc.model {eagle3} -sc.draft_temperature_scale 0.5 -sc.draft_sample_method probabilistic",
    "{llama} -sc.model {eagle3} -sc.prefill_skip_draft_verification false",
    "{canvas} -sc.method single_forward",
]
PARALLEL_EAGLE = "{llama} -sc.model {masked} -sc.parallel_drafting true"
FLY = "{llama} -sc.model {eagle3} -sc.rejection_sample_method fly"
MISLEADING_PATH = "{llama} --speculate draft:{small-dflash-run}"
if capabilities.installed() is capabilities.V0_32:
    ACCEPTED, REFUSED = [*ACCEPTED, *ONLY_0_32, PARALLEL_EAGLE], REFUSED + FROM_0_35
    LEFT_TO_VLLM.append(FLY)
    REFUSED.append("{llama} --speculate mtp")  # 0.35 finds that out only as it loads the weights.
    OVERRULED.append(MISLEADING_PATH)
else:
    ACCEPTED, REFUSED = [*ACCEPTED, *FROM_0_35, MISLEADING_PATH, FLY], REFUSED + ONLY_0_32
    LEFT_TO_VLLM.append(PARALLEL_EAGLE)
(ACCEPTED if capabilities.installed() is capabilities.V0_36 else REFUSED).extend(FROM_0_36)


@pytest.fixture(scope="module")
def checked(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    folders = {method: write_pair(method, root).drafter for method in ("draft", "eagle3", "dflash", "dspark")}
    folders |= {"llama": write_pair("ngram", root).target, "mimo": write_pair("native_mtp", root).target}
    for name, (original, changes) in VARIANTS.items():
        folders[name] = shutil.copytree(folders[original], root / name)
        config = Path(folders[name], "config.json")
        config.write_text(json.dumps(json.loads(config.read_text()) | changes))

    folders["nested"] = shutil.copytree(folders["llama"], root / "nested")
    for subfolder in ("head", "eagle3"):
        shutil.copytree(folders["eagle3"], root / "nested" / subfolder)

    # The variants' configs no longer match their weights, which vLLM does not read at this stage.
    common = ["--hardware", "cpu", "--load-format", "dummy"]
    return {
        line: VllmBackend().inspect(
            engine_options.engine_args(*main.parse(["check", *shlex.split(line.format(**folders)), *common]))
        )
        for line in ACCEPTED + REFUSED + LEFT_TO_VLLM + OVERRULED
    }


@pytest.fixture(scope="module")
def vllm(checked, tmp_path_factory):
    def argv(plan):
        drafter = ["-sc", json.dumps(to_vllm_config(plan.speculation))] if plan.speculation else []
        return ["--model", plan.model, *plan.engine_flags.argv, *drafter]

    launches = {line: argv(result.config) for line, (result, _) in checked.items()}
    flags = [[*target.flags, *target.rocm_flags] for target in recipes.targets()]
    return ask_vllm(launches, flags, tmp_path_factory.mktemp("vllm"))


@pytest.mark.parametrize("line", ACCEPTED)
def test_both_accept(line, checked, vllm):
    result, context = checked[line]
    assert result.errors == []
    verdict = vllm["launches"][line]
    assert "refusal" not in verdict
    assert verdict["method"] == (context.method and vllm_method(context.method))
    assert verdict["context"] == context.max_model_len


@pytest.mark.parametrize("line", REFUSED)
def test_both_refuse(line, checked, vllm):
    assert checked[line][0].errors and "refusal" in vllm["launches"][line]


@pytest.mark.parametrize("line", LEFT_TO_VLLM)
def test_vllm_refuses_at_once_what_has_no_rule(line, vllm):
    assert "refusal" in vllm["launches"][line]


def test_we_refuse_the_classes_that_vllm_has_for_pooling_and_none_that_generate():
    source = (Path(find_spec("vllm").origin).parent / "model_executor/models/registry.py").read_text()

    def classes(*kinds):
        tables = (re.search(rf"(?ms)^_{kind}_MODELS = .*?^}}", source)[0] for kind in kinds)
        return {name for table in tables for name in re.findall(r'(?m)^    "(\w+)":', table)}

    def is_refused(name):
        return any(target_generates(CheckContext(Checkpoint("m", {"architectures": [name]}), CUDA)))

    generating = classes("TEXT_GENERATION", "MULTIMODAL")
    pooling = classes(
        "EMBEDDING", "LATE_INTERACTION", "REWARD", "TOKEN_CLASSIFICATION", "SEQUENCE_CLASSIFICATION"
    )
    assert [name for name in generating if is_refused(name)] == ["WhisperForConditionalGeneration"]
    assert sorted(name for name in pooling - generating if not is_refused(name)) == []


@pytest.mark.parametrize("line", OVERRULED)
def test_we_refuse_where_vllm_would_not_run_the_method_asked_for(line, checked, vllm):
    verdict = vllm["launches"][line]
    assert checked[line][0].errors
    assert verdict.get("method") != "draft_model" or "MTP" in verdict["drafter_class"]


def test_we_know_every_key_of_the_speculative_config(vllm):
    internal = {"target_model_config", "target_parallel_config", "draft_parallel_config"}
    internal.add("tensor_parallel_size")  # which exists to be refused
    own = capabilities.installed().speculative_keys
    others = {key for release in capabilities.RELEASES for key in release.speculative_keys} - own
    assert set(SpeculativeOptions.model_fields) - others == set(vllm["keys"]) - internal


def test_we_take_every_method_of_vllms(vllm):
    methods = [
        from_vllm_config({"method": name, "model": None if name in LOOKUPS else "a/b"}).method
        for name in vllm["methods"]
    ]
    assert {method for method in methods if not method.is_checked} == capabilities.installed().methods


def test_vllm_knows_every_flag_and_variable_of_the_recipes(vllm):
    assert vllm["unparsed"] == []
    assert {name for target in recipes.targets() for name in target.rocm_env} <= set(vllm["variables"])
