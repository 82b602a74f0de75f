"""What the launcher prints."""

import json
import sys
from collections.abc import Iterable
from contextlib import suppress
from shlex import quote


def say(message: str) -> None:
    with suppress(OSError):  # The terminal may have closed, and the children must still be stopped in order.
        print(f"==> {message}", file=sys.stderr)


def show_command(command: Iterable[str], variables: Iterable[str] = ()) -> None:
    """Prints it as it would be typed."""
    print(*variables, *map(quote, command), flush=True)


def example_request(url: str, model: str, needs_key: bool) -> str:
    """A `curl` command to paste."""
    headers = "-H 'Content-Type: application/json'"
    if needs_key:
        headers += ' -H "Authorization: Bearer $DRAFTLANE_API_KEY"'
    message = {"role": "user", "content": "Write a poem about why Sakura trees are beautiful."}
    body = json.dumps({"model": model, "messages": [message], "max_tokens": 250}, ensure_ascii=False)
    return f"curl {url}/v1/chat/completions {headers} -d {quote(body)}"
