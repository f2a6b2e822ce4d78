"""From what the user typed to a folder on disk, downloading from Hugging Face where needed."""

import glob
import logging
import os
import re
import uuid
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from fastgen._checkpoint import huggingface, meta
from fastgen._checkpoint.formats import read_args
from fastgen.errors import CheckpointError

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")  # the first is preferred
_CONFIGS = {"config.json", "params.json", ADAPTER_CONFIG}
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
_log = logging.getLogger(__name__)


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

    def by_name(commit: str, names: set[str], files: list[str], *, large: bool = False) -> Path:
        bar = None if large and progress else Silent
        paths = [
            Path(hub.hf_hub_download(repo, file, revision=commit, tqdm_class=bar))
            for file in files
            if file in names
        ]
        if any(path.parent.name != commit for path in paths):
            raise CheckpointError(f"{repo} changed while it was being downloaded: run again")
        return paths[0].parent

    with suppress(errors.CachedRepoTreeNotFoundError, errors.LocalEntryNotFoundError):
        names = {file.path for file in hub.get_cached_repo_tree(repo)}
        return choose(repo, names, partial(fetch, offline=True))
    try:
        info = hub.model_info(repo, timeout=constants.HF_HUB_ETAG_TIMEOUT)
    except (OSError, errors.HTTPError):
        # Other programs fill the cache with no listing to show that it is whole. Opening tells.
        with suppress(errors.LocalEntryNotFoundError):
            names = set(os.listdir(fetch([], offline=True)))
            if names & _CONFIGS and (
                huggingface.weights_file(names)
                or meta.shard_files(names)
                or names & {*ADAPTER_FILES}
            ):
                return choose(repo, names, partial(fetch, offline=True))
        raise
    names = {file.rfilename for file in info.siblings or ()}
    config = min(names & _CONFIGS, default=None)
    if config is None or _listing(repo, info.sha):
        return choose(repo, names, fetch)

    # A mirror that cannot list the commit that it announces may also serve another one.
    commit = hub.hf_hub_download(repo, config, dry_run=True).commit_hash
    if commit != info.sha:
        if served := _listing(repo, commit):
            names = served
        else:
            _log.warning(
                "the mirror names the files of one commit of %s and serves another, so a chat "
                "template or a config may be left out: if one is, use another HF_ENDPOINT",
                repo,
            )
    folder = choose(repo, names, partial(by_name, commit, names))
    _make_main(folder)  # Last, so that a failed update leaves the older copy in use offline.
    return folder


def _make_main(snapshot: Path) -> None:
    """Point the cache's `main` at a snapshot, which a download by commit does not do."""
    ref = snapshot.parents[1] / "refs" / "main"
    new = snapshot.parents[1] / f".main-{uuid.uuid4().hex}"
    with suppress(OSError):  # The cache may be read-only.
        ref.parent.mkdir(exist_ok=True)
        new.write_text(snapshot.name)
        new.replace(ref)


def _listing(repo: str, commit: str | None) -> set[str]:
    """A commit's files, or none from a mirror that cannot list it, however it says so."""
    import huggingface_hub as hub

    try:
        return set(hub.list_repo_files(repo, revision=commit))
    except (hub.errors.HfHubHTTPError, ValueError):
        return set()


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
    if isinstance(error.__cause__, errors.HfHubHTTPError):  # The client's words blame the network.
        cause = f"HTTP status {error.__cause__.response.status_code}"
    return (
        f"{repo} is not a folder and could not be downloaded ({cause}): "
        "check the name, the network and the free disk space"
    )
