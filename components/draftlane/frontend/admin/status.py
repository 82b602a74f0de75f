"""The answer to `draftlane status`."""

from dataclasses import asdict
from typing import Any

from draftlane.cluster.messages import Lane, PrefillReport, WorkerReport
from draftlane.frontend.directory import Directory
from draftlane.frontend.dispatch import RouteCounts
from draftlane.speculation.stats import SpecDecodeStats


def status(directory: Directory, routed: RouteCounts) -> dict[str, Any]:
    reports, lanes = directory.reports(), directory.known_lanes()
    prefill = sorted(directory.prefill_reports(), key=lambda report: report.worker)
    ready = {lane.address for lane in directory.lanes}
    return {
        "ready": directory.is_ready(),
        "lanes": [
            {
                **_lane(lane, reports.get(lane.address, [])),
                "ready": lane.address in ready,
                "alert": directory.alerts.get(lane.address),
                "routed": {
                    why: count for (*to, why), count in routed.items() if to == [lane.model, lane.name]
                },
                "prefill_workers": [each.worker for each in prefill if each.serves(lane)],
            }
            for lane in lanes
        ],
        "prefill_workers": [_prefill_worker(each, lanes) for each in prefill],
    }


def _lane(lane: Lane, workers: list[WorkerReport]) -> dict[str, Any]:
    return {
        "model": lane.model,
        "lane": lane.name,
        "role": "decode" if lane.kv else "agg",
        "method": lane.method,
        "drafter": lane.drafter,
        "context_length": lane.context_length,
        "refuses": sorted(lane.refuses),
        "weight": lane.weight,
        "speculation": sum((worker.stats.spec_decode for worker in workers), SpecDecodeStats()).summary(),
        "workers": [_worker(worker) for worker in sorted(workers, key=lambda report: report.worker)],
    }


def _worker(report: WorkerReport) -> dict[str, Any]:
    return {
        "id": report.worker,
        "engine": report.engine,
        **report.stats.model_dump(exclude={"spec_decode", "drafts"}),
        "speculation": report.stats.spec_decode.summary(),
        "policy": asdict(report.policy),
        "withdrawn": report.health.withdrawn,
    }


def _prefill_worker(report: PrefillReport, lanes: list[Lane]) -> dict[str, Any]:
    decode = {lane.name: lane.kv for lane in lanes if lane.model == report.model and lane.kv}
    return {
        "id": report.worker,
        "engine": report.engine,
        "model": report.model,
        **report.stats.model_dump(include={"running", "waiting", "kv_usage", "prompt_tokens"}),
        "lanes": [name for name in report.lanes if name in decode],
        "unpaired": {name: fields for name, kv in decode.items() if (fields := report.kv.mismatches(kv))},
    }
