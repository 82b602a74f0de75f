"""`draftlane estimate`"""

import argparse
import json
from dataclasses import asdict
from typing import TYPE_CHECKING

from draftlane.cli import engine_options, options, workload
from draftlane.cli.table import table
from draftlane.errors import UsageError
from draftlane.planning.flags import Flags
from draftlane.speculation.methods import NgramConfig
from draftlane.tuning.prompts import PromptFile

if TYPE_CHECKING:
    from draftlane.tuning.estimate.run import Estimate

_CAVEAT = """\
This is an estimate: no model ran. A step is taken to cost 1, plus the token cost for each token that it
verifies. For an 8B model on an H100, 1% is about 4 requests at once, and 5% about 20. Prefill is left
out, and the memory starts empty. `draftlane tune` measures the real gain."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", nargs="?", metavar="MODEL", help="a folder or hub name; only its tokenizer is read"
    )
    workload.add_files(parser, "--transcripts", "requests with their answers, or agents' logs", required=True)
    workload.add_field(parser)
    parser.add_argument(
        "--ngram-memory",
        type=options.memory_size,
        default=NgramConfig.memory_bytes,
        metavar="SIZE",
        help="as for serve; default: 512MiB",
    )
    parser.add_argument(
        "--chat-template",
        type=engine_options.template_file,
        metavar="FILE",
        help="in place of the model's own",
    )
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def run(args: argparse.Namespace, vllm_flags: Flags) -> int:
    from draftlane.tuning.estimate.run import estimate

    if args.model is None:  # It came last, where it looks like one more file.
        args.model = str(args.transcripts.pop())
    if not args.transcripts:
        raise UsageError("Name a MODEL, before --transcripts.")
    template = args.chat_template.read_text("utf-8") if args.chat_template else None
    files = [PromptFile(path, args.prompt_field) for path in args.transcripts]
    result = estimate(args.model, files, args.ngram_memory, template)
    if args.json:
        print(json.dumps({"estimate": True, **asdict(result)}, indent=2))
    else:
        print(render(result))
    return 0


def render(result: "Estimate") -> str:
    header = ("load", "token cost", "tokens a step", "drafted a step", "accepted", "estimated speed-up")
    rows = [
        (
            each.load,
            f"{each.token_cost:.0%}",
            f"{each.tokens_per_step:.2f}",
            f"{each.drafted_per_step:.1f}",
            None if each.acceptance is None else f"{each.acceptance:.0%}",
            f"{each.speedup:.2f}x",
        )
        for each in result.loads
    ]
    title = (
        f"{result.model} with the n-gram drafter (conversations: {result.conversations:,}, "
        f"answers: {result.answers:,}, decoded tokens: {result.decoded_tokens:,})"
    )
    return "\n\n".join([title, table([header, *rows], "  "), _CAVEAT])
