"""From what the user typed to a folder on disk, downloading from Hugging Face where needed."""

import glob
import os
import re
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from fastgen._checkpoint import huggingface, meta
from fastgen._checkpoint.formats import read_args
from fastgen.errors import CheckpointError

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")  # the first is preferred
_Fetch = Callable[..., Path]
_REPO_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
)


def locate(model: str | os.PathLike, *, progress: bool = True) -> Path:
    """The folder `model`, or else the cached download of the Hugging Face id `model`."""
    return _locate(os.fspath(model), "model", _fetch_model, progress)


def locate_adapter(adapter: str | os.PathLike, *, progress: bool = False) -> Path:
    return _locate(os.fspath(adapter), "LoRA adapter", _fetch_adapter, progress)


def _locate(name: str, kind: str, choose: _Fetch, progress: bool) -> Path:
    """`choose(repo, names, fetch)` fetches what is needed of a repository's files."""
    path = os.path.expanduser(name)
    if os.path.isdir(path):
        return Path(path)
    if os.path.exists(path):
        raise CheckpointError(f"{path} is a file: give the {kind}'s folder, {Path(path).parent}")
    if not _REPO_ID.fullmatch(name):
        raise CheckpointError(
            f"there is no folder {name!r}: "
            f"give a {kind}'s folder, or a Hugging Face id (owner/name)"
        )
    try:
        return _from_hub(name, choose, progress)
    except CheckpointError:
        raise
    except Exception as error:  # The client lets its transports' own errors through.
        raise CheckpointError(_explain(name, error)) from error


def _from_hub(repo: str, choose: _Fetch, progress: bool) -> Path:
    import huggingface_hub as hub
    from huggingface_hub import constants, errors
    from huggingface_hub.utils import tqdm

    class Silent(tqdm):
        def __init__(self, *args: object, **kwargs: object) -> None:
            super().__init__(*args, **kwargs | {"disable": True})

    def fetch(files: list[str], *, large: bool = False, offline: bool = False) -> Path:
        folder = hub.snapshot_download(
            repo,
            allow_patterns=[glob.escape(file) for file in files],
            local_files_only=offline,
            tqdm_class=None if large and progress else Silent,
        )
        return Path(folder)

    def download(files: list[str], *, large: bool = False) -> Path:
        files = [file for file in files if file in names]
        # Some mirrors serve files but cannot list a commit. The client then raises, or returns
        # whatever part of the commit it has cached.
        with suppress(errors.LocalEntryNotFoundError):
            folder = fetch(files, large=large)
            if all((folder / file).exists() for file in files):
                return folder
        bar = None if large and progress else Silent
        folders = {
            Path(hub.hf_hub_download(repo, file, tqdm_class=bar)).parents[file.count("/")]
            for file in files
        }
        if len(folders) > 1:
            raise CheckpointError(f"{repo} changed while it was being downloaded: run again")
        return folders.pop()

    with suppress(errors.CachedRepoTreeNotFoundError, errors.LocalEntryNotFoundError):
        names = {file.path for file in hub.get_cached_repo_tree(repo)}
        return choose(repo, names, partial(fetch, offline=True))
    try:
        info = hub.model_info(repo, timeout=constants.HF_HUB_ETAG_TIMEOUT)
    except (OSError, errors.HTTPError):
        # Other programs fill the cache with no listing to show that it is whole. Opening tells.
        with suppress(errors.LocalEntryNotFoundError):
            names = set(os.listdir(fetch([], offline=True)))
            if (
                huggingface.weights_file(names)
                or meta.shard_files(names)
                or names & {*ADAPTER_FILES}
            ):
                return choose(repo, names, partial(fetch, offline=True))
        raise
    names = {file.rfilename for file in info.siblings or ()}
    return choose(repo, names, download)


def _fetch_model(repo: str, names: set[str], fetch: _Fetch) -> Path:
    """Fetch one copy of the model among the repository's files, the small files first."""
    weights = huggingface.weights_file(names)
    if not weights and not meta.shard_files(names):
        if ADAPTER_CONFIG in names:
            raise CheckpointError(
                f"{repo} is a LoRA adapter: give its base model, and add --lora NAME={repo}"
            )
        raise CheckpointError(
            f"{repo} has no model.safetensors, pytorch_model.bin or consolidated.00.pth: "
            "give the id of a Llama model"
        )
    config = "config.json" if weights else "params.json"
    if config not in names:
        raise CheckpointError(f"{repo} has weights but no {config}: give the id of a whole model")
    small = [config, "generation_config.json", "quantize_config.json", *_TOKENIZER_FILES]
    if weights and weights.endswith(".json"):
        small.append(weights)
    folder = fetch(small)
    read_args(folder / config, vocab_size=1)  # Refuse a model before its weights are downloaded.
    shards = huggingface.shard_files(folder / weights) if weights else meta.shard_files(names)
    return fetch(small + shards, large=True)


def _fetch_adapter(repo: str, names: set[str], fetch: _Fetch) -> Path:
    weights = next((name for name in ADAPTER_FILES if name in names), None)
    if weights is None or ADAPTER_CONFIG not in names:
        raise CheckpointError(
            f"{repo} lacks {ADAPTER_CONFIG} or {ADAPTER_FILES[0]}: give the id of a PEFT adapter"
        )
    return fetch([ADAPTER_CONFIG, weights], large=True)


def _explain(repo: str, error: Exception) -> str:
    from huggingface_hub import errors

    if isinstance(error, errors.GatedRepoError):
        return f"{repo} is gated: accept its licence on Hugging Face, then run `hf auth login`"
    if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
        return (
            f"{repo} is neither a folder nor a model on Hugging Face: "
            "check the spelling, or run `hf auth login` if it is private"
        )
    if isinstance(error, errors.OfflineModeIsEnabled):
        return f"{repo} is not a folder and is not wholly cached: unset HF_HUB_OFFLINE to fetch it"
    cause = str(error).strip().partition("\n")[0] or type(error).__name__
    return (
        f"{repo} is not a folder and could not be downloaded ({cause}): "
        "check the name, the network and the free disk space"
    )
