"""Both images, the compose file and the Helm chart, with buildah, podman and a real cluster of one node."""

import json
import shutil
import sys
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download

from tests.support import containers
from tests.support.api import COMPLETIONS
from tests.support.containers import ETCD, NATS, ROOT, Sandbox
from tests.support.kubernetes import Kubernetes
from tests.support.processes import SMALL_MODEL, http, wait_for
from tests.support.traffic import Traffic

pytestmark = pytest.mark.thorough

CHART = ROOT / "container/helm/draftlane"
# The stand-in image has no vLLM, so what needs one borrows ours.
LIBRARIES = Path(find_spec("vllm").origin).parents[3]
WITH_VLLM = {"PYTHONPATH": "/opt/lib/python3.11/site-packages"}
borrows_vllm = pytest.mark.skipif(
    sys.version_info[:2] != (3, 11), reason="the stand-in image has Python 3.11"
)
KEYS = {"api-key": "1-sesame", "admin-key": "2-sesame", "metrics-key": "3-sesame", "teams": "red: 4-sesame"}
ODD_NAME = '$(DRAFTLANE_LOG) $$ "it\'s" {{ .x }}: #é'

DRAFTER_LOADS = """
import os
from numba.core.event import install_recorder
with install_recorder("numba:compile") as compiled:
    from draftlane.speculation.ngram.drafter import NgramDrafter
    NgramDrafter(0, 1)
print(os.getuid(), len(compiled.buffer), os.path.exists("/workspace"))
"""

# Upstream's mocker, under the name of its SGLang worker. It takes the chart's flags that both have.
MOCKER_AS_SGLANG = """
import os, sys
from huggingface_hub import snapshot_download
model, *shared = sys.argv[1:5]
folder = snapshot_download(model.removeprefix("--model-path="))
flags = "--block-size=16 --max-model-len=4096 --kv-bytes-per-token=1 --speedup-ratio=0.1".split()
os.execlp("python3", "python3", "-m", "dynamo.mocker", f"--model-path={folder}", *shared, *flags)
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    if reason := containers.unavailable():
        pytest.skip(reason)
    folder = tmp_path_factory.mktemp("images")
    with Sandbox(folder, offline=False) as sandbox:
        containers.make_stand_ins(sandbox)
    yield folder
    shutil.rmtree(folder)


@pytest.fixture(scope="module")
def workspace_image(folder):
    with Sandbox(folder, offline=False) as sandbox:
        return containers.build(sandbox, "workspace")


@pytest.fixture(scope="module")
def runtime_image(folder):
    with Sandbox(folder, offline=False) as sandbox:
        return containers.build(sandbox, "runtime")


@pytest.fixture
def sandbox(folder):
    with Sandbox(folder, offline=True) as sandbox:
        yield sandbox


def fill_model_cache(folder):
    """With what the simulated engine needs, for any user."""
    cached = snapshot_download(SMALL_MODEL, allow_patterns=["*.json", "*.txt"], ignore_patterns="*/*")
    model = folder / "hub" / f"models--{SMALL_MODEL.replace('/', '--')}"
    shutil.copytree(cached, model / "snapshots/0", ignore=shutil.ignore_patterns("*.safetensors"))
    (model / "refs").mkdir()
    (model / "refs/main").write_text("0")


def add_mocker(folder):
    shutil.copytree(Path(sys.prefix, "upstream"), folder, ignore=shutil.ignore_patterns("sglang"))
    (folder / "dynamo/sglang.py").write_text(MOCKER_AS_SGLANG)


def status_of(sandbox, method, url, body=None, key=""):
    headers = {"content-type": "application/json", "authorization": f"Bearer {key}"}
    try:
        return sandbox.call(http, method, url, body, headers)[0]
    except OSError:
        return None


def wait_for_an_answer(sandbox):
    url = "http://127.0.0.1:8000"
    wait_for(lambda: status_of(sandbox, "GET", f"{url}/health") == 200, "the server", seconds=900)
    request = {"model": SMALL_MODEL, "prompt": "hi", "max_tokens": 4}
    wait_for(lambda: status_of(sandbox, "POST", url + COMPLETIONS, request) == 200, "an answer")


def test_the_runtime_image_needs_no_root_no_writable_root_and_no_compiler(runtime_image, sandbox):
    run = "podman", "run", "--rm", "--network=none", "--read-only"
    assert sandbox.run(*run, runtime_image, "python3", "-c", DRAFTER_LOADS) == "10001 0 False"
    assert "writable /tmp" in sandbox.attempt(*run, "--read-only-tmpfs=false", runtime_image).stderr


@borrows_vllm
def test_vllm_serves_in_the_runtime_image_as_any_user(runtime_image, sandbox, tmp_path):
    fill_model_cache(tmp_path / "huggingface")
    tmp_path.chmod(0o777)
    options = ["--user=12345:12345", "--read-only", "--cap-drop=all", "--network=host"]
    options += [f"--volume={LIBRARIES}:/opt/lib:ro", f"--volume={tmp_path}:/cache", "--env=HF_HUB_OFFLINE=1"]
    options += [f"--env={name}={value}" for name, value in WITH_VLLM.items()]
    flags = "--speculate=ngram --load-format=dummy --dtype=float32 --max-model-len=256 --enforce-eager"
    serve = "draftlane", "serve", SMALL_MODEL, *flags.split()
    sandbox.start("podman", "run", "--rm", "--name=serve", *options, runtime_image, *serve)
    wait_for_an_answer(sandbox)
    sandbox.run("podman", "stop", "serve")


def test_the_workspace_image_serves_on_the_servers_of_the_compose_file(workspace_image, sandbox, tmp_path):
    run = ROOT / "container/run.sh", "--hardware=cpu", f"--image={workspace_image}", f"--hf-cache={tmp_path}"
    sandbox.env |= {"DOCKER": "podman", "HF_HUB_OFFLINE": "1"}
    assert sandbox.run(*run, "python3", "-c", DRAFTER_LOADS) == "0 0 True"
    sandbox.run(*run, "python3", "-m", "pip", "show", "speculators", "datasets")

    compose = "podman-compose", "--file", ROOT / "dev/docker-compose.yml"
    sandbox.run(*compose, "up", "--detach", "nats", "etcd")
    wait_for(lambda: status_of(sandbox, "GET", "http://127.0.0.1:2379/health") == 200, "etcd")
    fill_model_cache(tmp_path)
    launch = "bash", "launch/agg_spec_decoding.sh", f"--model={SMALL_MODEL}", "--engine=sim"
    sandbox.start("bash", *run, "--name=launch", *launch)
    wait_for_an_answer(sandbox)

    assert "nats-server" not in sandbox.run("podman", "exec", "launch", "sh", "-c", "cat /proc/[0-9]*/comm")
    sandbox.run("podman", "stop", "launch")
    sandbox.run(*compose, "down")


def chart_values(image, libraries):
    repository, tag = image.split(":")
    small = {"resources": {"requests": {"cpu": "10m", "memory": "16Mi"}}}
    simulated = {
        "model": SMALL_MODEL,
        "speculate": "ngram",
        "args": ["--engine", "sim", "--sim-step-ms", 100],
    }
    mocked = {
        "model": SMALL_MODEL,
        "framework": "sglang",
        "aggregated": {"env": {"PYTHONPATH": "/cache/mocker"}},
    }
    return {
        "image": {"repository": repository, "tag": tag},
        "lanes": [
            {"name": "whole", "servedModelName": "m", **simulated, "aggregated": {"replicas": 2}},
            {"name": "split", "servedModelName": ODD_NAME, **simulated, "prefill": {}, "decode": {}},
            {"name": "other", "servedModelName": "mocked", **mocked},
        ],
        "worker": {
            **small,
            "forwarderResources": small["resources"],
            "gpus": 0,
            "env": {"HF_HUB_OFFLINE": 1},
        },
        "frontend": {
            **small,
            "env": WITH_VLLM,
            "volumes": [libraries],
            "volumeMounts": [{"name": libraries["name"], "mountPath": "/opt/lib"}],
        },
        "router": small,
        "modelCache": {"size": "1Gi"},
        "secrets": {
            "apiKey": {"name": "keys", "key": "api-key"},
            "apiKeysFile": {"name": "keys", "key": "teams"},
            "adminKey": {"name": "keys", "key": "admin-key"},
            "metricsKey": {"name": "keys", "key": "metrics-key"},
        },
    }


@borrows_vllm
def test_workers_and_frontends_roll_under_traffic_and_no_request_fails(runtime_image, sandbox):
    cluster = Kubernetes(sandbox, [runtime_image, NATS, ETCD])
    cluster.kubectl("label", "namespace", "default", "pod-security.kubernetes.io/enforce=restricted")
    cluster.apply("Secret", "keys", stringData=KEYS)
    cluster.add_volume("policy", "ReadWriteOnce")
    cache = cluster.add_volume("models", "ReadWriteMany")
    fill_model_cache(cache / "huggingface")
    add_mocker(cache / "mocker")
    values = chart_values(runtime_image, cluster.lend("libraries", LIBRARIES))

    def helm_upgrade(*flags):
        command = "helm", "upgrade", "--install", "draftlane", CHART, "--values=-", *flags
        sandbox.run(*command, stdin=json.dumps(values))
        for deployment in cluster.kubectl("get", "deployments", "--output=name").split():
            cluster.kubectl("rollout", "status", deployment, "--timeout=15m")

    def pods():
        found = cluster.get("pods", "--selector=app.kubernetes.io/component in (frontend, router, worker)")
        return {pod["metadata"]["name"]: pod["status"] for pod in found}

    helm_upgrade()
    (service,) = cluster.get("services", "--selector=app.kubernetes.io/component=frontend")
    url = f"http://{service['spec']['clusterIP']}:8000"

    def models():
        listed = sandbox.call(http, "GET", f"{url}/v1/models", None, {"authorization": "Bearer 1-sesame"})[2]
        return json.loads(listed)["data"]

    request = url + COMPLETIONS, {"model": ODD_NAME, "prompt": "hi", "max_tokens": 4}
    wait_for(lambda: len(models()) == 3, "the lanes")
    statuses = [status_of(sandbox, "POST", *request, key) for key in ("", "1-sesame", "4-sesame")]
    assert statuses == [401, 200, 200]

    before = pods()
    for name, status in before.items():
        metrics = f"http://{status['podIP']}:9090/metrics"
        assert [status_of(sandbox, "GET", metrics, key=key) for key in ("", "3-sesame")] == [401, 200]
        sidecars = [each for each in status["initContainerStatuses"] if "running" in each["state"]]
        for container in (*status["containerStatuses"], *sidecars):
            log = cluster.kubectl("logs", name, container["name"])
            assert all(json.loads(line)["time"] for line in log.splitlines())

    options = {"streams": 4, "tokens": 300, "headers": {"authorization": "Bearer 1-sesame"}}
    loads = [
        Traffic(url, **options),
        Traffic(url, keep_alive=True, model=ODD_NAME, **options),
        Traffic(url, model="mocked", expect=lambda prompt, tokens: None, **options),
    ]
    with ExitStack() as stack:
        for load in loads:
            sandbox.call(stack.enter_context, load)
        for group in ("worker", "frontend", "router"):
            values[group] = values[group] | {"podAnnotations": {"round": "2"}}
        helm_upgrade()
        for name in before:
            cluster.kubectl("wait", "--for=delete", "--timeout=10m", f"pod/{name}")
        for load in loads:
            load.wait_for_new_answers()

    print([load.verdicts() for load in loads])
    assert [load.failures() for load in loads] == [{}, {}, {}]
    after = pods()
    assert (len(after), after.keys() & before.keys()) == (8, set())
    assert {each["restartCount"] for status in after.values() for each in status["containerStatuses"]} == {0}
