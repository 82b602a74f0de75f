"""Runs the release, and writes down in `data/` what it does. It takes a few minutes, and starts real vLLM.

python -m tests.release.record [commands] [cluster] [gpus] [engine]
"""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from tests.release import DATA, launches, observe, shape, unpack
from tests.support.checkpoints import targets
from tests.support.processes import SMALL_MODEL, serve

# No GPU is needed to name a lane from what its engine reports.
_GPU_LANES = """
import json, sys
from draftlane.speculation.hardware import Hardware
from draftlane.speculation.kv_format import Connector, describe_kv
from draftlane.speculation.methods import Method, Speculation
from draftlane.worker.card import Card, Offer
from draftlane.worker.engine import EngineInfo
from draftlane.worker.plan import Plan
launches, whole = json.loads(sys.argv[1])
for name, launch in launches.items():
    model, hardware = launch["model"], Hardware(launch.get("hardware", "cuda"))
    drafter = Speculation(Method(launch["method"]), launch.get("drafter"), 7, 2, launch.get("options", {}))
    plan = Plan(model, hardware, drafter, "", tool_call_parser=launch.get("tool_call_parser"))
    block, context = launch.get("block_size", 16), launch.get("context", whole)
    facts = {"connector": Connector.NIXL, "model": model, "context_length": whole, "block_size": block}
    kv = launch.get("kv") and describe_kv(hardware, drafter, **facts, **launch["kv"])
    engine = EngineInfo(None, context, block, 1, 1, "None torch.bfloat16 None", kv=kv)
    print(Card(plan, Offer(name), engine).lane().address)
"""


def write(name, value):
    if name.endswith(".json"):
        text = json.dumps(value, indent=1, sort_keys=True)
    else:  # A path goes without saying where a longer one follows from it.
        implied = {line[: mark.start()] for line in value for mark in re.finditer(r"\.|\[|: ", line)}
        text = "\n".join(sorted(value - implied))
    (DATA / name).write_text(text + "\n")


def commands(folder):
    write("flags.txt", observe.flags())
    write("check.txt", observe.check_fields(folder))
    write("tune.txt", observe.tune(folder))
    shutil.copy(folder / "sweep.csv", DATA)
    write("report.json", observe.report(DATA / "sweep.csv", folder))


def cluster(_):
    with observe.fleet() as fleet:
        observe.output_of("policy", *launches.POLICY, "--url", fleet.front.url)
        write("policy.json", observe.stored_policy(fleet))
        write("lanes.txt", observe.lane_names(fleet.front))
        write("metrics.txt", observe.metrics(fleet.front))
        write("api.txt", observe.api(fleet.front))


def gpus(_):
    given = json.dumps([launches.ON_GPUS, launches.GPU_CONTEXT])
    printed = subprocess.check_output([sys.executable, "-c", _GPU_LANES, given], text=True)
    write("gpu_lanes.txt", set(printed.split()))


def engine(folder):
    with serve(SMALL_MODEL, *launches.VLLM) as server:
        write("vllm_lanes.txt", observe.lane_names(server))
    os.chdir(folder)
    printed = observe.output_of("train", targets.llama(folder), *launches.TRAINING, "-o", "drafter")
    write("train.txt", shape(json.loads(printed)))
    (DATA / "drafter").mkdir(exist_ok=True)
    for name in ("training.json", "sweep.csv"):
        text = (folder / "drafter" / name).read_text()
        (DATA / "drafter" / name).write_text(text.replace(str(folder), "FOLDER").replace(str(DATA), "DATA"))


def main(*parts):
    with TemporaryDirectory() as folder:
        os.environ["PYTHONPATH"] = unpack(folder)
        for part in (commands, cluster, gpus, engine):
            if not parts or part.__name__ in parts:
                part(Path(folder))


if __name__ == "__main__":
    main(*sys.argv[1:])
