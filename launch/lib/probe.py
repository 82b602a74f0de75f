"""What the shell scripts ask about this machine and its servers: `probe.py QUESTION [ARGUMENT...]`.

It runs before anything is installed, so it needs only the standard library. Servers' addresses and keys come
from the environment, never from arguments, because they may hold secrets.
"""

import sys
from collections.abc import Callable

from probes import credentials, fleet, machine, network, servers

QUESTIONS: dict[str, Callable[..., None]] = {
    "hardware": machine.hardware,
    "gpus": machine.gpus,
    "cores": machine.cores,
    "profile": machine.profile,
    "link": network.link,
    "shared-with": network.shared_with,
    "has-rdma-devices": network.has_rdma_devices,
    "can-listen": servers.can_listen,
    "port-to-start": servers.port_to_start,
    "started": servers.started,
    "head-answers": servers.head_answers,
    "revoke-leases": servers.revoke_leases,
    "nats-config": credentials.nats_config,
    "secure-etcd": credentials.secure_etcd,
    "listening": fleet.listening,
    "serving": fleet.serving,
    "both-lanes": fleet.both_lanes,
    "transferring": fleet.transferring,
}

if __name__ == "__main__":
    QUESTIONS[sys.argv[1]](*sys.argv[2:])
