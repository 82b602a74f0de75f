"""`draftlane router`"""

import argparse
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from draftlane.cluster.settings import Servers


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "It needs only NATS_SERVER."


def run(args: argparse.Namespace, vllm_flags: list[str]) -> int:
    from draftlane.cli.lifecycle import run_until_stopped
    from draftlane.cluster.bus import connect_nats
    from draftlane.router.service import start_router

    @asynccontextmanager
    async def router() -> AsyncIterator[None]:
        async with connect_nats(Servers.from_environment()) as bus:
            await start_router(bus)
            yield

    run_until_stopped(router())
