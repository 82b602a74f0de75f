"""What a launch starts, in order, and when it is ready."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto

from draftlane.launcher.devices import Share
from draftlane.launcher.nats_etcd import ETCD, KINDS, PrivateServer, etcd_data
from draftlane.launcher.options import DRAFTING_FLAGS, SPECULATION_FLAGS, Options
from draftlane.launcher.output import say
from draftlane.launcher.script import Script


class Goal(Enum):
    """What the frontend must show before the launch counts as ready."""

    LISTENING = auto()
    SERVING = auto()
    BOTH_LANES = auto()
    TRANSFERRING = auto()


@dataclass(frozen=True)
class Component:
    name: str
    command: Sequence[str]
    variables: Mapping[str, str]
    """Those that the launcher has chosen for it."""
    shares_gpu: bool = False
    ready_with: str | None = None
    """For one that is not ours, and so has no ready file: the component whose start proves its own."""


@dataclass(frozen=True)
class Plan:
    components: Sequence[Component]
    servers: Sequence[PrivateServer] | None = None
    """Those to start first. None where the launch has no say in them."""
    goal: Goal | None = None
    warning: str | None = None
    """Said before the components start."""
    hint: str = ""
    """Printed once the goal is reached."""

    @property
    def server_variables(self) -> dict[str, str]:
        return {server.kind.variable: server.url for server in self.servers or ()}

    def announce_servers(self) -> Iterator[PrivateServer]:
        """Says what happens about each kind of server, as it yields the private ones."""
        if self.servers is None:
            return
        private = {server.kind: server for server in self.servers}
        for kind in KINDS:
            if kind not in private:
                say(f"Using the {kind.name} that is already running")
                continue
            data = f", data in {etcd_data(private[kind])}" if kind is ETCD else ""
            say(f"Starting {kind.name}: {kind.variable}={private[kind].url}{data}")
            yield private[kind]


def components(
    script: Script, options: Options, shares: Mapping[str, Share], **variables: str
) -> list[Component]:
    """Those of the script that `shares` names, in that order."""
    return [
        Component(
            name,
            fill(name, script, options, share, {}),
            {**variables, **share.variables},
            shares_gpu=share.shared_gpu is not None,
        )
        for name, share in shares.items()
    ]


def fill(
    name: str, script: Script, options: Options, share: Share, more: Mapping[str, Sequence[str]]
) -> list[str]:
    """Fills in a line of the script. launch/lib/launch.sh explains the placeholders."""
    placeholders: dict[str, Sequence[str]] = {
        "draftlane": [script.draftlane],
        "MODEL": [options.model],
        "HOST": [options.http_host],
        "PORT": [str(options.http_port)],
        "PLANE": [options.request_plane],
        "FRONTEND_FLAGS": options.frontend_flags(),
        "WORKER_FLAGS": options.worker_flags(),
        "PREFILL_FLAGS": options.worker_flags(without={*DRAFTING_FLAGS, "--weight"}),
        "PLAIN_FLAGS": options.worker_flags(without={*SPECULATION_FLAGS, "--lane"}),
        "DEVICE_FLAGS": share.flags,
        **more,
    }
    return [filled for word in script.templates[name] for filled in placeholders.get(word, [word])]
