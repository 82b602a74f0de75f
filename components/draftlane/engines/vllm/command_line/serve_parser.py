"""The parser of `vllm serve`."""

from typing import Any

from vllm.utils.argparse_utils import FlexibleArgumentParser

try:
    from vllm.entrypoints.common.cli_args import make_arg_parser
except ImportError:  # vLLM 0.32
    from vllm.entrypoints.launchers.cli_args import make_arg_parser


def serve_parser() -> Any:
    return make_arg_parser(FlexibleArgumentParser(add_help=False))
