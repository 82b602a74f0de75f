"""One line for each request, as `field=value` pairs. It has nothing of a prompt, an answer or a key."""

import json
import logging
import re
from typing import Any
from urllib.parse import quote

from draftlane.frontend.http.exchange import Exchange

log = logging.getLogger("draftlane.access")

_MAX_PATH_LENGTH = 200
_NEEDS_NO_QUOTES = re.compile(r"[\w./:@,+%-]+")


def log_request(exchange: Exchange, level: int) -> None:
    if log.isEnabledFor(level):
        fields = request_fields(exchange)
        line = " ".join(f"{name}={_spell(value)}" for name, value in fields.items())
        log.log(level, "%s", line, extra={"fields": fields, "path": exchange.path})


def request_fields(exchange: Exchange) -> dict[str, Any]:
    """What is not known is left out."""
    record = exchange.record
    fields: dict[str, object] = {
        "request_id": record.id,
        "key_name": record.key_name,
        "method": exchange.method,
        "path": quote(exchange.path[:_MAX_PATH_LENGTH]),
        "status": exchange.status,
    }
    if record.lane is not None:
        tokens_per_step = record.tokens_per_step
        fields |= {
            "model": record.model,
            "adapter": record.adapter,
            "lane": record.lane,
            "worker": ",".join(record.workers) or None,
            "prompt_tokens": record.prompt_tokens,
            "cached_tokens": record.cached_prompt_tokens,
            "completion_tokens": record.completion_tokens,
            "queue_ms": _milliseconds(record.queue_seconds),
            "ttft_ms": _milliseconds(record.ttft_seconds),
            "tokens_per_step": round(tokens_per_step, 2) if tokens_per_step else None,
        }
    fields["total_ms"] = _milliseconds(record.age_seconds)
    return {name: value for name, value in fields.items() if value is not None}


def _milliseconds(seconds: float | None) -> float | None:
    return None if seconds is None else round(1000 * seconds, 1)


def _spell(value: object) -> str:
    text = str(value)
    return text if _NEEDS_NO_QUOTES.fullmatch(text) else json.dumps(text, ensure_ascii=False)
