"""`draftlane frontend`"""

import argparse
import logging
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import fields, replace
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from draftlane.cli import http_options, options, probes, stderr_filter
from draftlane.cluster.settings import LOOPBACK, Servers
from draftlane.errors import DraftlaneError, UsageError
from draftlane.frontend.http.limits import Limits
from draftlane.frontend.http.listener import Listener
from draftlane.planning.flags import Flags

if TYPE_CHECKING:
    from draftlane.frontend.http.auth import Access
    from draftlane.frontend.recorder import RecordSettings

log = logging.getLogger(__name__)

MAX_API_SERVERS = 64


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_http_arguments(parser)
    parser.add_argument(
        "--otlp-traces-endpoint", metavar="URL", help="send each request's spans there; give workers the same"
    )
    options.add_request_plane(parser)
    probes.add_arguments(parser)


def add_http_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("frontend")
    group.add_argument("--http-host", "--host", metavar="HOST", help="default: loopback, unlike vLLM")
    group.add_argument(
        "--http-port",
        "--port",
        type=options.port,
        default=options.default_port(),
        metavar="PORT",
        help="default: DYN_HTTP_PORT, or 8000",
    )
    group.add_argument(
        "--api-key",
        default=os.environ.get("DRAFTLANE_API_KEY") or os.environ.get("VLLM_API_KEY"),
        metavar="KEY",
        help="one or several, required on all but the probes. Or DRAFTLANE_API_KEY, or VLLM_API_KEY",
    )
    group.add_argument(
        "--api-keys-file",
        type=Path,
        metavar="FILE",
        help="YAML or JSON with `name: key` for each team, or its limits too. It is read as it changes",
    )
    group.add_argument(
        "--metrics-key",
        default=os.environ.get("DRAFTLANE_METRICS_KEY"),
        metavar="KEY",
        help="reads /metrics, and nothing else. Or DRAFTLANE_METRICS_KEY",
    )
    group.add_argument(
        "--admin-key",
        default=os.environ.get("DRAFTLANE_ADMIN_KEY"),
        metavar="KEY",
        help="required to change policy; beyond loopback nobody can without it. Or DRAFTLANE_ADMIN_KEY",
    )
    group.add_argument(
        "--api-server-count",
        "-asc",
        type=_process_count,
        default=1,
        metavar="N",
        help="processes that share the port, the limits and the metrics; default: 1",
    )
    group.add_argument(
        "--remote-prefill",
        choices=("auto", "always"),
        default="auto",
        help="auto (the default) skips a prefill worker that is busy, or if the history is cached on decode",
    )
    options.add_share_memory(parser)
    group = parser.add_argument_group("recording")
    group.add_argument("--record", type=Path, metavar="DIR", help="write requests and their answers there")
    group.add_argument(
        "--record-sample",
        type=options.share,
        metavar="SHARE",
        help="of conversations, as in 10%%; default: all",
    )
    group.add_argument(
        "--record-max-size", type=options.memory_size, metavar="SIZE", help="stop at this; default: 1GiB"
    )
    http_options.add_arguments(parser)
    group = parser.add_argument_group("limits")
    for limit in fields(Limits):
        meaning = limit.metadata["help"]
        if limit.default is not None:
            meaning += "; default: %(default)s"
        group.add_argument(
            "--" + limit.name.replace("_", "-"),
            type=options.count,
            default=limit.default,
            metavar="N",
            help=meaning,
        )


def _process_count(text: str) -> int:
    if not text.isdecimal() or int(text) > MAX_API_SERVERS:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number from 1 to {MAX_API_SERVERS}")
    return int(text)


def validate(args: argparse.Namespace) -> "Access":
    """Refuses what is wrong with the frontend's flags, and opens no socket. Returns the keys."""
    from draftlane.frontend.http.auth import Access
    from draftlane.frontend.http.keys_file import read_keys_file
    from draftlane.frontend.teams.team import Sharing

    if not args.api_server_count:
        raise UsageError("--api-server-count is 0. Use 1 or more, or --headless for an engine with no API.")
    http_options.tls(args)
    http_options.middleware(args)
    named_keys = read_keys_file(args.api_keys_file) if args.api_keys_file else {}
    record_settings(args)
    return Access(
        exposed=False,
        api_key=args.api_key,
        admin_key=args.admin_key,
        metrics_key=args.metrics_key,
        named_keys=named_keys,
        allowed_origins=args.allowed_origins,
        keys_file=args.api_keys_file,
        sharing=Sharing(args.share_memory),
    )


def record_settings(args: argparse.Namespace) -> "RecordSettings | None":
    from draftlane.frontend.recorder import RecordSettings

    if args.record is None:
        if args.record_sample is not None or args.record_max_size is not None:
            raise UsageError("--record-sample and --record-max-size need --record DIR.")
        return None
    if 0 in (args.record_sample, args.record_max_size):
        raise UsageError(
            "With --record-sample or --record-max-size at 0, nothing is recorded. Drop --record."
        )
    return RecordSettings(args.record, args.record_sample or 1.0, args.record_max_size or 2**30)


def listen(args: argparse.Namespace) -> tuple[Listener, "Access", Limits]:
    access = validate(args)
    if find_spec("vllm") is None:
        raise DraftlaneError(
            "A frontend renders prompts with vLLM, which is not installed. Any build will do, even beside a "
            "GPU. In Draftlane's checkout, run `bash dev/setup.sh --hardware cpu` or `pip install '.[cpu]'`."
        )
    if record := record_settings(args):
        record.prepare()
    http_options.configure_logs(args)
    host = LOOPBACK if args.http_host is None else args.http_host
    listener = Listener.bind(host, args.http_port, http_options.tls(args), http_options.middleware(args))
    if args.http_host is None:
        log.info("Only this machine can connect. `--host 0.0.0.0` listens on every address, as vLLM does.")
    limits = Limits(**{limit.name: getattr(args, limit.name) for limit in fields(Limits)})
    return listener, replace(access, exposed=listener.exposed), limits


def run(args: argparse.Namespace, vllm_flags: Flags) -> int:
    stderr_filter.mute()
    listener, access, limits = listen(args)
    state = probes.listen(args)

    from draftlane.cli.api_servers import Launch, run_api_servers
    from draftlane.cli.lifecycle import run_until_stopped
    from draftlane.frontend.http.reloader import Reloader
    from draftlane.frontend.service import import_vllm

    import_vllm(runs_engine=False)
    reloader = Reloader(access, listener.tls)

    @asynccontextmanager
    async def frontend() -> AsyncIterator[probes.Component]:
        launch = Launch(args, listener, access, limits, Servers.from_environment())
        async with run_api_servers(launch, reloader) as running:
            yield running.first

    run_until_stopped(frontend(), state, reloader.on_hangup)
