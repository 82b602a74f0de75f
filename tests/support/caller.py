"""Calls each endpoint of the test cluster's workers: with its secret, with another, and with none."""

import asyncio
import json
import os

from dynamo.runtime import Context

from draftlane.cluster.dynamo.discovery import _entries
from draftlane.cluster.dynamo.runtime import open_session
from draftlane.cluster.etcd import Etcd
from draftlane.cluster.secret import ClusterSecret, fetch_secret
from draftlane.cluster.settings import Servers

REQUEST = {
    "model": "m",
    "token_ids": [1, 2, 3],
    "stop_conditions": {"max_tokens": 2},
    "sampling_options": {},
    "output_options": {},
}


async def call(session, instance, metadata):
    client = await session.runtime.endpoint("{namespace}.{component}.{endpoint}".format(**instance)).client()
    while instance["instance_id"] not in client.instance_ids():
        await asyncio.sleep(0.02)
    try:
        context = Context(None, metadata)
        stream = await client.direct(REQUEST, instance["instance_id"], annotated=False, context=context)
        return "served" if [message async for message in stream] else "empty"
    except Exception as error:
        return "refused" if "lacks this cluster's secret" in str(error) else repr(error)


async def main():
    servers = Servers.from_environment()
    etcd = Etcd(servers.etcd, servers.etcd_login, servers.etcd_tls)
    secret, outcomes = await fetch_secret(etcd), []
    instances = await _entries(etcd, "v1/instances/")
    with open_session(servers, secret) as session:
        for instance in instances:
            if instance["endpoint"] in ("generate", "questions"):
                offers = (secret.metadata(), ClusterSecret().metadata(), {})
                results = [await call(session, instance, metadata) for metadata in offers]
                outcomes.append([instance["namespace"], instance["component"], results])
        print(json.dumps(outcomes), flush=True)
        os._exit(0)


if __name__ == "__main__":
    asyncio.run(main())
