"""How commands talk to a running frontend."""

import argparse
import json
import os
import urllib.error
import urllib.request
from collections.abc import Sequence
from typing import Any
from urllib.parse import urlsplit

from draftlane.cli import options
from draftlane.errors import DraftlaneError, UsageError, unreachable


def add_arguments(parser: argparse.ArgumentParser, default_url: bool = True) -> None:
    parser.add_argument(
        "--url",
        default=f"http://127.0.0.1:{options.default_port()}" if default_url else None,
        help="the frontend; default: %(default)s" if default_url else "measure this running frontend",
    )
    parser.add_argument(
        "--api-key",
        default=os.environ.get("DRAFTLANE_ADMIN_KEY") or os.environ.get("DRAFTLANE_API_KEY"),
        metavar="KEY",
        help="default: DRAFTLANE_ADMIN_KEY, or DRAFTLANE_API_KEY",
    )
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def base_url(url: str) -> str:
    return (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")


def call(args: argparse.Namespace, method: str, path: str, body: object = None) -> Any:
    base = base_url(args.url)
    headers = {"content-type": "application/json"}
    if args.api_key:
        headers["authorization"] = f"Bearer {args.api_key}"
    is_local = urlsplit(base).hostname in ("127.0.0.1", "localhost", "::1")
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({} if is_local else None))
    data = None if body is None else json.dumps(body).encode()
    try:
        try:
            with opener.open(
                urllib.request.Request(base + path, data, headers, method=method), timeout=30
            ) as response:
                return json.load(response)
        except urllib.error.HTTPError as refusal:
            kind = UsageError if refusal.code == 400 else DraftlaneError
            raise kind(json.load(refusal)["error"]["message"]) from None
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise unreachable(base, getattr(error, "reason", error)) from None


def table(rows: Sequence[Sequence[object]], indent: str = "") -> str:
    cells = [["-" if cell is None else str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join(indent + "  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
