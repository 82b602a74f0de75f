"""Who can reach a worker: the cluster's secret, and TLS between components."""

import json
import os
import subprocess
import sys
from collections import Counter

import pytest

from draftlane.cluster.messages import RequestOptions
from draftlane.cluster.settings import Servers
from draftlane.errors import UsageError
from draftlane.worker.dynamo import membership, protocol
from tests.support.api import COMPLETIONS, answer, post
from tests.support.certificates import certificate
from tests.support.processes import CREDENTIALS, Cluster, Frontend, draftlane, wait_for

ASK = {"prompt": "hi", "max_tokens": 2}


def test_every_endpoint_of_a_worker_asks_for_the_secret_but_the_shared_one():
    with Cluster(**CREDENTIALS) as cluster:
        front = cluster.front = cluster.frontend()
        cluster.simulated("whole", 1, "--shared-namespace", "shared")
        (decode,) = cluster.simulated("split", 1, "--role", "decode")
        cluster.prefill("split")
        caller = subprocess.run(
            [sys.executable, "-m", "tests.support.caller"],
            env=os.environ | cluster.env | {"DYN_LOG": "off"},
            capture_output=True,
            text=True,
            timeout=120,
        )
        assert caller.returncode == 0, caller.stderr
        outcomes = Counter(
            (namespace if namespace == "shared" else component, *results)
            for namespace, component, results in json.loads(caller.stdout)
        )
        assert outcomes == {
            ("worker", "served", "refused", "refused"): 2,
            ("prefill", "served", "refused", "refused"): 2,  # The real one, and the decode worker's standby.
            ("cluster", "served", "refused", "refused"): 3,
            ("shared", "served", "served", "served"): 1,
        }
        assert "Refusing requests that lack this cluster's secret" in decode.log
        report = answer(front, COMPLETIONS, model="split", **ASK, speculation={"report": True})["speculation"]
        assert report["transferred_prompt_tokens"]


def test_a_request_in_the_shared_namespace_cannot_pose_as_a_tenant():
    ours = {
        "annotations": [RequestOptions(memory_tenant="shared").to_annotation()],
        "routing": {"cache_salt": "team"},
    }
    theirs = membership._untrusted(ours)
    assert protocol._options(theirs) == RequestOptions() != protocol._options(ours)
    assert protocol._cache_salt(theirs) not in (None, protocol._cache_salt(ours))


def test_a_cluster_runs_on_mutual_tls_and_a_frontend_without_its_certificate_gets_nothing_through(tmp_path):
    authority, authority_key = certificate(tmp_path, "authority")
    signed = ("-CA", authority, "-CAkey", authority_key, "-addext", "basicConstraints=CA:FALSE")
    (node, key), (stranger, stranger_key) = (
        certificate(tmp_path, "node", *signed),
        certificate(tmp_path, "other"),
    )
    paths = {"CA_CERT": authority, "CLIENT_CERT": node, "CLIENT_KEY": key}
    nats = {f"NATS_TLS_{name}_PATH": str(path) for name, path in paths.items()}
    paths |= {"CERT": node, "KEY": key, "CLIENT_CA_CERT": authority}
    dynamo = {f"DYN_TCP_TLS_{name}_PATH": str(path) for name, path in paths.items()}
    with Cluster(**nats, **dynamo) as cluster:
        cluster.nats.stop()
        cluster.start_nats("--tlsverify", "--tlscert", node, "--tlskey", key, "--tlscacert", authority)
        cluster.env["NATS_SERVER"] = cluster.env["NATS_SERVER"].replace("nats://", "tls://")
        front = cluster.front = cluster.frontend()
        (worker,) = cluster.simulated("m", 1)
        assert post(front, COMPLETIONS, model="m", **ASK)[0] == 200

        refused = draftlane("router", env=cluster.env | {"NATS_TLS_CA_CERT_PATH": str(stranger)})
        assert (refused.returncode, "NATS_TLS_CA_CERT_PATH" in refused.stderr) == (1, True), refused.stderr

        unsigned = {
            "DYN_TCP_TLS_CLIENT_CERT_PATH": str(stranger),
            "DYN_TCP_TLS_CLIENT_KEY_PATH": str(stranger_key),
        }
        with Frontend("frontend", env=cluster.env | unsigned) as other:
            wait_for(other.is_ready, "the other frontend")
            assert post(other, COMPLETIONS, {"x-request-id": "unsigned"}, model="m", **ASK)[0] == 502
        assert post(front, COMPLETIONS, {"x-request-id": "trusted"}, model="m", **ASK)[0] == 200
        wait_for(lambda: "request trusted" in worker.log, "the worker's log")
        assert "request unsigned" not in worker.log


@pytest.mark.parametrize(
    ("variables", "advice"),
    [
        ({"NATS_SERVER": "tls://a,nats://b"}, "every address"),
        ({"NATS_SERVER": "nats://a", "NATS_TLS_CA_CERT_PATH": "ca.pem"}, "every address"),
        ({"NATS_TLS_CLIENT_CERT_PATH": "client.pem"}, "go together"),
        ({"NATS_TLS_CA_CERT_PATH": "/no/ca.pem"}, "NATS_TLS_CA_CERT_PATH .No such file"),
        (
            {"NATS_TLS_CLIENT_CERT_PATH": __file__, "NATS_TLS_CLIENT_KEY_PATH": __file__},
            "load NATS_TLS_CLIENT",
        ),
    ],
)
def test_tls_settings_for_nats_that_cannot_work_are_named(monkeypatch, variables, advice):
    for name, value in ({"NATS_SERVER": "tls://a"} | variables).items():
        monkeypatch.setenv(name, value)
    with pytest.raises(UsageError, match=advice):
        Servers.from_environment().nats_tls.context()
