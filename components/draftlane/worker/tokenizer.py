"""Finds the files from which the pipeline renders and tokenises prompts."""

from pathlib import Path

from huggingface_hub import snapshot_download
from huggingface_hub.utils.tqdm import disable_progress_bars

from draftlane.errors import DraftlaneError

_FILES = ["*.json", "*.jinja", "*.model", "*.txt"]


def tokenizer_folder(model: str, revision: str | None = None) -> Path:
    """A local folder as it is; for a hub name, its snapshot without the weights."""
    if Path(model).is_dir():
        return Path(model).absolute()
    try:
        with disable_progress_bars():
            return Path(
                snapshot_download(model, revision=revision, allow_patterns=_FILES, ignore_patterns="*/*")
            )
    except (OSError, ValueError) as error:
        cause = str(error).strip().splitlines()[0]
        raise DraftlaneError(
            f"{model} is not a folder, and the hub did not supply it ({cause}). Check the name."
        ) from None
