"""Edits from this repository's history: the old file is the `prediction`, and the new one the answer."""

import subprocess
from collections.abc import Iterator
from pathlib import Path

from draftlane.tuning.prompts import Conversation

MAX_CHARACTERS = 12_000


def git(*arguments: str) -> str:
    return subprocess.check_output(["git", *arguments], cwd=Path(__file__).parent, text=True)


def edits() -> Iterator[Conversation]:
    """Oldest first, and one for each file, so that no answer is in the memory already."""
    seen = set()
    for line in git("log", "--reverse", "--no-merges", "--format=%H %s").splitlines():
        commit, _, subject = line.partition(" ")
        changed = git("show", "--diff-filter=M", "--name-only", "--format=", commit).splitlines()
        for path in changed:
            if path in seen or not path.endswith((".py", ".md", ".sh")):
                continue
            old, new = git("show", f"{commit}^:{path}"), git("show", f"{commit}:{path}")
            if not old or not new or len(new) > MAX_CHARACTERS:
                continue
            seen.add(path)
            request = f"{subject}. Reply with the whole of {path}.\n\n```\n{old}```"
            messages = [
                {"role": "user", "content": request},
                {"role": "assistant", "content": f"```\n{new}```"},
            ]
            yield Conversation(f"{commit:.7} {path}", tuple(messages), answers=[1], prediction=old)
