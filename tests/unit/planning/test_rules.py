"""Each case is a launch, and exactly the errors and warnings that it must draw."""

from dataclasses import dataclass, field, replace
from typing import Any

import pytest

from draftlane.engines.vllm.plan.capabilities import V0_32, V0_35
from draftlane.engines.vllm.plan.checks import RULES, check
from draftlane.engines.vllm.plan.context import CheckContext, Software
from draftlane.planning.checkpoints.checkpoint import Checkpoint
from draftlane.planning.hardware import GIB, Devices, Hardware
from draftlane.planning.speculative_args import SpeculativeArgs
from draftlane.speculation.methods import Method
from tests.unit.planning.specimens import (
    AUX_LAYERS,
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
    tensor,
)

V1 = {"VLLM_USE_V2_MODEL_RUNNER": "0"}
ADAPTIVE = {"enable_adaptive_verification": True}
TRITON = {"attention_backend": "TRITON_ATTN"}
NO_MTP = {"mtp_num_hidden_layers": 0}
UNCACHED = "--no-enable-prefix-caching"  # keeps the warning about a hybrid's cache out of other cases
MORIIO = '--kv-transfer-config {"kv_connector":"MoRIIOConnector","kv_role":"kv_consumer"}'
MORIIO_READ = MORIIO.replace("}", ',"kv_connector_extra_config":{"read_mode":true}}')
NIXL = '--kv-transfer-config {"kv_connector":"NixlConnector","kv_role":"kv_consumer"}'
INSTALLED = Software(
    architectures=frozenset({"Qwen3ForCausalLM", "Eagle3LlamaForCausalLM", "GPT2LMHeadModel"}),
    without_aux_layers=frozenset({"GPT2LMHeadModel"}),
)
ON_0_35 = Software(vllm=V0_35)
NIGHTLY = Software(unknown_version="0.36.1rc1.dev7")
DSPINE = dflash(architectures=["DSpineDraftModel"])
SMALL_GPU = Devices(Hardware.CUDA, 2, 12 * GIB)
V41 = {"model_type": "deepseek_v41", "dspark_block_size": 5, "index_topk": 512}
WITH_DSPARK = {"mtp.0.markov_head.weight": tensor(8, 8)}


@dataclass
class Case:
    method: str
    drafter: Checkpoint | None = None
    target: Checkpoint = field(default_factory=model)
    depth: int | None = None
    options: dict[str, Any] = field(default_factory=dict)
    flags: str = ""
    on: Devices = CUDA
    env: dict[str, str] = field(default_factory=dict)
    software: Software = field(default_factory=Software)

    def build(self) -> CheckContext:
        drafters = [self.drafter] if self.drafter else []
        method = self.method if self.method in ("off", "auto") else Method.named(self.method)
        requested = SpeculativeArgs(
            method, self.drafter and self.drafter.name, self.depth, options=self.options
        )
        return chosen(self.target, requested, drafters, self.flags, self.on, self.env, self.software).context


def quark(*exclude: str) -> Checkpoint:
    return hybrid(quantization_config={"quant_method": "quark", "exclude": ["lm_head", *exclude]})


CLEAN = {
    "plain": Case("off"),
    "ngram": Case("ngram"),
    "an embedding model that is told to generate": Case(
        "off", target=replace(model(), pools=True), flags="--runner generate"
    ),
    "suffix": Case("suffix"),
    "NIXL with a hybrid's default layout": Case(
        "off", target=hybrid(), flags=NIXL, env={"VLLM_SSM_CONV_STATE_LAYOUT": "SD"}
    ),
    "DSpine": Case("dflash", DSPINE),
    "NIXL with a hybrid": Case("off", target=hybrid(), flags=f"{NIXL} {UNCACHED}"),
    "MoRI-IO with a hybrid's MTP on 0.35": Case(
        "mtp", target=hybrid(), flags=f"{MORIIO_READ} {UNCACHED}", on=MI300X, software=ON_0_35
    ),
    "draft model": Case("draft", small_model()),
    "eagle3 with a reduced vocabulary": Case("eagle3", eagle3(), software=INSTALLED),
    "eagle3 as a pickle": Case("eagle3", Checkpoint("acme/head", eagle3().config)),
    "eagle3 shorter than the target, which V2 lengthens": Case(
        "eagle3", eagle3(max_position_embeddings=2048)
    ),
    "eagle3 narrower than its target": Case(
        "eagle3",
        edited(eagle3(hidden_size=2048, target_hidden_size=4096), {"fc.weight": tensor(2048, 12288)}),
    ),
    "eagle3 with no aux layers": Case(
        "eagle3", edited(eagle3(eagle_config={"use_aux_hidden_state": False}), {"fc.weight": None})
    ),
    "eagle3 with packed weights": Case(
        "eagle3", edited(eagle3(), {"fc.weight": tensor(4096, 6144, dtype="U8")})
    ),
    "dflash": Case("dflash", dflash(num_target_layers=36)),
    "dflash on the last layer": Case("dflash", dflash(aux_layers=[0, 35])),
    "dspark": Case("dspark", dspark()),
    "dspark below its block": Case("dspark", dspark(block_size=5), depth=3),
    "dspark with a row for its mask": Case("dspark", dspark(vocab_size=151_937)),
    "dspark inside the target": Case("dspark", target=edited(model(**V41), WITH_DSPARK)),
    "speculators eagle3": Case("eagle3", speculator("eagle3"), software=INSTALLED),
    "speculators dflash": Case("dflash", speculator("dflash")),
    "speculators dspark": Case("dspark", speculator("dspark")),
    "speculators peagle": Case("eagle3", speculator("peagle"), on=CPU),
    "assistant narrower than its backbone": Case("mtp", assistant()),
    "named MTP layers": Case("mtp", target=hybrid(), flags=UNCACHED),
    "numbered MTP layers": Case("mtp", target=deepseek()),
    "three MTP layers at the default depth": Case("mtp", target=deepseek(3)),
    "MTP layer excluded by pattern": Case("mtp", target=quark("re:mtp.*"), flags=UNCACHED),
    "MTP layer excluded by glob": Case("mtp", target=quark("mtp.*"), flags=UNCACHED),
    "MTP layer quantised": Case(
        "mtp", target=edited(quark(), {"mtp.layers.0.mlp.up_proj.weight_scale": tensor(8)}), flags=UNCACHED
    ),
    "unlike vocabularies, allowed": Case(
        "draft", small_model(vocab_size=152_064), options={"use_heterogeneous_vocab": True}, on=CPU
    ),
    "KV heads copied over more GPUs": Case("off", target=model(num_key_value_heads=2), flags="-tp 8"),
    "context by linear RoPE": Case(
        "off", target=model(rope_scaling={"type": "linear", "factor": 2}), flags="--max-model-len 80K"
    ),
    "context fitted to memory": Case("off", flags="--max-model-len -1"),
    "weights that fit when split": Case("off", flags="-tp 2", on=SMALL_GPU),
    "weights that fit when quantised": Case("off", flags="-q fp8", on=SMALL_GPU),
    "GPUs on other machines": Case("off", flags="-tp 8 -pp 2 --nnodes 2"),
    "adaptive verification": Case("dspark", dspark(), options=ADAPTIVE),
    "draft attention chosen on ROCm": Case("dflash", dflash(), options=TRITON, on=MI300X),
    "MoRI-IO with lookup": Case("ngram", flags=MORIIO_READ, on=MI300X),
}

# The expected finding is "severity field", then words that its text must hold.
FAULTY = {
    "hidden size": (Case("eagle3", eagle3(hidden_size=2560)), "error hidden_size", "2,560", "4,096"),
    "backbone width": (Case("mtp", assistant(2816)), "error backbone_hidden_size", "2,816", "4,096"),
    "nested hidden size": (
        Case("eagle3", speculator("eagle3"), model(hidden_size=2560)),
        "error hidden_size",
        "2,560",
    ),
    "aux layer past the last layer": (
        Case("dflash", dflash(), model(num_hidden_layers=32)),
        "error dflash_config.target_layer_ids",
        "layer 33",
        "32 layers",
    ),
    "aux layer one past the last layer": (
        Case("dspark", dspark(), model(num_hidden_layers=33)),
        "error target_layer_ids",
    ),
    "speculators aux layer past the last layer": (
        Case("dflash", speculator("dflash"), model(num_hidden_layers=35)),
        "error aux_hidden_state_layer_ids",
    ),
    "an aux layer twice": (
        Case("eagle3", eagle3(eagle_aux_hidden_state_layer_ids=[2, 2, 9])),
        "error eagle_aux_hidden_state_layer_ids",
    ),
    "default aux layers on a shallow target": (
        Case("eagle3", eagle3(), model(num_hidden_layers=4)),
        "error eagle_aux_hidden_state_layer_ids",
    ),
    "a neighbour's drafter": (
        Case("dflash", dflash(num_target_layers=40)),
        "warning num_target_layers",
        "40",
        "36",
    ),
    "fc width": (
        Case("dflash", edited(dflash(), {"fc.weight": tensor(4096, 12288)})),
        "error fc.weight",
        "20,480",
    ),
    "no mask": (Case("dspark", dspark(mask_token_id=None)), "error mask_token_id"),
    "mask outside the vocabulary": (Case("dspark", dspark(mask_token_id=151_936)), "error mask_token_id"),
    "draft vocabulary": (
        Case("draft", small_model(), model(vocab_size=152_064), on=CPU),
        "error vocab_size",
        "151,936",
        "152,064",
        "use_heterogeneous_vocab",
    ),
    "another tokenizer": (Case("eagle3", eagle3(vocab_size=128_256)), "error vocab_size"),
    "other padding": (Case("eagle3", eagle3(vocab_size=152_064)), "warning vocab_size"),
    "no weights": (Case("off", target=Checkpoint("acme/empty", model().config, {})), "error weights"),
    "layers missing": (
        Case("off", target=edited(model(), num_hidden_layers=40)),
        "error num_hidden_layers",
        "36",
    ),
    "another model's config": (
        Case("off", target=edited(model(), hidden_size=2560)),
        "error model.embed_tokens.weight",
    ),
    "no d2t": (Case("eagle3", edited(eagle3(), {"d2t": None})), "error d2t", "32,000"),
    "no Markov head": (
        Case("dspark", edited(dspark(), {"markov_head.markov_w1.weight": None})),
        "error markov_head",
    ),
    "head of another size": (Case("eagle3", eagle3(draft_vocab_size=16_000)), "error lm_head.weight"),
    "MTP promised and dropped": (
        Case("mtp", target=hybrid(with_mtp=False), flags=UNCACHED),
        "error mtp_num_hidden_layers",
    ),
    "MTP weights that the config switches off": (
        Case(
            "mtp",
            target=edited(hybrid(), text_config=hybrid().config["text_config"] | NO_MTP),
            flags=UNCACHED,
        ),
        "error mtp_num_hidden_layers",
        "it is 0",
    ),
    "no MTP layers, and no tensors to look at": (
        Case("mtp", target=Checkpoint("acme/pickled", deepseek(0).config)),
        "error num_nextn_predict_layers",
    ),
    "P-EAGLE in its authors' format": (
        Case("eagle3", eagle3(architectures=["PEagleDraftModel"])),
        "error architectures",
        "Eagle3PEagleDraftModel",
    ),
    "a speculator that only a later vLLM has": (
        Case(
            "dflash",
            speculator("dspine", aux_hidden_state_layer_ids=AUX_LAYERS),
            software=Software(vllm=V0_32),
        ),
        "error speculators_model_type",
    ),
    "Domino": (Case("dflash", dflash(architectures=["DominoDraftModel"])), "error architectures", "Domino"),
    "Domino under DFlash's class": (
        Case("dflash", edited(dflash(), {"prefix_gru.weight_hh_l0": tensor(8, 8)})),
        "error architectures",
    ),
    "a head of an unlisted class": (
        Case("dspark", dspark(architectures=["NovelDSparkModel"]), software=INSTALLED),
        "error architectures",
    ),
    "a speculator of an unknown kind": (Case("eagle3", speculator("eagle")), "error speculators_model_type"),
    "a context that cannot fit the card": (
        Case("off", flags="--max-model-len 40k", on=Devices(Hardware.CUDA, 1, 20 * GIB)),
        "error --max-model-len",
        "5.5 GiB",
    ),
    "more replicas than GPUs": (
        Case("off", flags="-tp 4 -dp 4 --distributed-executor-backend mp"),
        "error --tensor-parallel-size",
        "16 GPUs",
    ),
    "a recipe's drafter that cannot be read": (
        Case("auto", target=model("openai/gpt-oss-120b")),
        "warning --speculate",
        "nvidia/gpt-oss-120b-Eagle3-v3",
    ),
    "no MTP at all": (Case("mtp"), "error num_nextn_predict_layers", "mtp:ASSISTANT"),
    "MTP of an unknown family": (Case("mtp", target=deepseek(model_type="novel")), "warning model_type"),
    "MTP weights that are DSpark's": (Case("mtp", target=deepseek(**V41)), "error --speculate", "dspark"),
    "no DSpark inside": (Case("dspark"), "error --speculate", "dspark:DRAFTER"),
    "MTP layer not excluded": (
        Case("mtp", target=quark(), flags=UNCACHED),
        "error quantization_config.exclude",
        "mtp.layers.0.mlp.up_proj",
        '"re:mtp.*"',
    ),
    "depth past a DSpark block": (
        Case("dspark", dspark(block_size=5), depth=7),
        "warning block_size",
        "5",
        "7",
    ),
    "depth of a whole DFlash block": (Case("dflash", dflash(), depth=16), "warning block_size", "15"),
    "depth past the sampler": (Case("ngram", depth=129, on=CPU), "error num_speculative_tokens", "128"),
    "no slot left": (
        Case("dflash", dflash(), flags="--max-num-batched-tokens 15"),
        "error --max-num-batched-tokens",
    ),
    "a full batch does not fit": (
        Case("dflash", dflash(), flags="--max-num-batched-tokens 1024 --max-num-seqs 256"),
        "warning --max-num-batched-tokens",
    ),
    "context past the target's": (
        Case("off", flags="--max-model-len 64k"),
        "error --max-model-len",
        "40,960",
    ),
    "short DFlash": (
        Case("dflash", dflash(max_position_embeddings=2048), flags="--max-model-len 8192"),
        "warning max_position_embeddings",
        "2,048",
        "8,192",
    ),
    "short EAGLE-3 on V1": (
        Case("eagle3", eagle3(max_position_embeddings=2048), on=CPU),
        "warning max_position_embeddings",
    ),
    "overrides that MTP does not inherit": (
        Case("mtp", target=deepseek(), flags="--hf-overrides.max_position_embeddings 131072"),
        "warning max_position_embeddings",
        "40,960",
    ),
    "target's heads": (Case("off", flags="-tp 3"), "error num_attention_heads", "1, 2, 4, 8"),
    "drafter's heads": (
        Case("draft", small_model(num_attention_heads=14, num_key_value_heads=2), flags="-tp 8"),
        "error drafter's num_attention_heads",
        "14",
        "are 1, 2",
    ),
    "draft TP that is ignored": (
        Case("eagle3", eagle3(), options={"draft_tensor_parallel_size": 1}, flags="-tp 4"),
        "warning draft_tensor_parallel_size",
    ),
    "too few GPUs": (Case("off", flags="-tp 4", on=SMALL_GPU), "error --tensor-parallel-size", "4", "2"),
    "too little memory": (Case("off", on=SMALL_GPU), "error memory", "14.7", "12.0"),
    "no room for a cache": (Case("off", flags="--gpu-memory-utilization 0.19"), "warning memory"),
    "DSpark on a CPU": (
        Case("dspark", dspark(num_hidden_layers=1), on=CPU),
        "error --speculate",
        "Runner V2",
    ),
    "DSpark with V2 turned off": (
        Case("dspark", dspark(num_hidden_layers=1), env=V1, on=CPU),
        "error VLLM_USE_V2_MODEL_RUNNER",
    ),
    "mixed attention with V2 turned off": (
        Case(
            "dflash",
            dflash(layer_types=["sliding_attention", "full_attention"], num_hidden_layers=1),
            env=V1,
            on=CPU,
        ),
        "error VLLM_USE_V2_MODEL_RUNNER",
    ),
    "deep block drafter on a CPU": (Case("dflash", dflash(), on=CPU), "warning num_hidden_layers"),
    "unknown architecture": (
        Case("ngram", target=model(architectures=["NovelForCausalLM"]), software=INSTALLED),
        "warning architectures",
    ),
    "unreadable source": (Case("ngram", target=Checkpoint("s3://bucket/model")), "warning config.json"),
    "an encoder": (Case("auto", target=model(architectures=["BertModel"])), "error MODEL", "cannot generate"),
    "a classifier by override": (
        Case("off", flags='--hf-overrides {"architectures":["Qwen3ForSequenceClassification"]}'),
        "error MODEL",
    ),
    "an embedding model of a class that generates": (
        Case("off", target=replace(model(), pools=True)),
        "error MODEL",
    ),
    "a drafter as the model": (Case("off", target=dflash()), "error MODEL", "dflash:acme/block"),
    "another method's drafter": (Case("eagle3", dflash()), "error --speculate", "dflash:acme/block"),
    "a whole model as a head": (Case("eagle3", model("acme/other")), "error --speculate", "draft:acme/other"),
    "a draft model that vLLM takes for MTP": (Case("draft", hybrid()), "error --speculate", "mtp"),
    "a head of the first EAGLE": (
        Case("draft", edited(small_model(), {"fc.weight": tensor(1024, 2048)})),
        "error --speculate",
    ),
    "a path that overrules the method": (
        Case("draft", replace(small_model(), name="/runs/eagle3/small"), on=CPU),
        "error model",
        "'eagle3'",
    ),
    "a target with no aux layers": (
        Case("eagle3", eagle3(), model(architectures=["GPT2LMHeadModel"]), software=INSTALLED),
        "error architectures",
    ),
    "lookup on a hybrid": (Case("ngram", target=hybrid()), "warning --speculate", "draftlane verify"),
    "cache loss on a hybrid": (Case("mtp", target=hybrid(), on=CPU), "warning prefix cache"),
    "unknown vLLM": (Case("off", software=Software(unknown_version="0.99.0")), "warning vLLM", "0.99.0"),
    "misspelt flag": (
        Case("off", flags="--max-modle-len 8", software=INSTALLED),
        "error --max-modle-len",
        "--max-model-len",
    ),
    "foreign flag": (Case("off", flags="--turbo 80"), "error --turbo"),
    "a flag without its routes": (
        Case("off", flags="--enable-sleep-mode"),
        "warning --enable-sleep-mode",
        "/sleep",
    ),
    "a missing plugin": (Case("off", flags="--tool-parser-plugin no.py"), "error --tool-parser-plugin"),
    "logits processors on V1": (
        Case("ngram", flags="--logits-processors a:B", on=CPU),
        "error --logits-processors",
    ),
    "offloading from a CPU": (
        Case("off", flags="--kv-offloading-size 4", on=CPU),
        "error --kv-offloading-size",
    ),
    "stages on V1": (Case("ngram", flags="-pp 2", on=CPU), "error --pipeline-parallel-size"),
    "adapters that would share a suffix tree": (
        Case("suffix", flags="--enable-lora --lora-modules a=acme/lora"),
        "error --lora-modules",
    ),
    "a missing adapter": (
        Case("off", flags="--enable-lora --lora-modules a=/no/lora"),
        "error --lora-modules",
    ),
    "an ignored key": (
        Case("eagle3", eagle3(), options={"prompt_lookup_max": 4}),
        "warning prompt_lookup_max",
    ),
    "lossy sampler": (
        Case("ngram", options={"rejection_sample_method": "synthetic", "synthetic_acceptance_length": 2}),
        "warning rejection_sample_method",
    ),
    "remote code": (Case("off", target=model("moonshotai/Kimi-K2.5")), "warning --trust-remote-code"),
    "async lookup": (Case("ngram", flags="--async-scheduling", on=CPU), "error --async-scheduling"),
    "adaptive with LoRA": (
        Case("dspark", dspark(), options=ADAPTIVE, flags="--enable-lora"),
        "error enable_adaptive_verification",
    ),
    "adaptive for DeepSeek-V4.1 on AMD": (
        Case("dspark", target=edited(model(**V41), WITH_DSPARK), options=ADAPTIVE, on=MI355X),
        "error enable_adaptive_verification",
        "mi355x",
    ),
    "NIXL without its package": (
        Case("off", flags=NIXL, software=Software(missing=frozenset({"nixl"}))),
        "error --connector",
        "dev/setup.sh",
    ),
    "NIXL's CUDA build on ROCm": (
        Case("off", flags=NIXL, on=MI300X, software=Software(missing=frozenset({"nixl_rocm"}))),
        "error --connector",
        "nixl_rocm",
    ),
    "a key that 0.35 dropped": (
        Case("eagle3", eagle3(), options={"disable_padded_drafter_batch": True}, software=ON_0_35),
        "error disable_padded_drafter_batch",
        "vLLM 0.35 has no such key",
    ),
    "a key that 0.36 added": (
        Case("eagle3", eagle3(), options={"draft_temperature_scale": 0}, software=ON_0_35),
        "error draft_temperature_scale",
        "DRAFTLANE_VLLM_VERSION=0.36",
    ),
    "a key that a nightly may have": (Case("ngram", options={"turbo": 1}, software=NIGHTLY), "warning turbo"),
    "a flag that a nightly may have": (Case("off", flags="--turbo 80", software=NIGHTLY), "warning --turbo"),
    "a method that only vLLM knows": (Case("dfly"), "warning --speculate", "dfly"),
    "a method that 0.36 added": (
        Case("single_forward", software=ON_0_35),
        "error --speculate",
        "DRAFTLANE_VLLM_VERSION=0.36",
    ),
    "DSpine short of its block": (
        Case("dflash", DSPINE, depth=3),
        "error num_speculative_tokens",
        "exactly 15",
    ),
    "runner V1 on 0.35": (Case("off", env=V1, software=ON_0_35), "warning VLLM_USE_V2_MODEL_RUNNER"),
    "a state layout that NIXL cannot move": (
        Case("off", target=hybrid(), flags=NIXL, env={"VLLM_SSM_CONV_STATE_LAYOUT": "SD"}, software=ON_0_35),
        "error VLLM_SSM_CONV_STATE_LAYOUT",
    ),
    "MoRI-IO off AMD": (Case("off", flags=MORIIO_READ), "error kv_connector"),
    "a connector with ROCM_ATTN": (
        Case("off", flags=f"{MORIIO_READ} --attention-config.backend rocm_attn", on=MI300X),
        "error --attention-backend",
    ),
    "MoRI-IO with chunked attention": (
        Case("off", target=model(attention_chunk_size=8192), flags=MORIIO_READ, on=MI300X),
        "error attention_chunk_size",
    ),
    "MoRI-IO writing a sliding window": (
        Case("ngram", target=model(sliding_window=1024), flags=MORIIO, on=MI300X),
        "error read_mode",
    ),
}
NOTED = {
    "num_aux_hidden_states": Case(
        "eagle3",
        edited(eagle3(eagle_aux_hidden_state_layer_ids=[2, 18]), {"fc.weight": tensor(4096, 2 * 4096)}),
        flags=UNCACHED,
    ),
    "prefix cache": Case("eagle3", eagle3(), on=CPU),
    "attention_backend": Case("dflash", dflash(), on=MI300X),
    "ngram": Case("ngram", flags="-dp 2"),
    "cache_salt": Case("suffix"),
    "kv_role": Case("draft", small_model(), flags=MORIIO_READ, on=MI300X),
    "recipe": Case(
        "off", target=model("MiniMaxAI/MiniMax-M3-MXFP8"), flags="--no-language-model-only", on=MI355X
    ),
    "images": Case("off", target=model("google/gemma-4-31B-it")),
}


def objections(case: Case) -> dict[str, str]:
    return {f"{f.severity} {f.field}": str(f) for f in check(case.build()) if f.severity != "note"}


@pytest.mark.parametrize("name", CLEAN)
def test_what_vllm_runs_well_draws_no_objection(name):
    assert objections(CLEAN[name]) == {}


@pytest.mark.parametrize("name", FAULTY)
def test_a_fault_draws_one_finding_that_names_it(name):
    case, expected, *words = FAULTY[name]
    found = objections(case)
    assert list(found) == [expected]
    assert [word for word in words if word not in found[expected]] == []


@pytest.mark.parametrize("name", NOTED)
def test_a_known_price_is_noted(name):
    assert [(finding.severity, finding.field) for finding in check(NOTED[name].build())] == [("note", name)]


@pytest.mark.parametrize("flags", ["--no-language-model-only", "--limit-mm-per-prompt.image 2"])
def test_a_flag_about_images_overrules_the_recipe(flags):
    context = Case("off", target=model("google/gemma-4-31B-it"), flags=flags).build()
    assert not context.flags.switch("language-model-only") and check(context) == []


def test_all_faults_come_at_once_with_errors_first():
    case = Case("dflash", dflash(), model(hidden_size=2560, num_hidden_layers=32), depth=20, flags="-tp 16")
    assert list(objections(case)) == [
        "error hidden_size",
        "error dflash_config.target_layer_ids",
        "error --tensor-parallel-size",
        "warning block_size",
    ]


def test_every_rule_has_a_case_that_trips_it():
    contexts = [case.build() for case in [*NOTED.values(), *(entry[0] for entry in FAULTY.values())]]
    assert [rule.__name__ for rule in RULES if not any(any(rule(context)) for context in contexts)] == []


def test_a_flag_that_an_unknown_vllm_may_have_is_only_a_warning():
    case = Case("off", flags="--turbo 80", software=Software(unknown_version="0.37.0"))
    assert list(objections(case)) == ["warning vLLM", "warning --turbo"]
