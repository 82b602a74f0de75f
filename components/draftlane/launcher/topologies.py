"""A planner for each script. It checks the options, sets up, and gives each component its devices."""

import errno
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from draftlane.cluster.settings import LOOPBACK
from draftlane.errors import DraftlaneError, UsageError
from draftlane.launcher import devices, framework_worker, nats_etcd, nodes
from draftlane.launcher.devices import Share
from draftlane.launcher.nats_etcd import ETCD, NATS, PrivateServer
from draftlane.launcher.options import DRAFTER_FLAGS, DRAFTING_FLAGS, Options
from draftlane.launcher.output import say
from draftlane.launcher.plan import Goal, Plan, components
from draftlane.launcher.script import Script, installed_elsewhere

_FRONT = {"router": Share(), "frontend": Share()}
_CREDENTIALS = {NATS: "NATS_AUTH_TOKEN=SECRET", ETCD: "ETCD_AUTH_USERNAME=root ETCD_AUTH_PASSWORD=SECRET"}
_LANES_HINT = """\
With curl -i, the headers x-draftlane-lane and x-draftlane-route say where a request went, and why.
`draftlane status` compares the lanes, and `draftlane policy --lane plain --weight 5%` fixes one's share.

"""


def plain(script: Script, options: Options) -> Plan:
    if drafters := options.given(DRAFTER_FLAGS):
        raise UsageError(f"{drafters[-1].spelling} is for agg_spec_decoding.sh; agg.sh never speculates")
    return aggregated(script, replace(options, default_drafter=None))


def aggregated(script: Script, options: Options) -> Plan:
    if options.framework != "vllm":
        return _other_engine(script, options)
    _set_up_to_serve(script, options)
    share = devices.whole(options)
    private = nats_etcd.locate(LOOPBACK)
    missing = _not_installed(private)
    if not missing:
        return Plan(components(script, options, {"worker": share, **_FRONT}), private, Goal.SERVING)
    if options.request_plane == "nats":
        raise DraftlaneError(f"--request-plane nats needs NATS and etcd; {_how_to_get_servers(script)}")
    say(f"Found no {missing}, so `draftlane serve` runs everything in one process. No worker can join it")
    return Plan(components(script, options, {"server": share}))


def lanes(script: Script, options: Options) -> Plan:
    if options.value("--speculate") == "off":
        raise UsageError("--speculate off would make both lanes plain; name a drafter, or use agg.sh")
    plan = _two_workers(script, options, "speculating worker", "plain worker")
    return replace(plan, goal=Goal.BOTH_LANES, hint=_LANES_HINT)


def disaggregated(script: Script, options: Options) -> Plan:
    role = nodes.check_role(options)
    if role == "head":
        return _head(script, options)
    if role:
        return _worker_node(script, options, role)
    # A decode worker serves alone, so a healthy frontend does not show that the pair works.
    return replace(_two_workers(script, options, "prefill worker", "decode worker"), goal=Goal.TRANSFERRING)


TOPOLOGIES: Mapping[str, Callable[[Script, Options], Plan]] = {
    "plain": plain,
    "speculating": aggregated,
    "lanes": lanes,
    "disaggregated": disaggregated,
}


def _other_engine(script: Script, options: Options) -> Plan:
    framework_worker.check(script, options)
    _set_up_to_serve(script, options)
    parts = [*framework_worker.pair(script, options), *components(script, options, _FRONT)]
    return Plan(parts, _require_servers(script, options, LOOPBACK), Goal.SERVING)


def _two_workers(script: Script, options: Options, first: str, second: str) -> Plan:
    first_share, second_share = devices.halves(options)
    _set_up_to_serve(script, options)
    if first_share.shared_gpu:
        say(f"Both workers share GPU {first_share.shared_gpu}")
    shares = {first: first_share, second: second_share, **_FRONT}
    return Plan(components(script, options, shares), _require_servers(script, options, LOOPBACK))


def _head(script: Script, options: Options) -> Plan:
    link = nodes.head_link(options)
    _check_http_port(options)
    script.set_up(options)
    private = _require_servers(script, options, link.address)
    _require_credentials(private, link.address, options)
    join = f"bash launch/{script.path.name} --role prefill|decode --model MODEL"
    if all(os.environ[kind.variable] == kind.url(link.address) for kind in nats_etcd.KINDS):
        join += f" --head {link.address}"
    else:
        join += ", with this node's NATS_SERVER and ETCD_ENDPOINTS"
    return Plan(
        components(script, options, _FRONT, DRAFTLANE_NODE_ADDRESS=link.address),
        private,
        Goal.LISTENING,
        warning="KV transfers take no credentials, and by default nothing between nodes is encrypted: "
        f"whoever reaches {link.interface} can read prompts. That network must be private",
        hint=f"\nThe head is up at {options.frontend_url}, and serves once a decode worker joins. "
        f"On each node, with the same credentials, run:\n\n{join}\n\n",
    )


def _worker_node(script: Script, options: Options, role: str) -> Plan:
    link = nodes.worker_link(options)
    if not options.dry_run:
        nodes.check_can_join(options)
    script.set_up(options)
    say(
        f"Joining as a {role} worker for {options.model} on {options.hardware}, "
        f"from {link.address} on {link.interface}. `draftlane status` on the head shows the pairing"
    )
    if role == "prefill":
        options.refuse(
            ["--weight"], "is a lane's, and a prefill worker has none; give it to the decode workers"
        )
        for flag in options.given(DRAFTING_FLAGS):
            say(f"A prefill worker does not draft, so it goes without {flag.spelling}")
    variables = {"DRAFTLANE_NODE_ADDRESS": link.address, **nodes.network_variables(link, options)}
    return Plan(components(script, options, {f"{role} worker": devices.whole(options)}, **variables))


def _set_up_to_serve(script: Script, options: Options) -> None:
    _check_http_port(options)
    script.set_up(options)
    say(f"Serving {options.model} on {options.hardware}")


def _check_http_port(options: Options) -> None:
    """This comes first, or whatever holds the port could pass for our frontend."""
    if options.dry_run:
        return
    host, port = options.http_host, options.http_port
    try:
        nats_etcd.try_port(host, port)
    except OSError as error:
        problem = f"cannot listen on {host} port {port}: {error.strerror}; check --http-host and --http-port"
        if error.errno == errno.EADDRINUSE:
            problem = f"port {port} is in use; stop what holds it, or pass another --http-port"
        raise DraftlaneError(problem) from None


def _require_servers(script: Script, options: Options, host: str) -> list[PrivateServer]:
    """For a topology that one process cannot hold. What is missing is fetched into .venv."""
    private = nats_etcd.locate(host)
    missing = _not_installed(private)
    if not missing:
        return private
    if installed_elsewhere():
        raise DraftlaneError(f"not running and not on PATH: {missing}; {_how_to_get_servers(script)}")
    script.install("install_servers.sh", [], options.dry_run)
    fetched = script.venv_programs
    return [replace(each, program=each.program or str(fetched / each.kind.program)) for each in private]


def _require_credentials(private: Sequence[PrivateServer], host: str, options: Options) -> None:
    """A server that other machines can reach never starts open."""
    missing = [_CREDENTIALS[server.kind] for server in private if not server.is_closed]
    if not missing or nodes.is_loopback(host):
        return
    advice = (
        f"the servers on {host} need credentials. On every node, export {' '.join(missing)}; "
        "`openssl rand -hex 16` makes a secret"
    )
    if not options.dry_run:
        raise UsageError(advice)
    say(f"A real run would stop here: {advice}")


def _not_installed(private: Sequence[PrivateServer]) -> str:
    return " or ".join(server.kind.name for server in private if not server.program)


def _how_to_get_servers(script: Script) -> str:
    compose = f"docker compose -f {script.checkout}/dev/docker-compose.yml up -d"
    return f"put nats-server and etcd on PATH, or start them with `{compose}`"
