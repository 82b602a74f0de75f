"""From a name that the operator typed to a checkpoint, wherever it lives."""

import os
from pathlib import Path

from draftlane.errors import DraftlaneError
from draftlane.planning.checkpoints.checkpoint import Checkpoint
from draftlane.planning.checkpoints.folders import AccessError, read_folder
from draftlane.planning.checkpoints.hub import read_repository


def read_checkpoint(
    name: str, revision: str | None = None, token: str | None = None, with_tensors: bool = True
) -> Checkpoint:
    """The result bears the name that vLLM should be given: a shell leaves the `~` in `eagle3:~/x` alone."""
    if name.startswith("~"):
        name = os.path.expanduser(name)  # noqa: PTH111 (pathlib's raises for an unknown user)
    path = Path(name)
    try:
        if name and path.is_dir():
            return read_folder(name, path, with_tensors)
        if ":" in name or (path.suffix == ".gguf" and path.is_file()):
            return Checkpoint(name)  # object storage or GGUF, which only vLLM can read
        if path.is_file():
            raise AccessError(f"{name} is a file; name the folder that holds config.json and the weights")
    except OSError as error:
        raise DraftlaneError(
            f"cannot read {error.filename or name}: {error.strerror}; restore it, or change its permissions"
        ) from error
    if name.startswith(("/", ".", "~")) or name.count("/") > 1:
        raise AccessError(
            f"there is no folder {name}; check the path, or give a hub name such as owner/model"
        )
    if os.environ.get("VLLM_USE_MODELSCOPE", "").lower() in ("1", "true"):
        return Checkpoint(name)  # a name on another hub
    try:
        return read_repository(name, revision, token, with_tensors)
    except AccessError as error:
        if "/" in name and path.parent.is_dir():  # far likelier a misspelt folder than a hub name
            raise AccessError(
                f"there is no folder {name}, nor does the hub serve it; check the path"
            ) from error
        raise
