"""Recorded traffic, as `--record` leaves it."""

import msgspec

from draftlane.cluster.recording import Choice, RecordedRequest, RecordedResponse, Usage


def recorded(path, request, arrived, tenant="", key_name=None):
    answer = RecordedResponse([Choice("So.", "stop")], Usage(2, 2))
    fields = {"tenant": tenant, "key_name": key_name, "lane": "old", "request": request, "response": answer}
    return RecordedRequest(id=f"at-{arrived}", arrived=arrived, path=path, **fields)


def write_recording(folder, requests):
    """Out of order and with a cut line, as after a kill."""
    folder.mkdir()
    lines = [msgspec.json.encode(each) for each in reversed(requests)]
    (folder / "traffic.jsonl").write_bytes(b"\n".join([*lines, lines[0][:50]]))
    return folder
