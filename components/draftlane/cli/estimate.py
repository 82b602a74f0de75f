"""`draftlane estimate`"""

import argparse
import json
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

from draftlane.cli import engine_options, options
from draftlane.cli.table import table
from draftlane.speculation.methods import NgramConfig

if TYPE_CHECKING:
    from draftlane.tuning.estimate.run import Estimate

_CAVEAT = """\
This is an estimate: no model ran. A step is taken to cost 1, plus the token cost for each token that it
verifies. For an 8B model on an H100, 1% is about 4 requests at once, and 5% about 20. Prefill is left
out, and the memory starts empty. `draftlane tune` measures the real gain."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a folder or hub name; only its tokenizer is read")
    parser.add_argument(
        "--transcripts",
        type=Path,
        required=True,
        metavar="FILE",
        help="conversations with their answers: OpenAI `messages` or ShareGPT, as JSON Lines or an array",
    )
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


def run(args: argparse.Namespace, vllm_flags: list[str]) -> int:
    from draftlane.tuning.estimate.run import EstimateArgs, estimate

    template = args.chat_template.read_text() if args.chat_template else None
    result = estimate(EstimateArgs(args.model, args.transcripts, args.ngram_memory, template))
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
