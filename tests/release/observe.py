"""What a program can see of a Draftlane: through its command line, HTTP and etcd."""

import base64
import json
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from tests.release import launches, shape
from tests.support.api import COMPLETIONS, answer
from tests.support.checkpoints import write_pair
from tests.support.processes import SMALL_MODEL, Cluster, draftlane, http, wait_for

OBSERVABILITY = Path(__file__).parents[2] / "dev/observability"


def output_of(*arguments):
    result = draftlane(*arguments)
    assert result.returncode == 0, result.stderr
    return result.stdout


def flags():
    found = set()
    for command in launches.COMMANDS.split():
        for spellings in re.findall(r"^  (-\S+(?: \S+)*)", output_of(command, "--help"), re.MULTILINE):
            found |= {f"{command} {flag}" for flag in re.findall(r"(?:^|, )(--?[\w-]+)", spellings)}
    return found


def check_fields(folder):
    """Of a launch that passes with a warning, and of one that fails."""
    pair = write_pair("eagle3", folder)
    drafter = {"method": "eagle3", "model": str(pair.drafter), "attention_backend": "ROCM_ATTN"}
    flags = ("--speculative-config", json.dumps(drafter), "--hardware", "mi300x", "--json")
    found = set()
    for name, extra in {"passes": (), "fails": ("--max-model-len", 10**6)}.items():
        result = draftlane("check", pair.target, *flags, *extra)
        found |= shape(json.loads(result.stdout), f"{name} ") | {f"{name} exits {result.returncode}"}
    return found


def report(sweep, folder):
    return json.loads(output_of("report", sweep, "-o", folder / "page.html", "--json"))


def tune(folder):
    """Writes `sweep.csv`, and returns the fields that it prints."""
    size = ("--depths", "2,auto", "--concurrency", 1, "--max-tokens", 16, "--num-prompts", 2)
    engine = ("--engine", "sim", "--speculate", "ngram")
    return shape(
        json.loads(output_of("tune", SMALL_MODEL, *engine, *size, "-o", folder / "sweep.csv", "--json"))
    )


@contextmanager
def fleet(policy=None):
    """A cluster with every simulated launch. `policy` is in etcd before any component starts."""
    with Cluster() as cluster:
        store_policy(cluster, policy or {})
        cluster.front = cluster.frontend()
        cluster.router()
        for name, launch in launches.SIMULATED.items():
            cluster.worker("--engine", "sim", "--served-model-name", name, *launch)
        # The router is asked only where there is a choice.
        cluster.worker("--engine", "sim", "--served-model-name", "eagle3", "--speculate", "off")
        cluster.prefill("decode", *launches.SIMULATED["decode"], "--role", "prefill")
        cluster.wait_for_workers(cluster.front, len(launches.SIMULATED) + 1)
        yield cluster


def lane_names(front):
    return {f"{lane['model']}@{lane['lane']}" for lane in front.lanes()}


def store_policy(cluster, policy):
    for key, record in policy.items():
        _etcd(cluster, "put", key=key, value=json.dumps(record))


def stored_policy(cluster):
    stored = _stored(cluster)
    return {key: json.loads(stored[key]) for key in stored if key.startswith("draftlane/policy/")}


def api(front):
    found = set()
    for name, (route, body) in launches.REQUESTS.items():
        found |= _response(name, *http("POST", front.url + route, {"model": "ngram"} | body))
    _until_measured(front)
    for route in launches.PAGES:
        found |= _response(route, *http("GET", front.url + route))
    reset = {"model": "revision", "weight": None}
    found |= _response("PATCH", *http("PATCH", f"{front.url}/draftlane/policy", reset))
    for command in ("status", "policy"):
        found |= shape(json.loads(output_of(command, "--url", front.url, "--json")), f"{command} ")
    return found


def metrics(front):
    """Each series with its labels. Of Dynamo's, those that our dashboard and alerts use."""
    _until_measured(front)
    shipped = "".join(path.read_text() for path in OBSERVABILITY.iterdir())
    found = set()
    for family in text_string_to_metric_families(http("GET", f"{front.url}/metrics")[2].decode()):
        if not family.name.startswith("dynamo") or family.name in shipped:
            found.add(f"{family.name} {family.type}")
            found |= {f"{sample.name}{{{label}}}" for sample in family.samples for label in sample.labels}
    return found


def _until_measured(front):
    """What has not been measured is left out of status, metrics and reports."""

    def is_measured():
        with ThreadPoolExecutor() as pool:
            request = {"model": "template", "prompt": "hi", "max_tokens": 64, "ignore_eos": True}
            list(pool.map(lambda _: answer(front, COMPLETIONS, **request), range(2)))
        return b"\ndraftlane_estimated_step_seconds{" in http("GET", f"{front.url}/metrics")[2]

    wait_for(is_measured, "the governor's estimates")


def _response(name, status, headers, body):
    events = re.findall(rb"^data: (\{.*)", body, re.MULTILINE) or [body]
    found = {f"{name} answers {status} as {headers.get_content_type()}"}
    found |= {
        f"{name} has {header.lower()}" for header in headers if header.lower().startswith("x-draftlane")
    }
    return found.union(*(shape(json.loads(event), f"{name} ") for event in events))


def _stored(cluster):
    pairs = _etcd(cluster, "range", key="\0", range_end="\0")["kvs"]
    return {base64.b64decode(each["key"]).decode(): base64.b64decode(each.get("value", "")) for each in pairs}


def _etcd(cluster, verb, **fields):
    body = {name: base64.b64encode(text.encode()).decode() for name, text in fields.items()}
    status, _, reply = http("POST", f"{cluster.env['ETCD_ENDPOINTS']}/v3/kv/{verb}", body)
    assert status == 200, reply
    return json.loads(reply)
