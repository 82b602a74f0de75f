"""What Helm makes of the chart. tests/cluster/test_containers.py installs it."""

import argparse
import json
import re
import shutil
import subprocess
import tomllib
from importlib import import_module
from pathlib import Path

import pytest
import yaml

from draftlane import __version__
from draftlane.speculation.methods import Method

ROOT = Path(__file__).parents[2]
CHART = ROOT / "container/helm/draftlane"

pytestmark = pytest.mark.skipif(not shutil.which("helm"), reason="dev/install_test_tools.sh fetches helm")

EVERYTHING = """
gpuResource: nvidia.com/gpu
imagePullSecrets: [registry]
lanes:
  - name: plain-1
    model: org/model
    speculate: off
    weight: 0
    args: [--max-model-len, 1000000, --hf-overrides, {rope: [1]}]
    aggregated: {gpus: 2, autoscaling: {enabled: true, maxReplicas: 9, followPlan: true}}
  - name: split
    model: org/model
    speculate: eagle3:org/drafter
    weight: 5%
    image: {tag: canary}
    prefill: {gpus: 8, args: [-dp, 8]}
    decode: {gpus: 0, replicas: 0, env: {DRAFTLANE_LOG: debug}}
  - name: other
    model: org/model
    framework: sglang
    image: {repository: sglang, tag: "1"}
    args: [--tool-call-parser, hermes]
    engineArgs: [--speculative-algorithm, EAGLE3]
    aggregated: {gpus: 2, forwarderResources: {requests: {cpu: 3}}}
secrets:
  apiKey: {name: keys, key: api}
  apiKeysFile: {name: keys, key: teams}
  adminKey: {name: keys, key: admin}
  metricsKey: {name: keys, key: metrics}
  hubToken: {name: hub, key: token}
modelCache: {existingClaim: models}
rdma: {resource: rdma/hca, devices: [mlx5_0, mlx5_1], networks: [fabric], hostNetwork: true}
nats: {externalUrls: ["nats://a:4222", "nats://b:4222"], credentialsSecret: servers}
etcd: {externalUrls: ["http://c:2379"], credentialsSecret: servers}
networkPolicy: {peers: [{ipBlock: {cidr: 192.0.2.0/24}}]}
podMonitor: {enabled: true, labels: {release: prometheus}}
"""


def helm(*arguments, values=""):
    command = ["helm", *arguments, CHART, "--values=-"]
    return subprocess.run(command, input=values, capture_output=True, text=True, timeout=120)


def render(values="", release="r"):
    """The objects by kind and name, without the release's prefix."""
    result = helm("template", release, values=values)
    assert result.returncode == 0, result.stderr
    found = [each for each in yaml.safe_load_all(result.stdout) if each]
    objects = {(each["kind"], each["metadata"]["name"].removeprefix("r-draftlane-")): each for each in found}
    assert len(objects) == len(found)
    return objects


def pod(objects, name):
    return objects["Deployment", name]["spec"]["template"]["spec"]


def container(objects, name):
    return pod(objects, name)["containers"][0]


def environment(container):
    return {each["name"]: each.get("value") or each.get("valueFrom") for each in container["env"]}


def parsed(container):
    """By Draftlane's own parser. The rest is for the engine."""
    _, command, *words = container["args"]
    parser = argparse.ArgumentParser(allow_abbrev=False)
    import_module(f"draftlane.cli.{command}").add_arguments(parser)
    return parser.parse_known_args(words)


@pytest.fixture(scope="module")
def defaults():
    return render()


@pytest.fixture(scope="module")
def everything():
    return render(EVERYTHING)


@pytest.mark.parametrize("values", ["", EVERYTHING], ids=["defaults", "everything"])
def test_the_chart_passes_the_linter(values):
    result = helm("lint", "--strict", values=values)
    assert result.returncode == 0, result.stdout


def test_the_chart_has_the_projects_version_and_servers(defaults):
    chart = yaml.safe_load((CHART / "Chart.yaml").read_text())
    project = tomllib.loads((CHART.parents[2] / "pyproject.toml").read_text())["project"]
    assert chart["version"] == chart["appVersion"] == project["version"] == __version__
    etcd = defaults["StatefulSet", "etcd"]["spec"]["template"]["spec"]["containers"][0]
    for server in (etcd, container(defaults, "nats")):
        assert f"FROM {server['image']} AS" in (ROOT / "container/Dockerfile").read_text()


def test_by_default_one_amd_gpu_serves_with_servers_of_its_own(defaults):
    worker = container(defaults, "main-aggregated")
    assert worker["resources"]["limits"] == {"amd.com/gpu": 1}
    assert environment(worker)["NATS_SERVER"] == "nats://r-draftlane-nats:4222"
    kinds = {"Deployment", "StatefulSet", "Service", "PodDisruptionBudget", "NetworkPolicy"}
    assert {kind for kind, _ in defaults} == {*kinds, "Secret", "ConfigMap"}
    assert [each["secretRef"]["name"] for each in worker["envFrom"]] == [
        "r-draftlane-nats",
        "r-draftlane-etcd",
    ]


def test_the_included_servers_can_take_credentials_of_your_own():
    objects = render("{nats: {credentialsSecret: mine}, etcd: {credentialsSecret: mine}}")
    assert "Secret" not in {kind for kind, _ in objects}
    assert environment(container(objects, "nats"))["NATS_AUTH_TOKEN"]["secretKeyRef"]["name"] == "mine"
    assert '"secretName": "mine"' in json.dumps(objects["StatefulSet", "etcd"])
    assert container(objects, "frontend")["envFrom"] == [{"secretRef": {"name": "mine"}}]


@pytest.mark.parametrize(("claim", "volume"), [("", "cache"), ("answers", "ngram-state")])
def test_the_ngram_state_goes_on_a_lasting_volume_of_the_workers_that_draft(claim, volume):
    more = (
        "  - {name: out, model: m, ngramState: false}\n  - {name: alone, model: m, args: [--no-mix-ngram]}\n"
    )
    values = EVERYTHING.replace("secrets:", f"{more}secrets:")
    objects = render(f"{values}ngramState: {{enabled: true, existingClaim: '{claim}'}}")
    folders = {
        name: word.partition("=")[2]
        for kind, name in objects
        if kind == "Deployment"
        for word in container(objects, name)["args"]
        if word.startswith("--ngram-state=")
    }
    (mount,) = (each for each in container(objects, "split-decode")["volumeMounts"] if each["name"] == volume)
    (source,) = (each for each in pod(objects, "split-decode")["volumes"] if each["name"] == volume)
    assert list(folders) == ["split-decode"]
    assert folders["split-decode"].startswith(mount["mountPath"] + "/")
    assert source["persistentVolumeClaim"]["claimName"] == (claim or "models")


def test_draftlane_takes_the_flags_and_listens_where_it_is_probed(everything):
    for name in ("frontend", "router", "plain-1-aggregated", "split-prefill", "split-decode"):
        each = container(everything, name)
        args, rest = parsed(each)
        ports = {port["name"]: port["containerPort"] for port in each["ports"]}
        probed = {each[f"{kind}Probe"]["httpGet"]["port"] for kind in ("startup", "readiness", "liveness")}
        assert [ports[port] for port in probed] == [args.probe_port]
        assert not rest or name in ("plain-1-aggregated", "split-prefill")


def test_a_lanes_values_become_its_workers_flags(everything):
    args, rest = parsed(container(everything, "plain-1-aggregated"))
    assert (args.model, args.lane, args.speculate, args.weight) == ("org/model", "plain-1", "off", 0)
    assert rest == [
        "--tensor-parallel-size=2",
        "--max-model-len",
        "1000000",
        "--hf-overrides",
        '{"rope":[1]}',
    ]
    args, rest = parsed(container(everything, "split-prefill"))
    assert (args.role, args.speculate, args.weight, rest) == (
        "prefill",
        "eagle3:org/drafter",
        None,
        ["-dp", "8"],
    )
    args, rest = parsed(container(everything, "split-decode"))
    assert (args.role, args.lane, args.weight, rest) == ("decode", "split", 0.05, [])


def test_a_groups_values_override_the_workers_even_with_zero(everything):
    decode = container(everything, "split-decode")
    assert everything["Deployment", "split-decode"]["spec"]["replicas"] == 0
    assert (decode["image"], environment(decode)["DRAFTLANE_LOG"]) == ("draftlane:canary", "debug")
    assert decode["resources"]["limits"] == {"rdma/hca": 1}
    assert container(everything, "plain-1-aggregated")["image"] == "draftlane:latest-vllm-rocm-runtime"


def test_only_split_lanes_get_rdma(everything):
    prefill = container(everything, "split-prefill")
    assert prefill["resources"]["limits"] == {"nvidia.com/gpu": 8, "rdma/hca": 1}
    assert prefill["securityContext"]["capabilities"] == {"add": ["IPC_LOCK"], "drop": ["ALL"]}
    assert environment(prefill)["UCX_NET_DEVICES"] == "mlx5_0:1,mlx5_1:1"
    assert pod(everything, "split-prefill")["hostNetwork"]
    whole = json.dumps(everything["Deployment", "plain-1-aggregated"])
    assert not re.search("rdma|IPC_LOCK|mlx5|fabric|hostNetwork", whole)


def test_another_engine_runs_beside_its_lanes_worker_and_has_the_gpu(everything):
    (engine,) = pod(everything, "other-aggregated")["initContainers"]
    worker = container(everything, "other-aggregated")
    assert engine["command"][-1] == "dynamo.sglang"
    assert engine["args"][-3:] == ["--tensor-parallel-size=2", "--speculative-algorithm", "EAGLE3"]
    assert worker["args"][-2:] == ["--tool-call-parser", "hermes"]
    assert {word for word in engine["args"] if word.startswith("--endpoint=")} < set(worker["args"])
    assert (engine["resources"]["limits"], worker["resources"].get("limits")) == ({"nvidia.com/gpu": 2}, None)
    assert (worker["resources"]["requests"]["cpu"], environment(engine)["DYN_LOGGING_JSONL"]) == (3, "1")


def test_each_secret_reaches_only_the_pods_that_need_it(everything):
    def keys(name):
        return set(re.findall(r'"key": "(\w+)"', json.dumps(pod(everything, name))))

    assert keys("frontend") == {"api", "teams", "admin", "metrics"}
    assert (keys("split-decode"), keys("router")) == ({"token", "metrics"}, {"metrics"})


def test_external_servers_replace_the_included_ones(everything):
    assert not {"nats", "etcd"} & {name for _, name in everything}
    router = container(everything, "router")
    assert environment(router)["NATS_SERVER"] == "nats://a:4222,nats://b:4222"
    assert router["envFrom"] == [{"secretRef": {"name": "servers"}}]


def test_the_autoscaler_owns_the_replicas_and_reads_what_the_monitor_keeps(everything):
    scaler = everything["HorizontalPodAutoscaler", "plain-1-aggregated"]["spec"]
    assert (scaler["scaleTargetRef"]["name"], scaler["maxReplicas"]) == ("r-draftlane-plain-1-aggregated", 9)
    assert "replicas" not in everything["Deployment", "plain-1-aggregated"]["spec"]
    rename, keep = everything["PodMonitor", "worker"]["spec"]["podMetricsEndpoints"][0]["metricRelabelings"]
    assert rename["replacement"] == scaler["metrics"][0]["pods"]["metric"]["name"]
    assert re.fullmatch(keep["regex"], rename["replacement"])
    assert scaler["metrics"][1]["external"] == {
        "metric": {
            "name": "draftlane_desired_workers",
            "selector": {"matchLabels": {"lane": "plain-1", "role": "agg"}},
        },
        "target": {"type": "AverageValue", "averageValue": "1"},
    }


def test_each_selector_finds_its_own_pods_only(everything):
    labels = {
        name: each["spec"]["template"]["metadata"]["labels"]
        for (kind, name), each in everything.items()
        if kind == "Deployment"
    }
    for (kind, name), each in everything.items():
        if kind in ("Deployment", "PodDisruptionBudget", "Service"):
            selector = each["spec"]["selector"].get("matchLabels", each["spec"]["selector"])
            assert [found for found in labels if selector.items() <= labels[found].items()] == [name]


def test_a_long_release_name_still_gives_valid_names():
    names = [name for _, name in render(release="a.b" + "c" * 50)]
    assert all(re.fullmatch(r"[a-z][a-z0-9-]{,62}", name) for name in names)


@pytest.mark.parametrize(
    "text", ['a: "b" #c\n---\nkind: Pod', "$(POD_UID) $$(x) $", "{{ .x }} <no value> \\ é🙂", "007"]
)
def test_a_users_text_stays_text(text):
    lane = {"name": "1", "model": text, "servedModelName": text, "args": ["--x", text]}
    values = {"lanes": [lane], "worker": {"env": {"ON": text}, "podAnnotations": {"note": text}}}
    objects = render(json.dumps(values, ensure_ascii=False))
    worker = container(objects, "1-aggregated")
    args, rest = parsed(worker)
    escaped = text.replace("$", "$$")  # Kubernetes undoes this.
    assert [args.model, *args.served_model_name, rest[1], environment(worker)["ON"]] == [escaped] * 4
    metadata = objects["Deployment", "1-aggregated"]["spec"]["template"]["metadata"]
    assert (metadata["annotations"], metadata["labels"]["draftlane/lane"]) == ({"note": text}, "1")


def lane(more):
    return f"lanes: [{{name: a, model: m, {more}}}]"


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ("frontend: {port: 99999}", "frontend.port.*65,?535"),
        (lane("aggregated: {probePort: 0}"), "aggregated.probePort"),
        ("frontend: {port: 9090}", "frontend.port and frontend.probePort are the same"),
        ("frontend: {replica: 3}", "replica.* not allowed"),
        ("lanes: []", "lanes"),
        ("lanes: [{name: a}]", "model"),
        ("lanes: [{name: Canary_1, model: m}]", 'Lane "Canary_1": use up to 40 lower-case'),
        ("lanes: [{name: a, model: m}, {name: a, model: other}]", 'Two lanes are named "a"'),
        *[(f"lanes: [{{name: {name}, model: m}}]", "Choose another name") for name in ("plain", *Method)],
        (lane("aggregated: {}, prefill: {}, decode: {}"), 'Lane "a" is both aggregated and split'),
        (lane("decode: {}"), "needs both `prefill` and `decode`"),
        (lane("weight: 5"), "weight"),
        (lane("framework: sglang, speculate: ngram"), "that engine's own flags"),
        (lane("framework: trtllm, prefill: {}, decode: {}"), "only a vllm lane"),
        (lane("framework: sglang"), "its image is vLLM's"),
        (lane("engineArgs: [--x]"), "Move `engineArgs` there"),
        ("router: {env: {A: yes}}", "A in its env.*quotes"),
        (lane("args: [--lane=b]"), "--lane in its args. Set `name`"),
        (lane("args: [--hf_token, sesame]"), "Set `secrets.hubToken`"),
        (lane("args: [--x, off]"), "YAML reads as false.*quotes"),
        (lane("args: [--max-model-len 8192]"), "Give each word as an item"),
        ("frontend: {args: [--api-key, sesame]}", "Set `secrets.apiKey`"),
        ("worker: {autoscaling: {enabled: true, minReplicas: 5}}", "minReplicas above maxReplicas"),
        ("worker: {rollingUpdate: {maxSurge: 0}}", "could never be updated"),
        ("worker: {resources: {requests: {memory: 16GB}}}", "memory"),
        ("router: {podLabels: {app.kubernetes.io/name: x}}", "selects pods by that label"),
        ("secrets: {apiKey: {key: k}}", "secrets.apiKey needs the `name` of a Secret"),
        ("{secrets: {hubToken: {name: a, key: b}}, worker: {env: {HF_TOKEN: c}}}", "HF_TOKEN in its env"),
        ("image: {tag: 1.10}", "image.tag"),
        ("gpuResource: nvidia", "gpuResource"),
        ("ngramState: {enabled: true}", "needs a volume that outlasts a pod"),
        ("ngramState: {existingClaim: a}", "Set ngramState.enabled too"),
        ("etcd: {externalUrls: ['http://me:sesame@a']}", "holds credentials"),
        ("modelCache: {hostPath: /a, size: 1Ti}", "only one of"),
        ("rdma: {hostNetwork: true}", "Add those to networkPolicy.peers"),
    ],
)
def test_a_wrong_value_is_named(values, cause):
    result = helm("template", "r", values=values)
    assert result.returncode != 0
    assert re.search(cause, result.stderr), result.stderr
    assert "sesame" not in result.stderr


def test_a_group_offloads_kv_to_shared_memory_and_a_claim():
    lane = (
        "lanes: [{name: a, model: m, prefill: {kvOffloading: {size: 200, existingClaim: nvme}}, decode: {}}]"
    )
    objects = render(lane)
    flags = container(objects, "a-prefill")["args"]
    mounts = {each["mountPath"]: each["name"] for each in container(objects, "a-prefill")["volumeMounts"]}
    volumes = {each.pop("name"): each for each in pod(objects, "a-prefill")["volumes"]}
    assert volumes[mounts["/kv-offloading"]] == {"persistentVolumeClaim": {"claimName": "nvme"}}
    assert {"--kv-offloading-size=200", "--kv-offloading-dir=/kv-offloading"} <= set(flags)
    assert volumes["shm"] == {"emptyDir": {"medium": "Memory"}}
    assert "offloading" not in str(pod(objects, "a-decode"))
    assert "Give it a size too" in helm("template", "r", values=lane.replace("size: 200, ", "")).stderr
