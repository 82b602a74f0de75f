"""`draftlane status`"""

import argparse
import asyncio
import json
import re
from dataclasses import astuple

from draftlane.cli import remote
from draftlane.cli.table import table
from draftlane.client import STATUS_PATH
from draftlane.cluster.status import (
    GovernorStatus,
    LaneStatus,
    PrefillWorkerStatus,
    Status,
    WindowStatus,
    WorkerStatus,
)
from draftlane.planning.flags import Flags
from draftlane.tuning.progress import duration

_LOAD_COLUMNS = ("running", "waiting", "KV")
_WINDOW_COLUMNS = ("tokens/s", "per step", "speedup")
_COLUMNS = ("worker", "host", "version", "engine", *_LOAD_COLUMNS, *_WINDOW_COLUMNS, "depth", "mode")
_POSITIONS_SHOWN = 12
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_SHARING = {
    "user": "kept apart for each key and end user (--share-memory user)",
    "key": "shared by the end users of a key (--share-memory key)",
    "all": "shared by all keys and end users (--share-memory all)",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--since",
        type=_seconds,
        metavar="TIME",
        help="give each lane's figures over this time, such as 15m or 1h, up to 24h; default: 10s",
    )
    remote.add_arguments(parser)


def _seconds(text: str) -> int:
    if not re.fullmatch(r"(\d{1,9}(\.\d+)?[smhd])+", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a length of time; write 90s, 15m, 1h or 1h30m")
    return round(sum(float(number) * _SECONDS[unit] for number, unit in re.findall(r"([\d.]+)(.)", text)))


def run(args: argparse.Namespace, vllm_flags: Flags) -> int:
    answer, status = asyncio.run(_fetch(args.url, args.api_key, args.since))
    if args.json:
        print(json.dumps(answer, indent=2))
    else:
        sections = [*map(_lane, status.lanes), *map(_prefill_worker, status.prefill_workers)]
        sections = sections or ["The frontend is up, but no worker is ready."]
        if status.teams:
            rows = [(team.name or "(no name)", *astuple(team)[1:]) for team in status.teams]
            sections.append(table([("team", "running", "waiting", "requests", "tokens", "refused"), *rows]))
        if status.share_memory:
            sections.append(f"The n-gram memory is {_SHARING[status.share_memory]}.")
        if status.components:
            sections.append(table([("component", "host", "version"), *map(astuple, status.components)]))
        print(*sections, *(f"ALERT: {alert}" for alert in status.alerts), sep="\n\n")
    return 0 if status.ready else 1


async def _fetch(url: str, api_key: str | None, since: int | None) -> tuple[object, Status]:
    """Also as it came, so that `--json` keeps the fields that a newer frontend has added."""
    async with remote.connect(url, api_key) as client:
        answer = await client.call("GET", STATUS_PATH if since is None else f"{STATUS_PATH}?since={since}")
        return answer, client.parse(answer, Status)


def _lane(lane: LaneStatus) -> str:
    drafting = lane.method or "no drafter"
    if lane.drafter:
        drafting += f" {lane.drafter}"
    title = f"{lane.model}, lane {lane.lane}: {drafting}, context {lane.context_length}"
    workers = "  No worker is reporting."
    if lane.workers:
        workers = table([_COLUMNS, *map(_worker, lane.workers)], indent="  ")
    headlines = [f"  {line}" for line in _headlines(lane)]
    return "\n".join([title, *headlines, workers, *(f"  {note}" for note in _notes(lane))])


def _headlines(lane: LaneStatus) -> list[str]:
    lines = []
    if lane.method and lane.speedup is not None:
        lines.append(f"Speedup: {lane.speedup:.2f}x the decode speed with {lane.speedup_baseline}.")
    elif lane.speedup_unknown and (lane.workers or lane.window):
        lines.append(f"Speedup: unknown. {lane.speedup_unknown}")
    if lane.window:
        lines.append(f"Over the last {duration(lane.window.seconds)}: {_speed(lane.window)}.")
    return lines


def _speed(window: WindowStatus) -> str:
    figures = [f"{window.tokens_per_second:,.0f} tokens/s"]
    if window.tokens_per_step is not None:
        figures.append(f"{window.tokens_per_step:.2f} tokens a step")
    if window.time_to_first_token_seconds is not None:
        figures.append(f"{1000 * window.time_to_first_token_seconds:,.0f} ms to the first token")
    if window.time_per_output_token_seconds is not None:
        figures.append(f"{1000 * window.time_per_output_token_seconds:,.1f} ms a token")
    return ", ".join(figures)


def _notes(lane: LaneStatus) -> list[str]:
    notes = []
    if lane.window and lane.window.per_position:
        notes.append(_acceptance(lane.window))
    if lane.workers:
        notes.append(_totals(lane))
    notes += sorted({worker.governor.reason for worker in lane.workers if worker.governor})
    if lane.routed:
        counts = ", ".join(f"{reason} {count}" for reason, count in lane.routed.items())
        notes.append(f"Requests routed here, by reason: {counts}.")
    if lane.weight is not None:
        notes.append(f"Policy gives it {100 * lane.weight:g}% of requests.")
    if lane.role == "decode":
        notes.append(f"Prefill workers: {_prefill_count(lane)}.")
    if lane.alert:
        notes.append(f"ALERT: {lane.alert}")
    return notes


def _acceptance(window: WindowStatus) -> str:
    shares = [f"{share:.0%}" for share in window.per_position if share > 0.005]
    if len(shares) > _POSITIONS_SHOWN:
        shares[_POSITIONS_SHOWN:] = ["..."]
    return f"Accepted by position, in the last {duration(window.seconds)}: {' '.join(shares) or '-'}"


def _totals(lane: LaneStatus) -> str:
    stats = lane.speculation
    totals = f"Since its workers started: {sum(worker.generated_tokens for worker in lane.workers)} tokens."
    if stats.drafted:
        totals += f" Accepted {stats.accepted} of {stats.drafted} draft tokens."
    return totals


def _prefill_count(lane: LaneStatus) -> str:
    if lane.prefill_workers:
        return str(len(lane.prefill_workers))
    if lane.ready:
        return "none, so it prefills for itself"
    return "none, and it cannot serve without one"


def _prefill_worker(worker: PrefillWorkerStatus) -> str:
    lines = [
        f"{worker.model}, prefill worker {worker.id}: {worker.prompt_tokens} prompt tokens, "
        f"KV {worker.kv_usage:.0%}, paired with {', '.join(worker.lanes) or 'no lane'}",
        f"  Runs {_engine(worker)} on {worker.host}, with Draftlane {worker.version}.",
    ]
    lines += [f"  Not with {lane}. {'; '.join(fields)}" for lane, fields in worker.unpaired.items()]
    return "\n".join(lines)


def _worker(worker: WorkerStatus) -> tuple[object, ...]:
    rate = per_step = speedup = depth = mode = None
    if worker.window:
        rate = f"{worker.window.tokens_per_second:,.0f}"
    if worker.window and worker.window.tokens_per_step is not None:
        per_step = f"{worker.window.tokens_per_step:.2f}"
    if worker.speedup is not None:
        speedup = f"{worker.speedup:.2f}x"
    if worker.governor:
        depth, mode = _depth(worker.governor), worker.governor.mode
    if worker.withdrawn:
        mode = "WITHDRAWN"
    load = (worker.running, worker.waiting, f"{worker.kv_usage:.0%}")
    return (
        worker.id,
        worker.host,
        worker.version,
        _engine(worker),
        *load,
        rate,
        per_step,
        speedup,
        depth,
        mode,
    )


def _depth(governor: GovernorStatus) -> str:
    if governor.mode == "per-request":
        return f"mean {governor.depth:.1f}, max {governor.ceiling}"
    return f"{round(governor.depth, 1):g} of {governor.ceiling}"


def _engine(worker: WorkerStatus | PrefillWorkerStatus) -> str:
    return f"{worker.engine} {worker.engine_version}" if worker.engine_version else worker.engine
