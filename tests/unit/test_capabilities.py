"""Which release of vLLM a launch is planned for."""

import json

import pytest

from draftlane.engines.vllm.backend import VllmBackend
from draftlane.engines.vllm.command_line.speculative_config import to_vllm_config
from draftlane.engines.vllm.plan import capabilities
from draftlane.errors import UsageError
from draftlane.planning.args import EngineArgs
from draftlane.planning.hardware import Hardware
from tests.support.checkpoints import write_pair


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Puts a distribution's metadata in front of the real one."""

    def write(version):
        if version is None:
            monkeypatch.setattr(capabilities.metadata, "distributions", lambda name: ())
            return
        folder = tmp_path / "site" / "vllm-0.dist-info"
        folder.mkdir(parents=True)
        (folder / "METADATA").write_text(f"Name: vllm\nVersion: {version}\n")
        monkeypatch.syspath_prepend(folder.parent)

    capabilities.installed_build.cache_clear()
    yield write
    capabilities.installed_build.cache_clear()


@pytest.mark.parametrize(
    ("installed", "selected", "hardware", "planned"),
    [
        (None, "", "cpu", "0.32"),
        (None, "", "cuda", "0.36"),
        (None, "", "mi355x", "0.36"),
        (None, "0.35", "cuda", "0.35"),
        ("0.35.0", "", "cuda", "0.35"),
        ("0.35.0+rocm723", "", "mi300x", "0.35"),
        ("0.32.0+cpu", "", "cpu", "0.32"),
        ("0.32.0+cpu", "", "mi300x", "0.36"),
        ("0.32.0+cpu", "0.35.0", "mi300x", "0.35"),
        ("0.35.1rc1.dev7+g4cc0dd4cb", "", "cuda", "0.35"),
        ("0.34.0+cpu", "", "cpu", "0.32"),
        ("0.100.0", "", "cuda", "0.36"),
    ],
)
def test_the_release_that_is_planned_for(install, monkeypatch, installed, selected, hardware, planned):
    install(installed)
    monkeypatch.setenv("DRAFTLANE_VLLM_VERSION", selected)
    assert capabilities.planned_for(Hardware(hardware)).version == planned


@pytest.mark.parametrize(
    ("installed", "selected", "words"),
    [
        ("0.32.0", "", "installed vLLM is 0.32.0, .* 0.35 or later; run `bash dev/setup.sh`"),
        ("0.34.0+rocm723", "", "installed vLLM is 0.34.0"),
        (None, "0.32", "DRAFTLANE_VLLM_VERSION is 0.32, .* unset it"),
    ],
)
def test_a_gpu_is_refused_the_release_for_cpus(install, monkeypatch, installed, selected, words):
    install(installed)
    monkeypatch.setenv("DRAFTLANE_VLLM_VERSION", selected)
    with pytest.raises(UsageError, match=words):
        capabilities.planned_for(Hardware.CUDA)


def test_only_a_known_release_can_be_selected(monkeypatch):
    monkeypatch.setenv("DRAFTLANE_VLLM_VERSION", "0.33")
    with pytest.raises(UsageError, match=r"DRAFTLANE_VLLM_VERSION is '0.33'; use 0.32, 0.35 or 0.36"):
        capabilities.planned_for(Hardware.CUDA)


def test_a_plan_for_one_release_does_not_start_on_another(install, monkeypatch):
    install("0.35.0")
    monkeypatch.setenv("DRAFTLANE_VLLM_VERSION", "0.32")
    with pytest.raises(UsageError, match=r"is 0.32, and the installed vLLM is 0.35.0"):
        capabilities.require_selected()


@pytest.mark.parametrize("skip_check", [False, True])
@pytest.mark.parametrize(("version", "warnings"), [("0.35.2", 0), ("0.36.0", 0), ("0.37.0", 1), ("1.0.0", 1)])
def test_an_unknown_release_gets_one_warning(install, tmp_path, version, warnings, skip_check):
    install(version)
    args = EngineArgs(write_pair("ngram", tmp_path).target, hardware=Hardware.CUDA, skip_check=skip_check)
    findings = VllmBackend().check(args).findings
    assert [each.severity for each in findings if version in str(each)] == ["warning"] * warnings


def plan_for_a_gpu(folder, config, **more):
    target = write_pair("ngram", folder).target
    args = EngineArgs(target, speculative_config=json.dumps(config), hardware=Hardware.CUDA, **more)
    return to_vllm_config(VllmBackend().plan(args).speculation)


UNHEARD_OF = [
    {"method": "Hydra", "model": "acme/heads"},
    {"method": "suffix", "corpus_shards": [1, 2]},
    {"method": "suffix", "rejection_sample_method": "tree"},
]


@pytest.mark.parametrize("config", UNHEARD_OF)
@pytest.mark.parametrize(("version", "skip_check"), [("0.37.0", False), ("0.36.1", False), ("0.36.0", True)])
def test_what_only_the_installed_vllm_may_know_reaches_it(install, tmp_path, config, version, skip_check):
    install(version)
    config = config | {"num_speculative_tokens": 3}
    no_shared_memory = {"suffix_decoding_max_cached_requests": 0} if config["method"] == "suffix" else {}
    assert plan_for_a_gpu(tmp_path, config, skip_check=skip_check) == config | no_shared_memory


@pytest.mark.parametrize("config", UNHEARD_OF)
def test_a_known_release_is_known_to_lack_it(install, tmp_path, config):
    install("0.36.0+cu130")
    with pytest.raises(UsageError, match=r"hydra|corpus_shards|tree"):
        plan_for_a_gpu(tmp_path, config)


def test_a_plugin_may_add_a_method(install, tmp_path):
    install("0.36.0")
    plugin = tmp_path / "site" / "hydra-1.dist-info"
    plugin.mkdir()
    (plugin / "METADATA").write_text("Name: hydra\nVersion: 1\n")
    (plugin / "entry_points.txt").write_text("[vllm.general_plugins]\nhydra = hydra:register\n")
    assert plan_for_a_gpu(tmp_path, UNHEARD_OF[0])["method"] == "Hydra"


@pytest.mark.parametrize(("method", "depth"), [("single_forward", 7), ("double_forward", 15)])
def test_a_method_inside_the_target_gets_vllms_own_depth(tmp_path, method, depth):
    config = plan_for_a_gpu(tmp_path, {"method": method})
    assert (config["method"], config["num_speculative_tokens"], "model" in config) == (method, depth, False)
