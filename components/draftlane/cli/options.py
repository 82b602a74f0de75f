"""Flags that several commands share."""

import argparse
import os


def add_request_plane(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--request-plane",
        choices=("tcp", "nats"),
        default="tcp",
        help="what carries requests to workers; tcp (the default) rides out a NATS outage",
    )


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


def share(text: str) -> float:
    number = text.removesuffix("%")
    whole = 1 if number == text else 100
    if not number.replace(".", "", 1).isdecimal() or float(number) > whole:
        raise argparse.ArgumentTypeError(f"{text!r} is not a share; write 0.05 or 5%")
    return float(number) / whole
