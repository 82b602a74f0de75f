"""What this machine has, asked of the drivers and read from the installed packages. Nothing is imported."""

import os
import platform
import re
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path

import psutil

from draftlane.engines.vllm.plan.capabilities import installed_build
from draftlane.planning.devices import find_devices, find_gpus, query_nvidia
from draftlane.planning.hardware import MIB, Hardware


@dataclass(frozen=True, kw_only=True)
class Machine:
    hardware: Hardware
    is_present: bool = True
    """False where `--hardware` names what this machine lacks."""
    chip: str
    count: int | None = None
    memory_bytes: int | None = None
    free_bytes: int | None = None
    """On the device that has the most free."""
    compute_capability: float | None = None
    driver: str | None = None
    can_open_device: bool = True
    has_forward_compatibility: bool = False
    """NVIDIA's libraries that let a newer CUDA run on an older driver are in use."""
    unused_gpu: Hardware | None = None
    """A GPU is here, and yet the CPU was detected as the hardware."""
    vllm: str | None = None
    torch_cuda: str | None = None
    torch_hip: str | None = None
    """The CUDA and the ROCm that torch was built for."""
    python: str = platform.python_version()


def describe_machine(requested: Hardware | None) -> Machine:
    devices, build = find_devices(requested), installed_build()
    common = Machine(
        hardware=devices.hardware,
        is_present=devices.are_local,
        chip=devices.hardware,
        count=devices.count,
        memory_bytes=devices.memory,
        vllm=build.version if build else None,
        torch_cuda=_torch_built_for("cuda"),
        torch_hip=_torch_built_for("hip"),
    )
    if devices.hardware is Hardware.CUDA:
        return _with_nvidia(common)
    if devices.hardware.is_rocm:
        return _with_amd(common)
    gpus = [] if requested else find_gpus()
    name = re.search(r"^model name\s*: (.+)", _read(Path("/proc/cpuinfo")), re.MULTILINE)
    return replace(
        common,
        chip=name[1] if name else platform.machine(),
        free_bytes=psutil.virtual_memory().available,
        unused_gpu=gpus[0].hardware if gpus else None,
    )


def _with_nvidia(machine: Machine) -> Machine:
    capabilities = [float(text) for text in query_nvidia("compute_cap") if re.fullmatch(r"\d+\.\d+", text)]
    free = [int(size) * MIB for size in query_nvidia("memory.free") if size.isdecimal()]
    compatibility = os.environ.get("VLLM_ENABLE_CUDA_COMPATIBILITY", "")
    return replace(
        machine,
        chip=", ".join(dict.fromkeys(query_nvidia("name"))) or machine.chip,
        free_bytes=max(free, default=None),
        compute_capability=max(capabilities, default=None),
        driver=next(iter(query_nvidia("driver_version")), None),
        has_forward_compatibility=compatibility.lower() in ("1", "true"),
    )


def _with_amd(machine: Machine) -> Machine:
    cards = [file.parent for file in Path("/sys/class/drm").glob("card*/device/mem_info_vram_total")]
    names = dict.fromkeys(_read(card / "product_name") for card in cards)
    free = [_number(card / "mem_info_vram_total") - _number(card / "mem_info_vram_used") for card in cards]
    return replace(
        machine,
        chip=", ".join(name for name in names if name) or machine.chip,
        free_bytes=max(free, default=None),
        driver=_read(Path("/sys/module/amdgpu/version")) or f"of Linux {platform.release()}",
        can_open_device=os.access("/dev/kfd", os.R_OK | os.W_OK),
    )


def _torch_built_for(runtime: str) -> str | None:
    spec = find_spec("torch")
    source = _read(Path(spec.origin).with_name("version.py")) if spec and spec.origin else ""
    version = re.search(rf"^{runtime}\b.*= '(.+)'", source, re.MULTILINE)
    return version[1] if version else None


def _number(file: Path) -> int:
    return int(_read(file) or 0)


def _read(file: Path) -> str:
    try:
        return file.read_text("utf-8").strip()
    except OSError:
        return ""
