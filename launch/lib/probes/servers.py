"""Ports, NATS and etcd."""

import errno
import os
import socket
import time
from http.client import HTTPException
from urllib.parse import SplitResult, urlsplit

from probes.basics import LOOPBACK, fail, fetch

DEFAULT_PORTS = {"NATS_SERVER": 4222, "ETCD_ENDPOINTS": 2379}
START_SECONDS = 30


def can_listen(host: str, port: str) -> None:
    try:
        bind(host, int(port))
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            fail(f"port {port} is in use; stop what holds it, or pass another --http-port")
        fail(f"cannot listen on {host} port {port}: {error.strerror}; check --http-host and --http-port")


def port_to_start(variable: str, host: str) -> None:
    """Prints the port for a private server, or nothing when the server that `variable` names answers."""
    if answers(variable):
        return
    (first, *others) = addresses(variable)
    is_local = first.hostname in (host, LOOPBACK, "localhost") and first.scheme in ("", "nats", "http")
    if others or not is_local or first.username:
        advice = f"start that server, or unset {variable} to get a private one"
        fail(f"nothing answers at {named(variable)}; {advice}")
    port = first.port or DEFAULT_PORTS[variable]
    try:
        print(bind(host, port))
    except OSError as error:
        if os.environ.get(variable):
            fail(f"{variable} names port {port}, which cannot be used: {error.strerror}; choose another")
        print(bind(host, 0))


def started(variable: str) -> None:
    """Waits for a private server."""
    deadline = time.monotonic() + START_SECONDS
    while not answers(variable):
        if time.monotonic() > deadline:
            fail(f"the server at {os.environ[variable]} did not answer within {START_SECONDS} s")
        time.sleep(0.05)


def head_answers() -> None:
    for variable in DEFAULT_PORTS:
        if not answers(variable):
            fail(
                f"the head does not answer at {named(variable)}; start it with --role head, "
                "and check --head and the firewall"
            )


def revoke_leases() -> None:
    """Removes every registration from the private etcd. Keys without a lease stay."""
    etcd = urlsplit(os.environ["ETCD_ENDPOINTS"]).netloc
    login = etcd_login()
    token = fetch(etcd, "/v3/auth/authenticate", login)[1].get("token") if login["name"] else None
    headers = {"Authorization": token} if token else {}
    for lease in fetch(etcd, "/v3/lease/leases", {}, headers)[1].get("leases", []):
        fetch(etcd, "/v3/lease/revoke", lease, headers)


def etcd_login() -> dict[str, str]:
    name, password = (os.environ.get(f"ETCD_AUTH_{part}", "") for part in ("USERNAME", "PASSWORD"))
    if name and not password:
        fail("ETCD_AUTH_USERNAME needs ETCD_AUTH_PASSWORD; set both", status=2)
    return {"name": name, "password": password}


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


def named(variable: str) -> str:
    return ", ".join(address.netloc.rpartition("@")[2] for address in addresses(variable))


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
