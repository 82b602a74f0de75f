"""Did the engine come up the way that it was planned?"""

from dataclasses import asdict

from draftlane.cluster.status import EngineSetup, LaneStatus
from draftlane.tuning.selftest.result import Check, Result, failed, passed, skipped


def start(seconds: float, plain_seconds: float | None) -> Result:
    """`plain_seconds` is None where there is no drafter, and so only one server."""
    if plain_seconds is None:
        return passed(f"Ready in {seconds:.0f} s, any download included.", seconds=round(seconds, 1))
    return passed(
        f"Ready in {seconds:.0f} s with the drafter, and {plain_seconds:.0f} s without, downloads included.",
        seconds=round(seconds, 1),
        plain_seconds=round(plain_seconds, 1),
    )


def of_lane(lane: LaneStatus, planned_runner: str | None = None) -> dict[Check, Result]:
    setup = lane.workers[0].setup
    if setup is None:
        unknown = skipped("This engine does not say.")
        return dict.fromkeys((Check.RUNNER, Check.SCHEDULER, Check.BACKENDS, Check.GRAPHS), unknown)
    return {
        Check.RUNNER: runner(setup, planned_runner),
        Check.SCHEDULER: scheduler(setup, lane),
        Check.BACKENDS: backends(setup),
        Check.GRAPHS: graphs(setup),
    }


def runner(setup: EngineSetup, planned: str | None) -> Result:
    if planned not in (None, setup.runner):
        return failed(f"vLLM chose Model Runner {setup.runner}, and the launch was checked for {planned}.")
    return passed(f"Model Runner {setup.runner}.", **asdict(setup))


def scheduler(setup: EngineSetup, lane: LaneStatus) -> Result:
    timing = "Asynchronous" if setup.is_asynchronous else "Synchronous"
    governor = lane.workers[0].governor
    if lane.method is None:
        return passed(f"{timing}, with no drafter.")
    if governor is None:
        return failed(f"{timing}, and the governor does not report, so the depth will not follow the load.")
    return passed(f"{timing}, and the depth is {governor.mode}. {governor.reason}", mode=governor.mode)


def backends(setup: EngineSetup) -> Result:
    text = f"The target uses {' and '.join(setup.attention)}"
    if setup.drafter_attention:
        text += f", and the drafter {' and '.join(setup.drafter_attention)}"
    if "ROCM_ATTN" in setup.attention and set(setup.drafter_attention) - {"ROCM_ATTN"}:
        text += ", which costs the target its native kernel"
    return passed(f"{text}.")


def graphs(setup: EngineSetup) -> Result:
    if setup.planned_graph_mode == "NONE":
        return skipped("The engine runs eagerly, as on a CPU or under --enforce-eager.")
    if setup.graph_mode == "NONE" or ("FULL" in setup.graph_mode and not setup.graphs):
        return failed(f"No graph was captured, though the mode was to be {setup.planned_graph_mode}.")
    text = f"{setup.graphs} graphs, in mode {setup.graph_mode}."
    if setup.graph_mode != setup.planned_graph_mode:
        text += f" An attention backend ruled out {setup.planned_graph_mode}."
    return passed(text)
