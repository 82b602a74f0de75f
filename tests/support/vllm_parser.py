"""Asks the parser of `vllm serve`, in a process of its own, for its flags and its verdict on some lines."""

import json
import sys
from pathlib import Path

from dev import flag_table
from draftlane.engines.vllm import environment
from tests.support import warm


def ask_parser(lines, scratch, env):
    """`table` is as dev/flag_table.py would write it. `refusals` has None for each line that is accepted."""
    path = scratch / "lines.json"
    path.write_text(json.dumps(lines))
    warm.run(__name__, path, env=env)
    return json.loads(path.with_suffix(".out").read_text())


def _refuse(message):
    raise ValueError(message)


def _refusal(parser, words):
    try:
        parser.parse_args(words)
    except Exception as error:
        return repr(error)


def main(path):
    environment.prepare({})
    from draftlane.engines.vllm.command_line.serve_parser import serve_parser

    parser = serve_parser()
    parser.error = _refuse
    refusals = [_refusal(parser, words) for words in json.loads(path.read_text())]
    answer = {"table": flag_table.describe(parser), "refusals": refusals}
    path.with_suffix(".out").write_text(json.dumps(answer))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
