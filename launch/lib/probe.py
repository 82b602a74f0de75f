"""What the shell scripts ask about this machine and its servers: `probe.py QUESTION [ARGUMENT...]`.

It runs before anything is installed, so it needs only the standard library. Addresses and keys come from the
environment, never from arguments, because they may hold secrets.
"""

import errno
import json
import os
import socket
import sys
import time
from collections.abc import Callable
from http.client import HTTPConnection, HTTPException
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NoReturn
from urllib.parse import SplitResult, urlsplit

LOOPBACK = "127.0.0.1"
DEFAULT_PORTS = {"NATS_SERVER": 4222, "ETCD_ENDPOINTS": 2379}
START_SECONDS = 30


def hardware(named: str = "") -> None:
    """Prints the kind of hardware: the named one if it exists, else what the worker would detect."""
    sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "components"))
    if find_spec("psutil") is None:
        from unittest.mock import Mock

        sys.modules["psutil"] = Mock()  # not installed yet, and detection uses it only to size the memory
    from draftlane.speculation.hardware import Hardware
    from draftlane.worker.preflight.hardware import detect

    if named and named not in tuple(Hardware):
        fail(f"--hardware is '{named}'; use one of {', '.join(Hardware)}", status=2)
    print(named or detect())


def can_listen(host: str, port: str) -> None:
    try:
        bind(host, int(port))
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            fail(f"port {port} is in use; stop what holds it, or pass another --http-port")
        fail(f"cannot listen on {host} port {port}: {error.strerror}; check --http-host and --http-port")


def port_to_start(variable: str) -> None:
    """Prints the port for a private server, or nothing when the server that `variable` names answers."""
    if answers(variable):
        return
    (first, *others) = addresses(variable)
    is_local = first.hostname in (LOOPBACK, "localhost") and first.scheme in ("", "nats", "http")
    if others or not is_local or first.username:
        named = ", ".join(address.netloc.rpartition("@")[2] for address in (first, *others))
        fail(f"nothing answers at {named}; start that server, or unset {variable} to get a private one")
    port = first.port or DEFAULT_PORTS[variable]
    try:
        print(bind(LOOPBACK, port))
    except OSError as error:
        if os.environ.get(variable):
            fail(f"{variable} names port {port}, which cannot be used: {error.strerror}; choose another")
        print(bind(LOOPBACK, 0))


def started(variable: str) -> None:
    """Waits for a private server."""
    deadline = time.monotonic() + START_SECONDS
    while not answers(variable):
        if time.monotonic() > deadline:
            fail(f"the server at {os.environ[variable]} did not answer within {START_SECONDS} s")
        time.sleep(0.05)


def revoke_leases() -> None:
    """Removes every registration from the private etcd. Keys without a lease stay."""
    etcd = urlsplit(os.environ["ETCD_ENDPOINTS"]).netloc
    for lease in fetch(etcd, "/v3/lease/leases", body={})[1].get("leases", []):
        fetch(etcd, "/v3/lease/revoke", body=lease)


def serving(url: str, model: str) -> None:
    """Waits until a request for `model` would succeed. Another model may make the frontend healthy first."""
    frontend = urlsplit(url).netloc
    key = os.environ.get("DRAFTLANE_API_KEY")
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    while True:
        try:
            if fetch(frontend, "/health")[0] == 200:
                listed = fetch(frontend, "/v1/models", headers=headers)[1].get("data", [])
                if any(entry["id"] == model for entry in listed):
                    return
        except (OSError, HTTPException):
            pass  # not listening yet
        time.sleep(0.1)


def answers(variable: str) -> bool:
    return any(answers_at(address, variable) for address in addresses(variable))


def answers_at(address: SplitResult, variable: str) -> bool:
    """Whether the right kind of server is there, and not just something on its port."""
    try:
        with socket.create_connection((address.hostname, address.port or DEFAULT_PORTS[variable]), 2) as peer:
            if address.scheme not in ("", "nats", "http"):
                return True  # TLS is for the real clients to verify
            if variable == "NATS_SERVER":
                return peer.recv(4) == b"INFO"
        host = address.netloc.rpartition("@")[2]
        return "etcdserver" in fetch(host if address.port else f"{host}:2379", "/version")[1]
    except (OSError, HTTPException):
        return False


def addresses(variable: str) -> list[SplitResult]:
    urls = (url.strip() for url in (os.environ.get(variable) or LOOPBACK).split(","))
    try:
        found = [urlsplit(url if "://" in url else f"//{url}") for url in urls]
        is_valid = all(address.hostname and address.port != 0 for address in found)
    except ValueError:
        is_valid = False
    if not is_valid:
        fail(f"{variable} is not a list of addresses such as {LOOPBACK}:{DEFAULT_PORTS[variable]}", status=2)
    return found


def bind(host: str, port: int) -> int:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    with socket.socket(family) as listener:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind((host, port))
        return int(listener.getsockname()[1])


def fetch(
    host: str, path: str, body: object = None, headers: dict[str, str] | None = None
) -> tuple[int, dict[str, Any]]:
    """The status and the JSON object of one request. Unlike urllib, this never asks a proxy."""
    connection = HTTPConnection(host, timeout=5)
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


def fail(message: str, status: int = 1) -> NoReturn:
    print(f"error: {message}", file=sys.stderr)
    sys.exit(status)


QUESTIONS: dict[str, Callable[..., None]] = {
    "hardware": hardware,
    "can-listen": can_listen,
    "port-to-start": port_to_start,
    "started": started,
    "revoke-leases": revoke_leases,
    "serving": serving,
}

if __name__ == "__main__":
    QUESTIONS[sys.argv[1]](*sys.argv[2:])
