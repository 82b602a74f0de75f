"""What Draftlane takes for granted in vLLM, and no other test runs: asked of the imported package.

test_gpu_release.py runs this file on the release that GPUs get, too.
"""

import inspect
import pkgutil
from importlib import import_module
from importlib.util import find_spec
from unittest.mock import patch

import pytest

import draftlane.engines.vllm
from draftlane.engines.vllm.plan import capabilities
from draftlane.speculation.methods import Method
from tests.support.kv_sides import vllm_environment  # noqa: F401
from tests.support.scheduler_rig import BLOCK, rig  # noqa: F401

# ruff: noqa: F811 (the fixture `rig` is imported)
RELEASE = capabilities.installed()
MODULES = [
    each.name for each in pkgutil.walk_packages(draftlane.engines.vllm.__path__, "draftlane.engines.vllm.")
]
SUBCLASSES = (
    "core.scheduler:GovernedScheduler",
    "core.scheduler:GovernedAsyncScheduler",
    "ngram.scheduler:NgramScheduler",
    "ngram.scheduler:NgramAsyncScheduler",
    "ngram.worker:NgramWorker",
    "patches.moriio:MoRIIOConnector",
)
CALLS = {
    "vllm.v1.engine.async_llm:AsyncLLM.notify_kv_transfer_request_rejected": "request_id kv_transfer_params",
    "vllm.v1.engine.async_llm:AsyncLLM.abort": "request_id",
    "vllm.platforms.interface:Platform.get_device_capability": "",
}
"""Those that only a GPU or a fault leads to, with their positional arguments."""


def test_every_module_of_ours_imports():
    assert "draftlane.engines.vllm.patches.moriio" in MODULES
    for name in MODULES:
        import_module(name)


@pytest.mark.parametrize("name", SUBCLASSES)
def test_our_overrides_override_something_and_take_its_arguments(name):
    ours = pkgutil.resolve_name(f"draftlane.engines.vllm.{name}")
    theirs = next(base for base in ours.__mro__ if base.__module__.startswith("vllm."))
    for method in filter(inspect.isfunction, vars(ours).values()):
        if "super" in method.__code__.co_names and method.__name__ in method.__code__.co_names:
            assert hasattr(super(ours, ours), method.__name__), f"nothing calls {method.__name__}"
        if (overridden := getattr(theirs, method.__name__, None)) and method.__name__ != "__init__":
            parameters = inspect.signature(overridden).parameters.values()
            inspect.signature(method).bind(
                *(each for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD)
            )


@pytest.mark.parametrize("asynchronous", [False, True])
async def test_our_schedulers_overwrite_none_of_vllms_state(rig, asynchronous):
    from vllm.v1.core.sched.scheduler import Scheduler

    theirs, initialize = {}, Scheduler.__init__

    def note_state(scheduler, **arguments):
        initialize(scheduler, **arguments)
        theirs.update(vars(scheduler))

    with patch.object(Scheduler, "__init__", note_state):
        scheduler = (await rig(Method.EAGLE3, asynchronous)).scheduler
    assert "running" in theirs
    assert [name for name, value in theirs.items() if getattr(scheduler, name) is not value] == []
    assert [name for name in vars(scheduler).keys() - theirs.keys() if hasattr(Scheduler, name)] == []


@pytest.mark.parametrize("name", CALLS)
def test_rare_calls_take_the_arguments_that_we_pass(name):
    signature, passed = inspect.signature(pkgutil.resolve_name(name)), CALLS[name].split()
    if "self" in signature.parameters:
        passed.insert(0, "self")
    assert list(signature.bind(*passed).arguments) == passed


def test_the_record_of_this_release_is_of_the_imported_vllm():
    import vllm
    from vllm.config import VllmConfig

    assert vllm.__version__.startswith(f"{RELEASE.version}.")
    assert RELEASE.has_runner_v1 == bool(find_spec("vllm.v1.worker.gpu_model_runner"))
    assert RELEASE.has_runner_v1 == hasattr(VllmConfig, "use_v2_model_runner")


def test_the_record_names_the_drafter_classes_that_only_this_release_has():
    from vllm.model_executor.models import ModelRegistry

    of_some_release = {name for release in capabilities.RELEASES for name in release.drafter_classes}
    assert of_some_release & set(ModelRegistry.get_supported_archs()) == RELEASE.drafter_classes


async def test_the_record_says_whether_a_head_costs_a_block_of_each_cache_hit(rig):
    run = await rig(Method.EAGLE3)
    computed = []
    for name in ("first", "again"):
        run.add(name, 0, prompt=list(range(4 * BLOCK + 1)))
        computed.append(run.step().num_scheduled_tokens[name])
    assert computed == [4 * BLOCK + 1, 1 + BLOCK * RELEASE.drops_last_cached_block]
