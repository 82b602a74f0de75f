"""Which GPUs or cores each worker gets."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from draftlane.engines.vllm.plan import parallelism
from draftlane.errors import UsageError
from draftlane.launcher.options import Options
from draftlane.planning.devices import find_devices
from draftlane.planning.hardware import Hardware

_USUAL_GPUS = 8
"""For a dry run, or a simulation, of hardware that this machine does not have."""
_HALF_A_GPU = ("--gpu-memory-utilization", "0.42")
_PARALLELISM = ("--tensor-parallel-size", "--pipeline-parallel-size", "--data-parallel-size")


@dataclass(frozen=True)
class Share:
    """The variables and flags that keep a worker to its devices. With none, it has the whole machine."""

    variables: Mapping[str, str] = field(default_factory=dict)
    flags: Sequence[str] = ()
    shared_gpu: str | None = None


def whole(options: Options) -> Share:
    if not options.gpus:
        return Share()
    _refuse_more_than(len(options.gpus), options, f"--gpus lists {len(options.gpus)}")
    return _on_gpus(options.gpus, options)


def halves(options: Options) -> tuple[Share, Share]:
    if options.hardware is Hardware.CPU:
        threads = os.environ.get("OMP_NUM_THREADS") or str(max(1, _cores() // 2))
        share = Share({"OMP_NUM_THREADS": threads})
        return share, share
    gpus = options.gpus or _visible_gpus(options.hardware)
    if len(gpus) == 1:
        _refuse_more_than(1, options, "the two workers share one")
        share = _on_half_of(gpus[0], options)
        return share, share
    if len(options.gpus) % 2:
        raise UsageError(f"--gpus {','.join(gpus)} is for two workers; list an even number")
    half = len(gpus) // 2
    _refuse_more_than(half, options, f"each of the two workers has {half} of the {len(gpus)}")
    return _on_gpus(gpus[:half], options), _on_gpus(gpus[half : 2 * half], options)


def _refuse_more_than(gpus: int, options: Options, reason: str) -> None:
    sizes = parallelism.local_parallelism(options.flags)
    needed = math.prod(sizes.values())
    if needed > gpus:
        raise UsageError(
            f"{parallelism.describe(sizes)} takes {needed} GPUs for a worker, and {reason}; "
            "lower it, or list more with --gpus"
        )


def _on_gpus(gpus: Sequence[str], options: Options) -> Share:
    variables = {_visibility_variable(options.hardware): ",".join(gpus)}
    spans_them = bool(options.gpus) and len(gpus) > 1 and not options.given(_PARALLELISM)
    if spans_them and not options.is_simulated:
        return Share(variables, ("--tensor-parallel-size", str(len(gpus))))
    return Share(variables)


def _on_half_of(gpu: str, options: Options) -> Share:
    is_sized = options.is_simulated or options.given(["--gpu-memory-utilization"])
    return Share({_visibility_variable(options.hardware): gpu}, () if is_sized else _HALF_A_GPU, gpu)


def _visibility_variable(hardware: Hardware) -> str:
    return "HIP_VISIBLE_DEVICES" if hardware.is_rocm else "CUDA_VISIBLE_DEVICES"


def _visible_gpus(hardware: Hardware) -> list[str]:
    listed = os.environ.get(_visibility_variable(hardware)) or os.environ.get("CUDA_VISIBLE_DEVICES")
    if listed:
        return listed.removesuffix(",").split(",")
    return [str(gpu) for gpu in range(find_devices(hardware).count or _USUAL_GPUS)]


def _cores() -> int:
    """How many this process may use. Two threads of one core count once."""
    cpus = os.sched_getaffinity(0)
    siblings = [Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list") for cpu in cpus]
    return len({path.read_text() if path.exists() else path for path in siblings})
