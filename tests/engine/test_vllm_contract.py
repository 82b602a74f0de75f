"""Every name of vLLM's that the governor relies on, checked in the source of two releases.

One is the installed release. The other is the next that we mean to support, of which only the source is
needed: pip fetches its wheel once, into the user's cache.
"""

import ast
import os
import subprocess
import sys
import zipfile
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import pytest

from draftlane.engines.vllm.traits import LOOKUP_METHODS

NEXT_RELEASE = "0.35.0"
SCHEDULER = "v1/core/sched/scheduler.py"
ASYNC_SCHEDULER = "v1/core/sched/async_scheduler.py"
OUTPUT = "v1/core/sched/output.py"

MEMBERS = {
    (SCHEDULER, "Scheduler"): """add_request schedule update_from_output update_draft_token_ids shutdown
        _update_after_schedule _free_request vllm_config parallel_config requests running num_spec_tokens
        max_num_running_reqs dynamic_sd_lookup""",
    (ASYNC_SCHEDULER, "AsyncScheduler"): "_update_after_schedule",
    (OUTPUT, "SchedulerOutput"): """num_spec_tokens_to_schedule num_scheduled_tokens scheduled_new_reqs
        total_num_scheduled_tokens scheduled_spec_decode_tokens scheduled_cached_reqs""",
    (OUTPUT, "NewRequestData"): "req_id num_computed_tokens",
    (OUTPUT, "CachedRequestData"): "num_computed_tokens",
    ("v1/outputs.py", "ModelRunnerOutput"): "req_ids sampled_token_ids",
    ("v1/outputs.py", "DraftTokenIds"): "req_ids draft_token_ids",
    ("v1/request.py", "Request"): """request_id sampling_params max_tokens spec_token_ids num_output_tokens
        spec_decode_metrics""",
    ("v1/metrics/stats.py", "RequestSpecDecodeMetrics"): "histogram num_draft_tokens",
    ("v1/engine/__init__.py", "EngineCoreOutput"): "request_id spec_decode_metrics",
    ("v1/engine/__init__.py", "EngineCoreOutputs"): "outputs",
    ("usage/usage_lib.py", "UsageContext"): "OPENAI_API_SERVER",
    ("outputs.py", "CompletionOutput"): "spec_decode_metrics",
    ("sampling_params.py", "SamplingParams"): "extra_args stop",
    ("engine/arg_utils.py", "EngineArgs"): """speculative_config scheduler_cls enforce_eager
        per_request_spec_decode_metrics data_parallel_size max_num_seqs""",
    ("config/vllm.py", "VllmConfig"): "scheduler_config speculative_config compilation_config",
    ("config/scheduler.py", "SchedulerConfig"): "async_scheduling get_scheduler_cls",
    ("config/parallel.py", "ParallelConfig"): "pipeline_parallel_size",
    ("config/compilation.py", "CompilationConfig"): "cudagraph_mode",
    ("config/compilation.py", "CUDAGraphMode"): "has_full_cudagraphs",
    ("config/speculative.py", "SpeculativeConfig"): """method enable_adaptive_verification prompt_lookup_min
        prompt_lookup_max num_speculative_tokens_per_batch_size""",
}

# What we rely on: (file, class, fragments that its source holds, in this order)
BEHAVIOUR = {
    "the depth is planned before the hook that overrides it": (
        SCHEDULER,
        "Scheduler",
        ["num_spec_tokens_to_schedule=num_spec", "self._update_after_schedule(scheduler_output)"],
    ),
    "a table turns padding off, and sets the planned depth": (
        SCHEDULER,
        "Scheduler",
        ["self.dynamic_sd_lookup is None", "self.dynamic_sd_lookup[len(num_scheduled_tokens)]"],
    ),
    "requests are given placeholders, as many as the depth": (
        ASYNC_SCHEDULER,
        "AsyncScheduler",
        [
            "spec_token_placeholders = [-1] * scheduler_output.num_spec_tokens_to_schedule",
            "request.spec_token_ids = ",
        ],
    ),
    "the core calls scheduler_cls with keywords, and then hands it the drafts": (
        "v1/engine/core.py",
        "EngineCore",
        ["get_scheduler_cls()", "Scheduler(vllm_config=vllm_config", "scheduler.update_draft_token_ids("],
    ),
    "metrics on any output are kept for the last one": (
        "v1/engine/output_processor.py",
        "OutputProcessor",
        ["req_state.spec_decode_metrics = engine_core_output.spec_decode_metrics"],
    ),
    "Model Runner V2 passes the depth on": (
        "v1/worker/gpu/model_runner.py",
        "GPUModelRunner",
        ["scheduler_output.num_spec_tokens_to_schedule", "speculator.propose("],
    ),
    "graphs are captured for the depths in the table": (
        "config/vllm.py",
        "VllmConfig",
        ["build_dynamic_sd_schedule_lookup(", "enumerate(dense_schedule"],
    ),
}


def wheel_of(version):
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "draftlane", "wheels")
    if not any(folder.glob(f"vllm-{version}-*.whl")):
        command = ["download", "--quiet", "--no-deps", "--only-binary=:all:", "--dest", str(folder)]
        subprocess.run([sys.executable, "-m", "pip", *command, f"vllm=={version}"], check=True, timeout=900)
    return next(folder.glob(f"vllm-{version}-*.whl"))


@pytest.fixture(scope="module", params=["installed", NEXT_RELEASE])
def package(request):
    if request.param == "installed":
        yield Path(find_spec("vllm").origin).parent
    else:
        with zipfile.ZipFile(wheel_of(request.param)) as wheel:
            yield zipfile.Path(wheel, "vllm/")


@cache
def parse(source):
    return ast.parse(source)


def class_in(package, file, name):
    module = parse((package / file).read_text(encoding="utf-8"))
    return next(node for node in module.body if isinstance(node, ast.ClassDef) and node.name == name)


def members_of(cls):
    """Its methods, its fields, and what it assigns to `self`."""
    names = {node.name for node in cls.body if isinstance(node, ast.FunctionDef)}
    names |= {node.target.id for node in cls.body if isinstance(node, ast.AnnAssign)}
    names |= {ast.unparse(node.targets[0]) for node in cls.body if isinstance(node, ast.Assign)}
    stores = (node for node in ast.walk(cls) if isinstance(node, ast.Attribute))
    return names | {n.attr for n in stores if isinstance(n.ctx, ast.Store) and ast.unparse(n.value) == "self"}


@pytest.mark.parametrize(("file", "name"), MEMBERS)
def test_the_members_that_we_use_exist(package, file, name):
    assert set(MEMBERS[file, name].split()) <= members_of(class_in(package, file, name))


@pytest.mark.parametrize("claim", BEHAVIOUR)
def test_the_behaviour_that_we_rely_on(package, claim):
    file, name, fragments = BEHAVIOUR[claim]
    rest = ast.unparse(class_in(package, file, name))
    for fragment in fragments:
        _, found, rest = rest.partition(fragment)
        assert found, fragment


def test_our_overrides_take_the_arguments_that_vllm_passes(package):
    theirs = {node.name: node for node in class_in(package, SCHEDULER, "Scheduler").body if is_method(node)}
    ours = governed_scheduler()
    for method in filter(is_method, ours.body):
        if method.name in theirs and not (method.args.vararg or method.args.kwarg):
            assert len(method.args.args) == len(theirs[method.name].args.args), method.name


def test_our_own_members_shadow_none_of_vllms(package):
    theirs = members_of(class_in(package, SCHEDULER, "Scheduler"))
    meant = {"__init__", *MEMBERS[SCHEDULER, "Scheduler"].split()}
    assert members_of(governed_scheduler()) & theirs <= meant


def test_methods_go_by_the_names_that_we_know(package):
    module = parse((package / "config/speculative.py").read_text(encoding="utf-8"))
    strings = {node.value for node in ast.walk(module) if isinstance(node, ast.Constant)}
    assert set(LOOKUP_METHODS) <= strings


def test_the_switch_between_runners_exists_for_as_long_as_there_are_two(package):
    switch = "use_v2_model_runner" in members_of(class_in(package, "config/vllm.py", "VllmConfig"))
    assert switch == has_old_runner(package)


def has_old_runner(package):
    return (package / "v1/worker/gpu_model_runner.py").exists()


def is_method(node):
    return isinstance(node, ast.FunctionDef)


def governed_scheduler():
    folder = Path(find_spec("draftlane.engines.vllm").origin).parent
    return class_in(folder, "scheduler.py", "GovernedScheduler")
