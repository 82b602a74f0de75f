"""What every probe needs: an HTTP client, and ways to speak to the operator."""

import json
import ssl
import sys
from http.client import HTTPConnection, HTTPSConnection
from typing import Any, NoReturn

LOOPBACK = "127.0.0.1"


def fetch(
    host: str, path: str, body: object = None, headers: dict[str, str] | None = None, seconds: float = 5
) -> tuple[int, dict[str, Any]]:
    """The status and the JSON object of one request. Unlike urllib, this never asks a proxy."""
    scheme, _, host = host.rpartition("://")
    connection = HTTPConnection(host, timeout=seconds)
    if scheme == "https":  # Our own frontend, whose certificate is for the name that its clients use.
        connection = HTTPSConnection(host, timeout=seconds, context=ssl._create_unverified_context())
    try:
        method, payload = ("GET", None) if body is None else ("POST", json.dumps(body))
        connection.request(method, path, payload, headers or {})
        response = connection.getresponse()
        try:
            answer = json.load(response)
        except ValueError:
            answer = None
        return response.status, answer if isinstance(answer, dict) else {}
    finally:
        connection.close()


def say(message: str) -> None:
    print(f"==> {message}", file=sys.stderr)


def fail(message: str, status: int = 1) -> NoReturn:
    print(f"error: {message}", file=sys.stderr)
    sys.exit(status)
