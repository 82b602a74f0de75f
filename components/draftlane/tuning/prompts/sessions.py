"""Joins the events of an agent's log, such as Claude Code's or Codex's, into conversations. Pure."""

from collections import defaultdict
from typing import Any

from draftlane.tuning.notes import Notes
from draftlane.tuning.prompts.messages import is_turn

_THREAD_FIELDS = ("sessionId", "session_id", "isSidechain", "agentId", "parent_tool_use_id")


def join_sessions(records: list[tuple[str, Any]], notes: Notes) -> list[tuple[str, Any]]:
    """A subagent has a conversation of its own, and so has whatever follows a compaction."""
    if not any(_turn(record) for _, record in records):
        return records
    joined: list[tuple[str, Any]] = []
    threads: dict[str, dict[str, Any]] = defaultdict(lambda: {"messages": []})
    blocks: dict[str, list[Any]] = {}
    system = None
    for place, event in {_uuid(event) or place: (place, event) for place, event in records}.values():
        if not isinstance(event, dict) or event.keys().isdisjoint(("type", "record_type")):
            joined.append((place, event))
            continue
        thread = str([event.get(name) or None for name in _THREAD_FIELDS])
        turns = [turn] if (turn := _turn(event)) else []
        match event:
            case {"type": "session_meta", "payload": dict(meta)}:
                system = meta.get("base_instructions") or meta.get("instructions")
                threads.clear()
            case {"type": "compacted", "payload": dict(summary)}:
                threads.clear()
                history = summary.get("replacement_history")
                turns = [history or {"role": "user", "content": summary.get("message")}]
            case {"subtype": "compact_boundary"}:
                threads.pop(thread, None)
            case {"message": {"model": "<synthetic>"}}:
                notes.add("Left out a turn that no model wrote", place)
                continue
            case {"message": {"id": str(answer), "content": list(content)}}:
                # Each block of an answer has its own line, and tools' results may come between them.
                if blocks.setdefault(thread + answer, content) is not content:
                    blocks[thread + answer] += content
                    continue
            case _ if not turns:
                notes.add("Left out events that are no turns", f"`{event.get('type', 'state')}`")
        if turns:
            if thread not in threads:
                joined.append((place, threads[thread]))
            threads[thread]["messages"] += turns
            threads[thread] |= {"system": system, "id": _uuid(event) or event.get("timestamp")}
    return joined


def _turn(event: Any) -> Any:
    match event:
        case {"type": "response_item", "payload": turn}:
            return turn
        case {"type": "user" | "assistant" as role, "message": dict(turn)}:
            return {"role": role, **turn}
    return event if is_turn(event) and "type" in event else None


def _uuid(event: Any) -> str | None:
    """A resumed session writes some events again."""
    return str(event["uuid"]) if isinstance(event, dict) and event.get("uuid") else None
