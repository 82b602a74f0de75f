"""Prints a plan: each command as it would be typed, with the variables that steer it. Secrets are masked."""

import os
import re
from pathlib import Path
from shlex import quote

from draftlane.engines.vllm.command_line import server_flags
from draftlane.engines.vllm.command_line.flag_problems import flag_problems
from draftlane.engines.vllm.command_line.flag_table import table_of
from draftlane.engines.vllm.command_line.lora_modules import read_adapters
from draftlane.engines.vllm.plan import capabilities
from draftlane.launcher.nats_etcd import KINDS
from draftlane.launcher.options import NARGS, SECRETS, Options
from draftlane.launcher.output import say, show_command
from draftlane.launcher.plan import Plan
from draftlane.planning import recipes
from draftlane.planning.finding import raise_errors

_SECRETS = (
    *SECRETS.values(),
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


def check_flags(options: Options) -> None:
    """Refuses what the worker or the frontend would, as far as the flags alone tell."""
    if options.value("--engine") not in ("", "vllm") or options.framework != "vllm":
        return
    table = table_of(capabilities.planned_for(options.hardware).version)
    flags = options.flags.without(*(flag.removeprefix("--") for flag in NARGS))
    server_flags.refuse_unserved(flags.without(*server_flags.FRONTEND))
    read_adapters(flags)
    if not options.given(["--skip-check"]):
        build = capabilities.build_for(options.hardware)
        raise_errors(flag_problems(flags, table, is_exact=build is None or build.is_known))


def show(plan: Plan, options: Options) -> None:
    for server in plan.announce_servers():
        show_command(server.command(Path("PRIVATE_FOLDER")))
    if plan.warning:
        say(plan.warning)
    shared = _masked_variables(plan)
    for component in plan.components:
        variables = dict(component.variables)
        if component.command[1] in ("worker", "serve") and options.framework == "vllm":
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
    defaults = recipes.default_env(options.hardware, recipes.find(options.model))
    return {name: os.environ.get(name, value) for name, value in defaults.items()}
