"""What the launcher prints."""

import re
import sys
from collections.abc import Iterable
from contextlib import suppress


def say(message: str) -> None:
    with suppress(OSError):  # The terminal may have closed, and the children must still be stopped in order.
        print(f"==> {message}", file=sys.stderr)


def show_command(command: Iterable[str], variables: Iterable[str] = ()) -> None:
    """Prints it as it would be typed."""
    print(*variables, *map(quote, command), flush=True)


def quote(word: str) -> str:
    if re.fullmatch(r"[\w./:=,@+-]+", word):
        return word
    return "'" + word.replace("'", r"'\''") + "'"
