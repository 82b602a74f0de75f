"""Real Draftlane, NATS and etcd processes on free loopback ports."""

import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

from tests.support import warm

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DRAFTLANE = (sys.executable, "-m", "draftlane")
CREDENTIALS = {"NATS_AUTH_TOKEN": "1-sesame", "ETCD_AUTH_USERNAME": "root", "ETCD_AUTH_PASSWORD": "2-sesame"}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def wait_for(condition, what, seconds=60):
    """Returns the condition's first true value. The limit only keeps a broken test from hanging."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.05)
    return value


def wait_until_gone(processes):
    def is_alive(process):
        with suppress(psutil.NoSuchProcess):
            return process.status() != psutil.STATUS_ZOMBIE

    wait_for(lambda: not any(map(is_alive, processes)), "its children to end")


def http(method, url, body=None, headers=None):
    """Status, headers and body, whatever the status."""
    data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
    request = urllib.request.Request(url, data, headers or {}, method=method)
    try:
        response = urllib.request.urlopen(request, timeout=300)
    except urllib.error.HTTPError as refusal:
        response = refusal
    with response:
        return response.status, response.headers, response.read()


def draftlane(*arguments, env=None, cold=True):
    """Run a command to its end. Give `cold=False` to one that starts real engines."""
    command = [*DRAFTLANE, *map(str, arguments)]
    popen = subprocess.Popen if cold else warm.popen
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with popen(command, env=os.environ | (env or {}), **pipes) as child:
        try:
            stdout, stderr = child.communicate(timeout=300)
        finally:
            child.kill()
    return subprocess.CompletedProcess(command, child.returncode, stdout, stderr)


class Process:
    """A child whose output is kept. Leaving the context kills it and its descendants."""

    def __init__(self, *command, env=None, cold=True):
        self._output = tempfile.NamedTemporaryFile(prefix="draftlane-test-")  # noqa: SIM115
        popen = subprocess.Popen if cold else warm.popen
        self.popen = popen(
            list(map(str, command)),
            env=os.environ | (env or {}),
            stdin=subprocess.DEVNULL,
            stdout=self._output,
            stderr=subprocess.STDOUT,
        )

    @property
    def log(self):
        return Path(self._output.name).read_text(errors="replace")

    @property
    def lines(self):
        """The whole ones. A read can see the first part of a line that is being written."""
        return self.log.split("\n")[:-1]

    @property
    def worker_id(self):
        """None until it serves."""
        if not (found := re.search(r"Worker (\w+) (serves|prefills)", self.log)):
            self.assert_alive()
        return found and found[1]

    def assert_alive(self):
        assert self.popen.poll() is None, f"exited with {self.popen.returncode}:\n{self.log}"

    def stop(self):
        """SIGTERM, as an operator would. Returns the exit status."""
        self.popen.terminate()
        return self.popen.wait(60)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self.popen.poll() is None:
            family = psutil.Process(self.popen.pid).children(recursive=True)
            self.popen.terminate()
            with suppress(subprocess.TimeoutExpired):
                self.popen.wait(3)
            for process in (self.popen, *family):
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            self.popen.wait()
        print(f"--- {' '.join(self.popen.args)}\n{self.log[-6000:]}")  # pytest shows it when a test fails.
        self._output.close()


class Frontend(Process):
    """`draftlane frontend` or `draftlane serve`. It is a warm fork, unless `cold`."""

    def __init__(self, *arguments, env=None, cold=False):
        port = free_port()
        self.url = f"http://127.0.0.1:{port}"
        super().__init__(*DRAFTLANE, *arguments, "--http-port", port, env=env, cold=cold)

    def is_ready(self):
        self.assert_alive()
        try:
            return http("GET", f"{self.url}/health")[0] == 200
        except OSError:
            return False

    def lanes(self):
        return json.loads(http("GET", f"{self.url}/draftlane/status")[2])["lanes"]

    def prefill_workers(self):
        return json.loads(http("GET", f"{self.url}/draftlane/status")[2])["prefill_workers"]

    def workers(self):
        return [worker for lane in self.lanes() for worker in lane["workers"]]


@contextmanager
def serve(model, *flags, env=None, cold=False):
    with Frontend("serve", model, *flags, env=env, cold=cold) as server:
        wait_for(server.is_ready, "draftlane serve", seconds=600)
        yield server


class Cluster(ExitStack):
    """NATS and etcd of its own, and the components that a test starts on them."""

    def __init__(self, *etcd_flags, **variables):
        """With `CREDENTIALS` among the variables, both servers ask for them."""
        super().__init__()
        self._nats_port, self.etcd_port, self._peer_port = free_port(), free_port(), free_port()
        self.env = {
            "NATS_SERVER": f"nats://127.0.0.1:{self._nats_port}",
            "ETCD_ENDPOINTS": f"http://127.0.0.1:{self.etcd_port}",
            **variables,
        }
        self._workers, self._etcd_flags = [], etcd_flags

    def __enter__(self):
        super().__enter__()
        self.start_nats()
        self.start_etcd(empty=True)
        if password := self.env.get("ETCD_AUTH_PASSWORD"):
            self._close_etcd(password)
        return self

    def start_nats(self, *flags):
        login = ("--auth", self.env["NATS_AUTH_TOKEN"]) if "NATS_AUTH_TOKEN" in self.env else ()
        self.nats = self._server(
            self._nats_port, "nats-server", "-a", "127.0.0.1", "-p", self._nats_port, *login, *flags
        )

    def start_etcd(self, empty=False):
        if empty:
            self._data = self.enter_context(tempfile.TemporaryDirectory(prefix="draftlane-etcd-"))
        else:
            self.etcd.popen.wait()  # It holds a lock on the data.
        client, peer = self.env["ETCD_ENDPOINTS"], f"http://127.0.0.1:{self._peer_port}"
        self.etcd = self._server(
            self.etcd_port,
            *("etcd", "--data-dir", self._data, "--logger", "zap", "--log-level", "error"),
            *("--listen-client-urls", client, "--advertise-client-urls", client),
            *("--listen-peer-urls", peer, "--initial-advertise-peer-urls", peer),
            *("--initial-cluster", f"default={peer}", *self._etcd_flags),
        )

    def frontend(self, *flags):
        return self.enter_context(Frontend("frontend", *flags, env=self.env))

    def router(self):
        return self.enter_context(Process(*DRAFTLANE, "router", env=self.env))

    def worker(self, *flags, model=SMALL_MODEL, env=None, cold=False):
        command = (*DRAFTLANE, "worker", model, *flags)
        worker = self.enter_context(
            Process(*command, env=self.env | (env or {}), cold=cold or "sim" in flags)
        )
        self._workers.append(worker)
        return worker

    def simulated(self, model, count, *flags):
        """Workers of one lane of `model`, once `self.front` can reach them."""
        flags = ("--engine", "sim", "--served-model-name", model, "--sim-step-ms", "100", *flags)
        workers = [self.worker(*flags) for _ in range(count)]

        def joined():
            lanes = self.front.lanes() if self.front.is_ready() else ()
            listed = {each["id"] for lane in lanes if lane["ready"] for each in lane["workers"]}
            return all(worker.worker_id in listed for worker in workers)

        wait_for(joined, f"the workers of {model}", seconds=120)
        return workers

    def prefill(self, model, *flags):
        worker = self.worker("--engine", "sim", "--served-model-name", model, "--role", "prefill", *flags)
        wait_for(lambda: worker.worker_id and "Paired with" in worker.log, "the prefill worker", seconds=120)
        time.sleep(1)  # For the pipeline to notice, which nothing shows.
        return worker

    def wait_for_workers(self, frontend, count):
        def joined():
            for worker in self._workers:
                assert worker.popen.poll() in (None, 0), worker.log
            if not frontend.is_ready():
                return False
            return sum(len(lane["workers"]) for lane in frontend.lanes() if lane["ready"]) == count

        wait_for(joined, f"{count} workers", seconds=600)

    def _close_etcd(self, password):
        steps = {
            "user/add": {"name": "root", "password": password},
            "role/add": {"name": "root"},
            "user/grant": {"user": "root", "role": "root"},
            "enable": {},
        }
        for path, body in steps.items():
            assert http("POST", f"{self.env['ETCD_ENDPOINTS']}/v3/auth/{path}", body)[0] == 200

    def _server(self, port, *command):
        server = self.enter_context(Process(*command))

        def listening():
            server.assert_alive()
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", port)) == 0

        wait_for(listening, command[0])
        return server
