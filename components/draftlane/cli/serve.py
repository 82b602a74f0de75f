"""`draftlane serve`"""

import argparse
import json
import shlex
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from draftlane.cli import frontend, stderr_filter, worker
from draftlane.errors import UsageError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    worker.add_model_arguments(parser)
    frontend.add_http_arguments(parser)


def run(args: argparse.Namespace, engine_flags: list[str]) -> int:
    if args.role != "agg":
        raise UsageError(f"--role {args.role} needs a cluster. See launch/disagg_spec_decoding.sh.")
    stderr_filter.mute()
    listener, access, limits = frontend.listen(args)
    engine, config, worker_config = worker.prepare(args, engine_flags)

    from draftlane.cli.lifecycle import run_until_stopped
    from draftlane.cluster.connection import embed
    from draftlane.frontend.service import run_frontend
    from draftlane.router.service import start_router
    from draftlane.worker.service import run_worker

    @asynccontextmanager
    async def everything() -> AsyncIterator[None]:
        async with embed() as cluster, run_frontend(cluster, listener, access, limits) as front:
            await start_router(cluster.bus)
            async with run_worker(cluster, engine, config, worker_config):
                await front.until_ready()
                print(_ready(listener.url, worker_config.served_name, keyed=bool(access.api_key)), flush=True)
                yield
                await front.drain()

    run_until_stopped(everything())


def _ready(url: str, model: str, keyed: bool) -> str:
    prompt = "Write a poem about why Sakura trees are beautiful."
    body = json.dumps({"model": model, "messages": [{"role": "user", "content": prompt}], "max_tokens": 250})
    key = ' -H "Authorization: Bearer $DRAFTLANE_API_KEY"' if keyed else ""
    curl = f"curl {url}/v1/chat/completions -H 'Content-Type: application/json'{key} -d {shlex.quote(body)}"
    return f"\nReady: serving {model} on {url}. Try:\n\n  {curl}\n"
