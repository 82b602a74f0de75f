"""`draftlane frontend`"""

import argparse
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING

from draftlane.cli import chatter, options
from draftlane.cluster.settings import LOOPBACK, Servers
from draftlane.frontend.listener import Listener

if TYPE_CHECKING:
    from draftlane.frontend.access import Access


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_http_arguments(parser)
    options.add_request_plane(parser)


def add_http_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("frontend")
    group.add_argument("--http-host", default=LOOPBACK, metavar="HOST", help="default: loopback")
    group.add_argument(
        "--http-port",
        type=options.port,
        default=options.default_port(),
        metavar="PORT",
        help="default: DYN_HTTP_PORT, or 8000",
    )
    group.add_argument(
        "--api-key",
        default=os.environ.get("DRAFTLANE_API_KEY"),
        metavar="KEY",
        help="required on every route but /health; DRAFTLANE_API_KEY keeps it out of the process list",
    )
    group.add_argument(
        "--admin-key",
        default=os.environ.get("DRAFTLANE_ADMIN_KEY"),
        metavar="KEY",
        help="required to change policy; beyond loopback nobody can without it. Or DRAFTLANE_ADMIN_KEY",
    )


def listen(args: argparse.Namespace) -> tuple[Listener, "Access"]:
    from draftlane.frontend.access import Access

    listener = Listener.bind(args.http_host, args.http_port)
    return listener, Access(listener.exposed, args.api_key, args.admin_key)


def run(args: argparse.Namespace, vllm_flags: list[str]) -> int:
    chatter.mute()
    listener, access = listen(args)

    from draftlane.cli.lifecycle import run_until_stopped
    from draftlane.cluster.connection import join
    from draftlane.frontend.service import run_frontend

    @asynccontextmanager
    async def frontend() -> AsyncIterator[None]:
        async with (
            join(Servers.from_environment(), args.request_plane) as cluster,
            run_frontend(cluster, listener, access),
        ):
            yield

    run_until_stopped(frontend())
