"""Prints a plan: each command as it would be typed, with the variables that steer it. Secrets are masked."""

import os
import re
from pathlib import Path

from draftlane.engines.vllm.hardware_env import default_env
from draftlane.launcher.options import SECRET_FLAGS, Options
from draftlane.launcher.output import quote, say, show_command
from draftlane.launcher.plan import Plan
from draftlane.launcher.servers import KINDS
from draftlane.planning import recipes

_SECRETS = (
    *SECRET_FLAGS.values(),
    "HUGGING_FACE_HUB_TOKEN",
    "NATS_AUTH_TOKEN",
    "NATS_AUTH_USERNAME",
    "NATS_AUTH_PASSWORD",
    "ETCD_AUTH_USERNAME",
    "ETCD_AUTH_PASSWORD",
    "ETCD_AUTH_CA",
    "ETCD_AUTH_CLIENT_CERT",
    "ETCD_AUTH_CLIENT_KEY",
)


def show(plan: Plan, options: Options) -> None:
    for server in plan.announce_servers():
        show_command(server.command(Path("PRIVATE_FOLDER")))
    if plan.warning:
        say(plan.warning)
    shared = _masked_variables(plan)
    for component in plan.components:
        variables = dict(component.variables)
        if component.command[1] in ("worker", "serve"):
            variables |= _hardware_variables(options)
        show_command(
            component.command, [*shared, *(f"{name}={quote(value)}" for name, value in variables.items())]
        )


def _masked_variables(plan: Plan) -> list[str]:
    env = os.environ | plan.server_variables
    addresses = [
        f"{kind.variable}={_without_login(env[kind.variable])}" for kind in KINDS if env.get(kind.variable)
    ]
    return addresses + [f"{name}=***" for name in _SECRETS if env.get(name)]


def _without_login(urls: str) -> str:
    return re.sub(r"[^/,]*@", "***@", urls)


def _hardware_variables(options: Options) -> dict[str, str]:
    """The worker sets these itself, unless the operator has."""
    defaults = default_env(options.hardware, recipes.find(options.model))
    return {name: os.environ.get(name, value) for name, value in defaults.items()}
