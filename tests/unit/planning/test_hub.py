"""Reading from the hub, against a stand-in on loopback that speaks the part of its protocol that we use."""

import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from tests.unit.planning.specimens import dspark, header_bytes, model, small_model, write

COMMIT = "0" * 40
TOKEN = "hf_letmein"
REPOSITORIES = {
    "Qwen/Qwen3-8B": model(),
    "deepseek-ai/dspark_qwen3_8b_block7": dspark(),
    "acme/gated": small_model(),
}


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append((self.path, self.headers.get("Range")))
        name = "/".join(self.path.removeprefix("/api/models").split("?")[0].split("/")[1:3])
        if (checkpoint := REPOSITORIES.get(name)) is None:
            return self.answer(401, b"", {"X-Error-Code": "RepoNotFound"})
        if self.path.startswith("/api/"):
            files = [{"rfilename": file} for file in ("config.json", "model.safetensors")]
            return self.answer(200, json.dumps({"id": name, "sha": COMMIT, "siblings": files}).encode())
        if "gated" in name and self.headers.get("Authorization") != f"Bearer {TOKEN}":
            return self.answer(401, b"", {"X-Error-Code": "GatedRepo"})
        if self.path.endswith("config.json"):
            return self.answer(200, json.dumps(checkpoint.config).encode())
        return self.answer(206, header_bytes(checkpoint.tensors))

    def do_HEAD(self):
        self.do_GET()

    def answer(self, status, body, headers=None):
        self.send_response(status)
        usual = {"Content-Length": str(len(body)), "ETag": '"e"', "X-Repo-Commit": COMMIT}
        for name, value in (usual | (headers or {})).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *args):
        pass


@pytest.fixture
def hub():
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.requests = []
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.fixture
def run(hub, tmp_path):
    """In a process of its own, because the hub's client reads its environment once, at import."""
    kept = {k: v for k, v in os.environ.items() if not k.startswith(("HF_", "HUGGING", "VLLM_"))}
    own = {"HF_HOME": str(tmp_path), "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "no_proxy": "*"}
    script = """
import sys
from draftlane.cli import engine_options, main
from draftlane.engines.vllm.backend import VllmBackend
from draftlane.errors import DraftlaneError
try:
    print(VllmBackend().plan(engine_options.engine_args(*main.parse(["check", *sys.argv[1:]]))).why)
except DraftlaneError as error:
    sys.exit(str(error))
"""

    def run(*argv: str, **env: str) -> subprocess.CompletedProcess[str]:
        command = [sys.executable, "-c", script, *argv]
        return subprocess.run(command, env=kept | own | env, capture_output=True, text=True, timeout=60)

    return run


def test_a_published_model_needs_no_flag_and_no_weights_are_fetched(run, hub, tmp_path):
    done = run("Qwen/Qwen3-8B", "--hardware", "cuda")
    assert (done.stderr, done.returncode) == ("", 0)
    assert done.stdout.startswith("Chose dspark:deepseek-ai/dspark_qwen3_8b_block7")
    ranges = [span for path, span in hub.requests if path.endswith(".safetensors")]
    assert len(ranges) == 2 and all(ranges)
    assert not list(tmp_path.rglob("config.json"))


def test_a_gated_model_says_so_before_any_download_even_unchecked(run, hub):
    done = run("acme/gated", "--skip-check")
    assert "is a gated model, and no token is set" in done.stderr and "HF_TOKEN" in done.stderr
    assert (done.returncode, done.stderr.count("\n")) == (1, 1)
    assert not [path for path, _ in hub.requests if path.endswith(".safetensors")]


@pytest.mark.parametrize("variable", ["HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"])
def test_either_variable_carries_the_token(run, variable):
    assert run("acme/gated", **{variable: TOKEN}).returncode == 0


def test_a_token_without_access_is_told_apart_and_not_printed(run):
    done = run("acme/gated", HF_TOKEN="hf_other")
    assert "the token in use has no access" in done.stderr and "hf_other" not in done.stderr


def test_an_unknown_name(run):
    assert "acme/absent is no folder here, and no model that the hub shows" in run("acme/absent").stderr


def test_a_misspelt_relative_folder_is_called_one(run, tmp_path, monkeypatch):
    (tmp_path / "models").mkdir()
    monkeypatch.chdir(tmp_path)
    assert run("models/typo").stderr.startswith("there is no folder models/typo")


def cache(home: Path) -> Path:
    repository = home / "hub" / "models--acme--gated"
    snapshot = write(repository / "snapshots" / COMMIT, small_model())
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(COMMIT)
    return Path(snapshot)


def test_a_cached_model_needs_neither_hub_nor_token(run, hub, tmp_path):
    cache(tmp_path)
    assert (run("acme/gated").returncode, hub.requests) == (0, [])


def test_half_a_download_is_not_taken_for_the_model(run, tmp_path):
    (cache(tmp_path) / "model.safetensors").unlink()
    assert "HF_HUB_OFFLINE is set" in run("acme/gated", HF_HUB_OFFLINE="1").stderr
