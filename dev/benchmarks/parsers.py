"""Times each parser that a recipe uses, on a stream that thinks or calls a tool for 500 and 5,000 tokens."""

import argparse
import time

import fleet  # noqa: F401 (it puts the tests on the path)

from draftlane.engines.vllm import environment
from tests.support import tool_calls


def milliseconds(parser: type, name: str, thought: str, text: str) -> float:
    pieces = tool_calls.pieces(name, thought, [text])
    before = time.process_time()
    tool_calls.stream(parser, pieces)
    return 1000 * (time.process_time() - before)


def main() -> None:
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("--vllm", action="store_true", help="feed vLLM's parsers one token at a time")
    args = arguments.parse_args()
    environment.prepare({})
    print("CPU time in ms    call: 500   5,000   thought: 500   5,000")
    for name in tool_calls.CALLS:
        parser = tool_calls.parser_class(name, is_ours=not args.vllm)
        milliseconds(parser, name, "Warm", "up")
        texts = [tool_calls.web_page(tokens) for tokens in (500, 5000)]
        calls = [milliseconds(parser, name, "Hm", text) for text in texts]
        thoughts = [milliseconds(parser, name, text, "a") for text in texts]
        print(f"{name:18}{calls[0]:9.0f}{calls[1]:8.0f}{thoughts[0]:15.0f}{thoughts[1]:8.0f}")


if __name__ == "__main__":
    main()
