"""Flags that several commands share."""

import argparse
import math
import os
import re
from collections.abc import Callable
from contextlib import suppress
from decimal import Decimal

_SIZE = re.compile(r"(?P<number>\d+(?:\.\d+)?) ?(?P<unit>[a-z]*)", re.ASCII)
_SIZE_UNITS = {
    **{"": 1, "b": 1},
    **{"k": 2**10, "m": 2**20, "g": 2**30, "t": 2**40},
    **{"ki": 2**10, "mi": 2**20, "gi": 2**30, "ti": 2**40},
    **{"kib": 2**10, "mib": 2**20, "gib": 2**30, "tib": 2**40},
    **{"kb": 10**3, "mb": 10**6, "gb": 10**9, "tb": 10**12},
}


def add_request_plane(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--request-plane",
        choices=("tcp", "nats"),
        default="tcp",
        help="what carries requests to workers; tcp (the default) rides out a NATS outage",
    )


def add_share_memory(parser: argparse.ArgumentParser) -> None:
    """A frontend and a worker each take it. `serve` and `check` are both, and get it once."""
    with suppress(argparse.ArgumentError):
        parser.add_argument(
            "--share-memory",
            choices=("user", "key", "all"),
            default="user",
            help="whose earlier answers a drafter may use: the end user's (the default), the key's, or all. "
            "`suffix` and SGLang's n-gram can use them only if their worker has `all`",
        )


def add_count(parser: argparse.ArgumentParser, flag: str, about: str, default: int | None = None) -> None:
    if default is not None:
        about += "; default: %(default)s"
    parser.add_argument(flag, type=count, default=default, metavar="N", help=about)


def add_temperature(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--temperature", type=_temperature, default=0.0, metavar="T", help="default: 0")


def add_targets(parser: argparse.ArgumentParser, required: bool) -> None:
    for flag, meaning in (
        ("--ttft", "to the first token, as 500ms"),
        ("--tpot", "for each later one, as 30ms"),
    ):
        target = f"what nine requests in ten may take {meaning}"
        parser.add_argument(flag, type=_seconds, required=required, metavar="TIME", help=target)


def default_port() -> str:
    return os.environ.get("DYN_HTTP_PORT") or "8000"


def whole_number(low: int, high: float = math.inf, kind: str = "whole number") -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not text.isdecimal() or not low <= int(text) <= high:
            end = "up" if high == math.inf else f"to {high}"
            raise argparse.ArgumentTypeError(f"{text!r} is not a {kind} from {low} {end}")
        return int(text)

    return parse


whole = whole_number(0)
count = whole_number(1)
port = whole_number(0, 65535, "port")


def depth(text: str) -> int | str:
    if text != "auto" and not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is neither auto nor a whole number from 0 up")
    return text if text == "auto" else int(text)


def amount(text: str) -> float:
    if not 0 <= _number(text) < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number from 0 up")
    return float(text)


def share(text: str) -> float:
    number = text.removesuffix("%")
    total = 1 if number == text else 100
    if not number.replace(".", "", 1).isdecimal() or float(number) > total:
        raise argparse.ArgumentTypeError(f"{text!r} is not a share; write 0.05 or 5%")
    return float(number) / total


def memory_size(text: str) -> int:
    """In bytes: 0, or at least 1 MiB."""
    match = _SIZE.fullmatch(text.strip().lower())
    if match is None or match["unit"] not in _SIZE_UNITS or len(match["number"]) > 20:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a size; write 512M, 1.5GiB, a number of bytes, or 0"
        )
    size = Decimal(match["number"]) * _SIZE_UNITS[match["unit"]]
    if 0 < size < 2**20:
        raise argparse.ArgumentTypeError(f"{text!r} is below 1 MiB; give more, with a unit as in 512M, or 0")
    return int(size)


def _seconds(text: str) -> float:
    match = _SIZE.fullmatch(text.strip().lower())
    if match is None or match["unit"] not in ("ms", "s") or not 0 < float(match["number"]) < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a time above 0 with a unit; write 500ms or 1.5s")
    return float(match["number"]) / (1000 if match["unit"] == "ms" else 1)


def _temperature(text: str) -> float:
    if not 0 <= _number(text) <= 2:
        raise argparse.ArgumentTypeError(f"{text!r} is not a temperature; use 0 to 2")
    return float(text)


def _number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return math.nan
