"""Makes the servers that a script starts ask for the credentials in the environment."""

import json
import os
import subprocess
import time
from contextlib import suppress
from http.client import HTTPException
from typing import Any

from probes.basics import LOOPBACK, fail, fetch
from probes.servers import START_SECONDS, bind, etcd_login


def nats_config() -> None:
    """Prints it. In a file, the secret stays out of the server's arguments."""
    if username := os.environ.get("NATS_AUTH_USERNAME"):
        login = {"user": username, "password": os.environ.get("NATS_AUTH_PASSWORD", "")}
    else:
        login = {"token": os.environ["NATS_AUTH_TOKEN"]}
    print(json.dumps({"authorization": login}, ensure_ascii=False))


def secure_etcd(data: str, *command: str) -> None:
    """etcd starts open, and is closed by a request. So its first run is on loopback alone."""
    host = f"{LOOPBACK}:{bind(LOOPBACK, 0)}"
    urls = ("--listen-client-urls", f"http://{host}", "--advertise-client-urls", f"http://{host}")
    with subprocess.Popen([*command, *urls], stderr=subprocess.DEVNULL) as etcd:
        try:
            answer = _authenticate(host, etcd, data)
            if "not enabled" in answer.get("message", ""):
                _enable_authentication(host)
                answer = _authenticate(host, etcd, data)
        finally:
            etcd.terminate()
    if "token" not in answer:
        fail(f"the etcd in {data} was made with other credentials; set those, or delete it and its policy")


def _authenticate(host: str, etcd: subprocess.Popen[bytes], data: str) -> dict[str, Any]:
    deadline = time.monotonic() + START_SECONDS
    while True:
        if etcd.poll() is not None or time.monotonic() > deadline:
            fail(f"etcd did not start on {data}; is another launch using it?")
        with suppress(OSError, HTTPException):
            status, answer = fetch(host, "/v3/auth/authenticate", etcd_login())
            if status < 500:
                return answer
        time.sleep(0.05)


def _enable_authentication(host: str) -> None:
    login = etcd_login()
    fetch(host, "/v3/auth/role/add", {"name": "root"})
    for name in {"root", login["name"]}:  # etcd insists on a user of that name
        fetch(host, "/v3/auth/user/add", login | {"name": name})
        fetch(host, "/v3/auth/user/grant", {"user": name, "role": "root"})
    fetch(host, "/v3/auth/enable", {})
