"""How Draftlane writes its files."""

import itertools
import os
from pathlib import Path

from draftlane.errors import UsageError


def replace(path: Path, text: str) -> None:
    """A reader, or a kill, finds the old file or the new one, never half of one."""
    is_plain = not path.exists() or path.is_file()  # Renaming would replace /dev/null itself.
    draft = path.resolve().with_name(f".{path.name}.partial") if is_plain else path
    try:
        draft.parent.mkdir(parents=True, exist_ok=True)
        draft.write_text(text, encoding="utf-8", errors="surrogateescape")  # It may quote a file's name.
        if is_plain:
            draft.replace(path.resolve())
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror}. Give -o another place.") from None


def private(path: str, flags: int) -> int:
    """An `opener`, for a file that only its owner may read."""
    return os.open(path, flags, 0o600)


def unused(stem: str, suffix: str) -> Path:
    names = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
    return next(path for name in names if not (path := Path(name + suffix)).exists())
