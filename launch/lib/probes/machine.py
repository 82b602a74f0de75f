"""This machine's hardware, as the worker will see it."""

import os
import shlex
import sys
from importlib.util import find_spec
from pathlib import Path

from probes.basics import fail

_USUAL_GPUS = 8
"""For a dry run, or a simulation, of hardware that this machine does not have."""


def hardware(named: str = "") -> None:
    """Prints the kind of hardware: the named one if it exists, else what the worker would detect."""
    _find_draftlane()
    from draftlane.planning.devices import detect
    from draftlane.planning.hardware import Hardware

    if named and named not in tuple(Hardware):
        fail(f"--hardware is '{named}'; use one of {', '.join(Hardware)}", status=2)
    print(named or detect())


def gpus(kind: str) -> None:
    """Prints the visible GPUs, as HIP_VISIBLE_DEVICES or CUDA_VISIBLE_DEVICES would list them."""
    _find_draftlane()
    from draftlane.planning.devices import find_devices
    from draftlane.planning.hardware import Hardware

    chosen = os.environ.get("HIP_VISIBLE_DEVICES") if Hardware(kind).is_rocm else None
    count = find_devices(Hardware(kind)).count or _USUAL_GPUS
    print(chosen or os.environ.get("CUDA_VISIBLE_DEVICES") or ",".join(map(str, range(count))))


def cores() -> None:
    """Prints how many this process may use. Two threads of one core count once."""
    siblings = [
        Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        for cpu in os.sched_getaffinity(0)
    ]
    print(len({path.read_text() if path.exists() else path for path in siblings}))


def profile(kind: str, model: str) -> None:
    """Prints the variables of the hardware's profile, with the operator's value where there is one."""
    _find_draftlane()
    from draftlane.engines.vllm.hardware_env import default_env
    from draftlane.planning import recipes
    from draftlane.planning.hardware import Hardware

    for name, value in default_env(Hardware(kind), recipes.find(model)).items():
        print(f"{name}={shlex.quote(os.environ.get(name, value))}")


def _find_draftlane() -> None:
    sys.path.insert(0, str(Path(__file__).resolve().parents[3] / "components"))
    if find_spec("psutil") is None:
        from unittest.mock import Mock

        sys.modules["psutil"] = Mock()  # not installed yet, and detection uses it only to size the memory
