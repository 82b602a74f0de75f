"""Does `draftlane tune` measure what guidellm does? Both send the same prompts to one server, in turns.

    python dev/benchmarks/agreement.py --guidellm PATH --prompts FILE.jsonl

Install guidellm in an environment of its own. The server has no prefix cache, which only `tune` would avoid.
"""

import argparse
import asyncio
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import fmean

from overhead import interleaved
from servers import draftlane_server

from draftlane.tuning.prompts import PromptFile, read_prompts

DEPTH = "4"
ENGINE = ("--speculate", "ngram", "--depth", DEPTH, "--no-enable-prefix-caching")

Figures = dict[str, float]


def with_tune(url: str, folder: Path, args: argparse.Namespace) -> Figures:
    sizes = {
        "concurrency": args.concurrency,
        "requests-per-client": args.requests // args.concurrency,
        "num-prompts": args.requests,
        "max-tokens": args.max_tokens,
        "rounds": 1,
        "depth": DEPTH,
    }
    command = [sys.executable, "-m", "draftlane", "tune", "--url", url, "--prompts", "prompts.jsonl"]
    command += ["--json", *(f"--{name}={value}" for name, value in sizes.items())]
    row = json.loads(subprocess.check_output(command, cwd=folder))["rows"][-1]
    return {name: row[name] for name in ("output_tok_s", "ttft_ms", "tpot_ms")}


def with_guidellm(url: str, folder: Path, args: argparse.Namespace) -> Figures:
    body = {"temperature": 0, "max_tokens": args.max_tokens}
    settings = {
        "backend": {"kind": "openai_http", "target": url, "extras": {"body": body}},
        "profile": {"kind": "concurrent", "streams": [args.concurrency]},
        "constraint": {"kind": "max_requests", "count": args.requests},
        "data": {"kind": "json_file", "path": "prompts.jsonl"},
        "output": {"kind": "json", "path": "guidellm.json"},
    }
    flags = [f"--{name}={json.dumps(value)}" for name, value in settings.items()]
    subprocess.run([args.guidellm, "run", "--disable-console", *flags], cwd=folder, check=True)
    metrics = json.loads((folder / "guidellm.json").read_text())["benchmarks"][0]["metrics"]
    return {
        "output_tok_s": metrics["output_tokens_per_second"]["successful"]["mean"],
        "ttft_ms": metrics["time_to_first_token_ms"]["successful"]["median"],
        "tpot_ms": metrics["inter_token_latency_ms"]["successful"]["mean"],
    }


async def measure(args: argparse.Namespace) -> dict[str, list[Figures]]:
    tools = {"guidellm": with_guidellm, "tune": with_tune}
    runs: dict[str, list[Figures]] = {name: [] for name in tools}
    prompts = read_prompts(PromptFile(args.prompts))[: args.requests]
    lines = [json.dumps({"prompt": prompt.messages[-1]["content"]}) for prompt in prompts]
    async with draftlane_server(args.model, ENGINE) as server:
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "prompts.jsonl").write_text("\n".join(lines))
            for name in interleaved(list(tools), args.rounds):
                runs[name].append(tools[name](server.url, Path(folder), args))
                print(name, runs[name][-1], file=sys.stderr)
    return runs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--guidellm", default="guidellm", metavar="PATH")
    parser.add_argument("--prompts", type=Path, required=True, help="with a `prompt` on each line")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--concurrency", type=int, default=4)
    parser.add_argument("--requests", type=int, default=12)
    parser.add_argument("--max-tokens", type=int, default=48)
    parser.add_argument("--rounds", type=int, default=3)
    runs = asyncio.run(measure(parser.parse_args()))
    ratios = {
        figure: fmean(run[figure] for run in runs["tune"]) / fmean(run[figure] for run in runs["guidellm"])
        for figure in runs["tune"][0]
    }
    print(json.dumps({"tune_over_guidellm": ratios, **runs}, indent=2))


if __name__ == "__main__":
    main()
