"""Reads a checkpoint from the Hugging Face hub, or from its cache. No weights are downloaded."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import huggingface_hub as hub
from huggingface_hub import errors
from huggingface_hub.utils import disable_progress_bars  # type: ignore[attr-defined]

from draftlane.errors import DraftlaneError
from draftlane.planning.checkpoints.checkpoint import Checkpoint, Tensor
from draftlane.planning.checkpoints.folders import CONFIG, AccessError, read_files, read_folder
from draftlane.planning.checkpoints.safetensors import tensors_of

_TIMEOUT_SECONDS = 20
_PARALLEL_HEADERS = 8


def read_repository(name: str, revision: str | None, token: str | None, with_tensors: bool) -> Checkpoint:
    try:
        return _from_cache(name, revision, with_tensors) or _from_hub(name, revision, token, with_tensors)
    except errors.HFValidationError:
        raise DraftlaneError(f"{name!r} is neither a folder nor a hub name of the form owner/model") from None
    except DraftlaneError:
        raise
    except Exception as error:  # the client's transport errors share no base class across its versions
        raise _explained(name, revision, error, has_token=bool(token or hub.get_token())) from error


def _from_cache(name: str, revision: str | None, with_tensors: bool) -> Checkpoint | None:
    config = hub.try_to_load_from_cache(name, CONFIG, revision=revision)
    if not isinstance(config, str):
        return None
    with suppress(DraftlaneError):  # a download that stopped halfway: the hub has the rest
        checkpoint = read_folder(name, Path(config).parent, with_tensors)
        if checkpoint.tensors is None or checkpoint.tensors:
            return checkpoint
    return None


def _from_hub(name: str, revision: str | None, token: str | None, with_tensors: bool) -> Checkpoint:
    api = hub.HfApi(token=token)

    def download(scratch: str, file: str) -> Path:
        with disable_progress_bars():
            return Path(api.hf_hub_download(name, file, revision=revision, cache_dir=scratch))

    def header(shard: str) -> dict[str, Tensor]:
        return tensors_of(api.parse_safetensors_file_metadata(name, shard, revision=revision))

    def headers(shards: list[str]) -> list[dict[str, Tensor]]:
        with ThreadPoolExecutor(_PARALLEL_HEADERS) as pool:
            return list(pool.map(header, shards))

    info = api.model_info(name, revision=revision, timeout=_TIMEOUT_SECONDS)
    files = [sibling.rfilename for sibling in info.siblings or ()]
    # Not into the hub's cache, where a config alone would look like a downloaded model to other readers.
    with TemporaryDirectory() as scratch:
        return read_files(name, files, partial(download, scratch), headers if with_tensors else None)


def _explained(name: str, revision: str | None, error: Exception, has_token: bool) -> DraftlaneError:
    cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else error
    status = cause.response.status_code if isinstance(cause, errors.HfHubHTTPError) else None
    licence = f"accept its licence at {hub.constants.ENDPOINT}/{name}"
    set_token = "set HF_TOKEN (or HUGGING_FACE_HUB_TOKEN) to a token of that account"

    if isinstance(cause, errors.GatedRepoError):
        lack = "the token in use has no access to it" if has_token else "no token is set"
        return AccessError(f"{name} is a gated model, and {lack}; {licence}, and {set_token}")
    if isinstance(cause, errors.RevisionNotFoundError):
        return AccessError(f"{name} has no revision {revision!r}; give a branch, a tag or a commit")
    if isinstance(cause, errors.RepositoryNotFoundError) or status == 404:
        return AccessError(
            f"{name} is no folder here, and no model that the hub shows; check the spelling, "
            "or set HF_TOKEN if it is private"
        )
    if status in (401, 403):
        lack = "to the token in use" if has_token else "without a token"
        return AccessError(
            f"{name} is no folder here, and the hub refused it (HTTP {status}) {lack}; "
            f"if the model is gated, {licence}, and {set_token}"
        )
    if hub.constants.HF_HUB_OFFLINE:
        return DraftlaneError(f"{name} is not wholly in the cache, and HF_HUB_OFFLINE is set; unset it once")
    reason = str(cause or error).strip().partition("\n")[0] or type(error).__name__
    return DraftlaneError(
        f"{name} is not in the cache, and reading it from the hub failed ({reason}); "
        "check the connection, or name a folder"
    )
