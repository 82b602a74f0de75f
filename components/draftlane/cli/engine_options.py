"""The flags that choose a model and its drafter, shared by every command that plans an engine."""

import argparse
import hashlib
import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from draftlane import files
from draftlane.cli import options
from draftlane.planning.args import EngineArgs
from draftlane.planning.flags import Flags
from draftlane.planning.hardware import Hardware
from draftlane.planning.kv_format import Connector, Role

_CONNECTORS = {connector.name.lower(): connector for connector in Connector}


def add_arguments(parser: argparse.ArgumentParser, default_model: str | None = None) -> None:
    """`default_model` is for the help. With one, MODEL may be left out, and is then empty."""
    about = "a name on the Hugging Face hub, or a folder"
    if default_model:
        parser.add_argument(
            "model", metavar="MODEL", nargs="?", default="", help=f"{about}; default: {default_model}"
        )
    else:
        parser.add_argument("model", metavar="MODEL", help=about)
    add_target_arguments(parser)
    group = parser.add_argument_group("drafter")
    group.add_argument(
        "--speculate",
        metavar="METHOD",
        help="auto (the default), off, ngram, suffix, mtp, or with a drafter: mtp:DRAFT, eagle3:DRAFT, "
        "dflash:DRAFT, dspark:DRAFT, draft:DRAFT",
    )
    group.add_argument(
        "--speculative-config",
        "--speculative_config",
        metavar="JSON",
        help="vLLM's own form, in place of --speculate; its num_speculative_tokens is the ceiling",
    )
    group.add_argument(
        "--depth",
        type=_depth,
        metavar="auto|N",
        help="tokens drafted per step; auto (the default) chooses at every step",
    )
    group.add_argument("--max-depth", type=_ceiling, metavar="N", help="the most that auto may draft")
    group.add_argument(
        "--ngram-memory",
        type=options.memory_size,
        metavar="SIZE",
        help="RAM in which the n-gram drafter remembers earlier answers; default: 512MiB; 0 turns that off",
    )
    group.add_argument(
        "--mix-ngram",
        action=argparse.BooleanOptionalAction,
        help="fuse n-gram drafts with a model drafter's; default: on, except with --speculative-config",
    )


def add_memory_arguments(parser: argparse.ArgumentParser) -> None:
    """Only for what serves users. A measurement must neither draw on their answers nor add to them."""
    options.add_share_memory(parser)
    parser.add_argument(
        "--ngram-state",
        type=_writable_folder,
        metavar="DIR",
        help="keep the n-gram drafter's memory, which holds users' answers, across restarts. "
        "Workers can share the folder",
    )


def add_target_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("engine", "Flags that are not listed here go to vLLM.")
    group.add_argument("--config", metavar="FILE", help="flags in YAML, as `vllm serve` reads them")
    group.add_argument(
        "--hardware", choices=[kind.value for kind in Hardware], type=str.lower, help="default: detected"
    )
    group.add_argument(
        "--chat-template",
        "--chat_template",
        type=template_file,
        metavar="FILE",
        help="in place of the model's own",
    )
    group.add_argument(
        "--tool-call-parser",
        "--tool_call_parser",
        metavar="NAME",
        help="by Dynamo's name or vLLM's, or none; default: the recipe's",
    )
    group.add_argument(
        "--reasoning-parser", "--reasoning_parser", metavar="NAME", help="likewise, for reasoning"
    )
    group.add_argument(
        "--role",
        choices=[role.value for role in Role],
        default="agg",
        help="agg (the default) prefills and decodes",
    )
    group.add_argument(
        "--connector", choices=_CONNECTORS, help="what carries KV from prefill to decode; default: nixl"
    )
    group.add_argument(
        "--kv-offloading-dir",
        type=_writable_folder,
        metavar="DIR",
        help="with vLLM's --kv-offloading-size, also keep KV on disk. Nothing there is ever deleted",
    )
    group.add_argument("--skip-check", action="store_true", help="start even if `draftlane check` objects")
    parser.set_defaults(engine=None, ngram_state=None, share_memory="user")


def engine_args(args: argparse.Namespace, engine_flags: Flags) -> EngineArgs:
    """For a parser that was given `add_arguments`."""
    return replace(
        target_args(args, engine_flags),
        speculate=args.speculate,
        speculative_config=args.speculative_config,
        depth=args.depth,
        max_depth=args.max_depth,
        ngram_memory=args.ngram_memory,
        mix_ngram=args.mix_ngram,
        ngram_state=args.ngram_state,
        shares_all_memory=args.share_memory == "all",
    )


def target_args(args: argparse.Namespace, engine_flags: Flags) -> EngineArgs:
    """For a parser that was given `add_target_arguments` and a MODEL. The drafter is left at `auto`."""
    engine = args.engine
    if engine is None:  # A command that starts servers takes `--engine` among the flags for them.
        engine, engine_flags = engine_flags.text("engine") or "vllm", engine_flags.without("engine")
    return EngineArgs(
        model=args.model,
        engine=engine,
        engine_flags=engine_flags,
        hardware=Hardware(args.hardware) if args.hardware else None,
        chat_template=args.chat_template,
        tool_call_parser=args.tool_call_parser,
        reasoning_parser=args.reasoning_parser,
        role=Role(args.role),
        connector=_CONNECTORS.get(args.connector),
        kv_offloading_dir=args.kv_offloading_dir,
        skip_check=args.skip_check,
    )


def template_file(text: str) -> Path:
    """It is read again later, which would find a pipe empty."""
    is_inline = "{{" in text or "{%" in text  # vLLM also takes the template itself.
    with suppress(OSError, UnicodeError):
        path = _saved_template(text) if is_inline else Path(text).absolute()
        if path.is_file():
            path.read_text("utf-8")
            return path
    raise argparse.ArgumentTypeError(f"{text} is not a file of text that can be read")


def _saved_template(text: str) -> Path:
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "draftlane" / "templates"
    path = folder / f"{hashlib.sha256(text.encode()).hexdigest()[:16]}.jinja"
    files.replace(path, text)
    return path


def _writable_folder(text: str) -> Path:
    """It is made when the engine starts."""
    if not text.strip():
        raise argparse.ArgumentTypeError("it is empty; name a folder")
    folder = Path(os.path.expanduser(text)).absolute()  # noqa: PTH111 (Path's raises for an unknown user)
    existing = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
    if not (existing.is_dir() and os.access(existing, os.W_OK | os.X_OK)):
        raise argparse.ArgumentTypeError(f"{existing} is not a folder that this user can write to")
    return folder


def _depth(text: str) -> int | None:
    return None if options.depth(text) == "auto" else int(text)


def _ceiling(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 up; or use --speculate off")
    return int(text)
