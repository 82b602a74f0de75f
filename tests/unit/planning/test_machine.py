"""Detection of devices and of the installed vLLM, on stand-ins for the drivers' files and for its source."""

import sys
from pathlib import Path

import pytest

from draftlane.engines.vllm.plan.installed import find_software
from draftlane.planning.devices import amd_devices, find_devices, nvidia_devices
from draftlane.planning.hardware import GIB, Devices, Hardware


@pytest.fixture(autouse=True)
def all_devices_visible(monkeypatch):
    for vendor in ("ROCR", "HIP", "CUDA"):
        monkeypatch.delenv(f"{vendor}_VISIBLE_DEVICES", raising=False)


def topology(root: Path, *versions: int) -> Path:
    for index, version in enumerate(versions):
        bank = root / str(index) / "mem_banks" / "0"
        bank.mkdir(parents=True)
        (bank / "properties").write_text(f"heap_type 1\nsize_in_bytes {192 * GIB}\n")
        (root / str(index) / "properties").write_text(f"simd_count 1216\ngfx_target_version {version}\n")
    return root


@pytest.mark.parametrize(("version", "hardware"), [(90402, Hardware.MI300X), (90500, Hardware.MI355X)])
def test_amd_gpus_are_counted_without_the_cpu_node(tmp_path, version, hardware):
    assert amd_devices(topology(tmp_path, 0, version, version)) == Devices(hardware, 2, 192 * GIB)


def test_only_visible_gpus_count(tmp_path, monkeypatch):
    nodes = topology(tmp_path, 90402, 90402, 90402)
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "0,2")
    assert amd_devices(nodes).count == 2
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "")
    assert amd_devices(nodes) is None


@pytest.mark.parametrize(
    ("script", "devices"),
    [
        ("echo 81920; echo 81920", Devices(Hardware.CUDA, 2, 80 * GIB)),
        ("echo 24576; echo 81920", Devices(Hardware.CUDA, 2, 80 * GIB, may_have_less=True)),
        ("echo '[N/A]'", Devices(Hardware.CUDA, 1, None)),
        ("echo 'could not communicate with the driver'; exit 9", None),
    ],
)
def test_nvidia_gpus(tmp_path, monkeypatch, script, devices):
    tool = tmp_path / "nvidia-smi"
    tool.write_text(f"#!/bin/sh\n{script}\n")
    tool.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert nvidia_devices() == devices


RAPHAEL, PHOENIX, STRIX_HALO, RADEON, INSTINCT = 100306, 110003, 110501, 110000, 90402


@pytest.mark.parametrize(
    ("amd", "has_nvidia", "hardware", "count"),
    [
        ([RAPHAEL], True, Hardware.CUDA, 1),
        ([STRIX_HALO], True, Hardware.CUDA, 1),
        ([90012, RADEON], True, Hardware.CUDA, 1),
        ([PHOENIX], False, Hardware.CPU, None),
        ([STRIX_HALO], False, Hardware.MI300X, 1),
        ([RAPHAEL, RADEON], False, Hardware.MI300X, 1),
        ([STRIX_HALO, RADEON], False, Hardware.MI300X, 1),
        ([RAPHAEL, 90500, 90500], False, Hardware.MI355X, 2),
        ([INSTINCT], True, Hardware.MI300X, 1),
    ],
)
def test_a_processors_own_gpu_yields_to_a_card(tmp_path, monkeypatch, amd, has_nvidia, hardware, count):
    monkeypatch.setattr("draftlane.planning.devices._KFD_NODES", topology(tmp_path, 0, *amd))
    monkeypatch.setattr("draftlane.planning.devices._vllm_is_a_cpu_build", lambda: False)
    monkeypatch.setattr("draftlane.planning.devices.query_nvidia", lambda _: ["24576"] if has_nvidia else [])
    assert (find_devices().hardware, find_devices().count) == (hardware, count)
    assert find_devices(Hardware.CUDA).are_local == has_nvidia


SOURCES = {
    "__init__.py": "raise ImportError('vLLM must not be imported')",
    "model_executor/models/registry.py": "MODELS = {\n"
    + "".join(f'    "{name}": (\n"{name.lower()}", "{name}"),\n' for name in ("Able", "Heir", "Old", "Odd"))
    + "}",
    "model_executor/models/able.py": "class Able(nn.Module, SupportsEagle3): ...",
    "model_executor/models/heir.py": "from .able import Able\nclass Heir(Able): ...",
    "model_executor/models/old.py": "from .interfaces import HasPP\nclass Old(nn.Module, HasPP): ...",
    "model_executor/models/odd.py": "class Odd(make_base()): ...",
}


@pytest.mark.parametrize(
    ("name", "without_aux_layers"), [("Able", False), ("Heir", False), ("Old", True), ("Odd", False)]
)
def test_vllms_source_is_read_and_doubt_refuses_nothing(tmp_path, monkeypatch, name, without_aux_layers):
    for file, source in SOURCES.items():
        (tmp_path / "vllm" / file).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "vllm" / file).write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "vllm", raising=False)
    software = find_software(name, Hardware.CPU)
    assert software.architectures == {"Able", "Heir", "Old", "Odd"}
    assert (name in software.without_aux_layers) == without_aux_layers
