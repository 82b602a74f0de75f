"""Flags that several commands share."""

import argparse
import math
import os


def add_request_plane(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--request-plane",
        choices=("tcp", "nats"),
        default="tcp",
        help="what carries requests to workers; tcp (the default) rides out a NATS outage",
    )


def add_temperature(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--temperature", type=_temperature, default=0.0, metavar="T", help="default: 0")


def default_port() -> str:
    return os.environ.get("DYN_HTTP_PORT") or "8000"


def port(text: str) -> int:
    if not text.isdecimal() or int(text) > 65535:
        raise argparse.ArgumentTypeError(f"{text!r} is not a port from 0 to 65535")
    return int(text)


def count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 up")
    return int(text)


def whole(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 0 up")
    return int(text)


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


def _temperature(text: str) -> float:
    if not 0 <= _number(text) <= 2:
        raise argparse.ArgumentTypeError(f"{text!r} is not a temperature; use 0 to 2")
    return float(text)


def _number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return math.nan
