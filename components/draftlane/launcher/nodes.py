"""A node's part in a cluster that spans machines, and how it reaches the others."""

import fcntl
import os
import re
import socket
from contextlib import suppress
from dataclasses import dataclass
from ipaddress import ip_address
from pathlib import Path

from draftlane.errors import DraftlaneError, UsageError
from draftlane.launcher.nats_etcd import KINDS, NATS
from draftlane.launcher.options import (
    FOR_FRONTEND_AND_WORKER,
    FRONTEND_FLAGS,
    HTTP_FLAGS,
    NODE_FLAGS,
    Options,
    long_name,
)
from draftlane.planning.hardware import Hardware

_HEAD_FLAGS = (
    HTTP_FLAGS | FRONTEND_FLAGS | {"--role", "--interface", "--hardware", "--request-plane", "--dry-run"}
)
_SIOCGIFADDR = 0x8915
_RDMA_DEVICES = Path("/sys/class/infiniband")


@dataclass(frozen=True)
class Link:
    interface: str
    address: str
    """Where the other nodes reach this one."""


def check_role(options: Options) -> str:
    """Returns it. It is empty when everything runs on this machine."""
    role, head, adapters = options.value("--role"), options.value("--head"), options.value("--rdma-devices")
    if not role:
        options.refuse(NODE_FLAGS, "is for a cluster of nodes; add --role head, prefill or decode")
    elif role == "head":
        flags = set(map(long_name, options.flags))
        options.refuse(flags - _HEAD_FLAGS, "is for --role prefill or decode; a head runs no model")
        if not options.value("--interface"):
            raise UsageError(
                "--role head needs --interface, this node's link to the workers' private network"
            )
    elif role in ("prefill", "decode"):
        options.refuse(
            HTTP_FLAGS | FRONTEND_FLAGS - FOR_FRONTEND_AND_WORKER,
            "is for --role head; a worker serves no HTTP",
        )
        if not head and not all(os.environ.get(kind.variable) for kind in KINDS):
            raise UsageError(f"--role {role} needs --head ADDRESS, or both NATS_SERVER and ETCD_ENDPOINTS")
    else:
        raise UsageError(f"--role is '{role}'; use head, prefill or decode, or leave it out for one machine")
    if head and not re.fullmatch(r"[A-Za-z0-9.-]+", head):
        raise UsageError(
            f"--head is '{head}'; give a host name or IPv4 address. "
            "For other ports, set NATS_SERVER and ETCD_ENDPOINTS instead"
        )
    if adapters and not re.fullmatch(r"[\w.-]+(,[\w.-]+)*", adapters):
        raise UsageError(
            f"--rdma-devices is '{adapters}'; list names from `ibv_devices`, as in mlx5_0,mlx5_1"
        )
    return role


def head_link(options: Options) -> Link:
    """Also points NATS_SERVER and ETCD_ENDPOINTS at this node, unless the operator has set them."""
    link = _named_link(options.value("--interface"))
    for kind in KINDS:
        os.environ[kind.variable] = os.environ.get(kind.variable) or kind.url(link.address)
        if not is_loopback(link.address) and any(is_loopback(url.hostname) for url in kind.addresses()):
            raise UsageError(
                f"{kind.variable} is on loopback, out of other nodes' reach; unset it, or use {link.address}"
            )
    return link


def worker_link(options: Options) -> Link:
    """The named one, or else the one that leads to the head. Also points the servers' variables at --head."""
    if head := options.value("--head"):
        os.environ.update({kind.variable: kind.url(head) for kind in KINDS})
    if interface := options.value("--interface"):
        link = _named_link(interface)
        if is_loopback(link.address) and not is_loopback(_address_towards_head()):
            raise UsageError(
                f"the head cannot reach this worker on --interface {interface}; leave that flag out"
            )
        return link
    source = _address_towards_head()
    for link in _links():
        if link.address == source:
            return link
    raise DraftlaneError(
        f"the head is reached from {source}, a second address; give --interface {_choices()}"
    )


def network_variables(link: Link, options: Options) -> dict[str, str]:
    """Keeps the libraries under vLLM on the chosen links. Left alone they may take a public one."""
    hardware, adapters = options.hardware, options.value("--rdma-devices")
    names = ["GLOO_SOCKET_IFNAME"]
    if hardware is not Hardware.CPU:
        names.append("NCCL_SOCKET_IFNAME")
    elif not adapters:  # On a GPU this would hide the RDMA adapters that UCX finds by itself.
        names.append("UCX_NET_DEVICES")
    if hardware.is_rocm:
        names.append("MORI_SOCKET_IFNAME")
    variables = {name: os.environ.get(name) or link.interface for name in names}
    if adapters:
        variables["UCX_NET_DEVICES"] = ",".join(f"{adapter}:1" for adapter in adapters.split(","))
        if hardware.is_rocm:
            variables["MORI_RDMA_DEVICES"] = adapters
    return variables


def check_can_join(options: Options) -> None:
    present = sorted(path.name for path in _RDMA_DEVICES.glob("*"))
    missing = [name for name in options.value("--rdma-devices").split(",") if name and name not in present]
    if missing:
        raise UsageError(
            f"--rdma-devices names {', '.join(missing)}, and this node has {', '.join(present) or 'none'}; "
            "see `ibv_devices`"
        )
    for kind in KINDS:
        if not kind.is_running():
            raise DraftlaneError(
                f"the head does not answer at {kind.describe_addresses()}; start it with --role head, "
                "and check --head and the firewall"
            )


def is_loopback(host: str | None) -> bool:
    try:
        return ip_address(host or "").is_loopback
    except ValueError:
        return host == "localhost"


def _named_link(interface: str) -> Link:
    for link in _links():
        if link.interface == interface:
            return link
    raise UsageError(f"--interface {interface} does not exist or has no IPv4 address; use {_choices()}")


def _choices() -> str:
    return "one of " + ", ".join(f"{link.interface} ({link.address})" for link in _links())


def _links() -> list[Link]:
    links = []
    with socket.socket(type=socket.SOCK_DGRAM) as handle:
        for _, name in socket.if_nameindex():
            with suppress(OSError):  # It has no address.
                answer = fcntl.ioctl(handle, _SIOCGIFADDR, name.encode().ljust(40, b"\0"))
                links.append(Link(name, socket.inet_ntoa(answer[20:24])))
    return links


def _address_towards_head() -> str:
    head = NATS.addresses()[0].hostname
    with socket.socket(type=socket.SOCK_DGRAM) as handle:
        try:
            handle.connect((head, NATS.default_port))  # This picks a route, and sends nothing.
        except OSError as error:
            raise DraftlaneError(
                f"this node has no way to the head, {head}: {error.strerror}; check --head"
            ) from None
        return str(handle.getsockname()[0])
