"""`draftlane serve`"""

import argparse
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from draftlane.cli import frontend, probes, stderr_filter, worker
from draftlane.errors import UsageError
from draftlane.launcher.output import example_request
from draftlane.planning.flags import Flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    worker.add_model_arguments(parser)
    frontend.add_http_arguments(parser)
    probes.add_arguments(parser)


def run(args: argparse.Namespace, engine_flags: Flags) -> int:
    if args.role != "agg":
        raise UsageError(f"--role {args.role} needs a cluster. See launch/disagg_spec_decoding.sh.")
    if args.engine == "dynamo":
        raise UsageError(
            "--engine dynamo needs a cluster. Use `draftlane worker`, beside `draftlane frontend`."
        )
    stderr_filter.mute()
    worker.validate(args, engine_flags)
    if args.headless:
        worker.run_headless(args, engine_flags)
    args.otlp_traces_endpoint = engine_flags.text("otlp-traces-endpoint")  # vLLM uses it too.
    listener, access, limits = frontend.listen(args)
    state = probes.listen(args)
    engine, config, worker_config = worker.prepare(args, engine_flags)

    from draftlane.cli.api_servers import Launch, run_api_servers
    from draftlane.cli.lifecycle import run_until_stopped
    from draftlane.frontend.http.reloader import Reloader
    from draftlane.frontend.service import import_vllm
    from draftlane.router.service import run_router
    from draftlane.worker.service import run_worker

    import_vllm(runs_engine=engine.name == "vllm")
    launch, reloader = Launch(args, listener, access, limits, servers=None), Reloader(access, listener.tls)

    @asynccontextmanager
    async def everything() -> AsyncIterator[probes.Component]:
        async with run_api_servers(launch, reloader) as api_servers:
            cluster, front = api_servers.cluster, api_servers.first
            async with run_router(cluster.bus), run_worker(cluster, engine, config, worker_config):
                await front.until_ready()
                url, model = listener.url, worker_config.served_name
                curl = example_request(url, model, needs_key=access.needs_key)
                print(f"\nReady: serving {model} on {url}. Try:\n\n  {curl}\n", flush=True)
                yield front
                await api_servers.drain()

    run_until_stopped(everything(), state, reloader.on_hangup)
