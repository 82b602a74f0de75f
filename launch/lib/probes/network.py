"""How this node reaches the others."""

import fcntl
import socket
from contextlib import suppress
from ipaddress import IPv4Address
from pathlib import Path

from probes.basics import fail
from probes.servers import DEFAULT_PORTS, addresses

_SIOCGIFADDR = 0x8915
_RDMA_DEVICES = Path("/sys/class/infiniband")


def link(role: str, interface: str) -> None:
    """Prints an interface and its address: the named one, or else the one that leads to the head."""
    links = _links()
    choices = ", ".join(f"{name} ({address})" for name, address in links.items())
    if not interface:
        source = _address_towards_head()
        interface = next((name for name, address in links.items() if address == source), "")
        if not interface:
            fail(f"the head is reached from {source}, a second address; give --interface one of {choices}")
    if interface not in links:
        fail(f"--interface {interface} does not exist or has no IPv4 address; use one of {choices}", status=2)
    if role != "head" and _is_loopback(links[interface]) and not _is_loopback(_address_towards_head()):
        fail(f"the head cannot reach this worker on --interface {interface}; leave that flag out", status=2)
    print(interface, links[interface])


def shared_with(address: str) -> None:
    """Refuses a head whose servers no other node could reach."""
    for variable in DEFAULT_PORTS:
        if not _is_loopback(address) and any(_is_loopback(url.hostname) for url in addresses(variable)):
            fail(f"{variable} is on loopback, out of other nodes' reach; unset it, or use {address}", 2)


def has_rdma_devices(listed: str) -> None:
    present = sorted(path.name for path in _RDMA_DEVICES.glob("*"))
    if missing := [name for name in listed.split(",") if name not in present]:
        fail(
            f"--rdma-devices names {', '.join(missing)}, and this node has {', '.join(present) or 'none'}; "
            "see `ibv_devices`",
            status=2,
        )


def _links() -> dict[str, str]:
    links = {}
    with socket.socket(type=socket.SOCK_DGRAM) as handle:
        for _, name in socket.if_nameindex():
            with suppress(OSError):  # it has no address
                answer = fcntl.ioctl(handle, _SIOCGIFADDR, name.encode().ljust(40, b"\0"))
                links[name] = socket.inet_ntoa(answer[20:24])
    return links


def _address_towards_head() -> str:
    head = addresses("NATS_SERVER")[0].hostname
    with socket.socket(type=socket.SOCK_DGRAM) as handle:
        try:
            handle.connect((head, DEFAULT_PORTS["NATS_SERVER"]))  # picks a route, and sends nothing
        except OSError as error:
            fail(f"this node has no way to the head, {head}: {error.strerror}; check --head")
        return str(handle.getsockname()[0])


def _is_loopback(host: str | None) -> bool:
    try:
        return IPv4Address(host).is_loopback
    except ValueError:
        return host in ("localhost", "::1")
