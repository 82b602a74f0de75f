"""`draftlane status`"""

import argparse
import json
from typing import Any

from draftlane.cli import remote

_COLUMNS = ("worker", "engine", "running", "waiting", "KV", "tokens", "per step", "depth", "mode")
_POSITIONS_SHOWN = 12


def add_arguments(parser: argparse.ArgumentParser) -> None:
    remote.add_arguments(parser)


def run(args: argparse.Namespace, vllm_flags: list[str]) -> int:
    status = remote.call(args, "GET", "/draftlane/status")
    if args.json:
        print(json.dumps(status, indent=2))
    else:
        sections = [*map(_lane, status["lanes"]), *map(_prefill, status["prefill_workers"])]
        print("\n\n".join(sections) or "The frontend is up, but no worker is ready.")
    return 0 if status["ready"] else 1


def _lane(lane: dict[str, Any]) -> str:
    drafter = " ".join(filter(None, (lane["method"], lane["drafter"]))) or "no drafter"
    lines = [
        f"{lane['model']}, lane {lane['lane']}: {drafter}, context {lane['context_length']}",
        remote.table([_COLUMNS, *map(_worker, lane["workers"])], indent="  "),
    ]
    if (tally := lane["speculation"])["drafted"]:
        shares = [f"{share:.0%}" for share in tally["per_position"] if share]
        shown = " ".join(shares[:_POSITIONS_SHOWN]) + " ..." * (len(shares) > _POSITIONS_SHOWN)
        lines.append(
            f"  Accepted {tally['accepted']} of {tally['drafted']} draft tokens. By position: {shown or '-'}"
        )
    notes = sorted({worker["governor"]["reason"] for worker in lane["workers"] if worker["governor"]})
    if lane["routed"]:
        notes.append(
            "Routed here: " + ", ".join(f"{count} {reason}" for reason, count in lane["routed"].items())
        )
    if lane["weight"] is not None:
        notes.append(f"Policy gives it {100 * lane['weight']:g}% of requests.")
    if lane["role"] == "decode":
        alone = (
            "none, so it prefills for itself" if lane["ready"] else "none, and it cannot serve without one"
        )
        notes.append(f"Prefill workers: {len(lane['prefill_workers']) or alone}.")
    if lane["alert"]:
        notes.append(f"ALERT: {lane['alert']}")
    return "\n".join(lines + [f"  {note}" for note in notes])


def _prefill(worker: dict[str, Any]) -> str:
    lines = [
        f"{worker['model']}, prefill worker {worker['id']}: {worker['prompt_tokens']} prompt tokens, "
        f"KV {worker['kv_usage']:.0%}, paired with {', '.join(worker['lanes']) or 'no lane'}"
    ]
    lines += [f"  Not with {lane}. {'; '.join(fields)}" for lane, fields in worker["unpaired"].items()]
    return "\n".join(lines)


def _worker(worker: dict[str, Any]) -> tuple[object, ...]:
    governor, tally = worker["governor"], worker["speculation"]
    return (
        *(worker["id"], worker["engine"], worker["running"], worker["waiting"]),
        f"{worker['kv_usage']:.0%}",
        worker["generated_tokens"],
        f"{tally['mean_accepted_length']:.2f}" if tally["steps"] else None,
        f"{governor['depth']:.3g} of {governor['ceiling']}" if governor else None,
        "WITHDRAWN" if worker["withdrawn"] else governor["mode"] if governor else None,
    )
