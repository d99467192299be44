"""Models on the Hugging Face hub, as `name` or `name@revision`."""

import errno
from pathlib import Path

import huggingface_hub
from huggingface_hub import errors

from raytrain.errors import InputError, RaytrainError, StorageError
from raytrain.models import pins


def download(name: str, patterns: list[str]) -> Path:
    """Download the model's files that match the patterns, and return their folder in the hub's cache."""
    repository, _, revision = name.partition("@")
    revision = pins.revision_of(name) or revision
    subfolders = ["[!1]*/*"]  # all but 1_Pooling
    try:
        found = huggingface_hub.snapshot_download(
            repository, revision=_commit_of(repository, revision), allow_patterns=patterns, ignore_patterns=subfolders
        )
    except Exception as error:  # its HTTP client and its Xet client each raise their own
        raise _explain(error, name, revision) from error
    pins.note(name, Path(found).name)
    return Path(found)


def _commit_of(repository: str, revision: str) -> str | None:
    """Take the commit from the config, as transformers does. A mirror's index may name one whose files it lacks."""
    try:
        return Path(huggingface_hub.hf_hub_download(repository, "config.json", revision=revision or None)).parent.name
    except errors.EntryNotFoundError:  # it may hold only a tokenizer
        return revision or None


def files_of(name: str, folder: Path) -> list[str] | None:
    """List all the files of the commit that `download` put in this folder, or None if an older client kept no list."""
    try:
        return [
            each.path for each in huggingface_hub.get_cached_repo_tree(name.partition("@")[0], revision=folder.name)
        ]
    except errors.CachedRepoTreeNotFoundError:
        return None


def _explain(error: Exception, name: str, revision: str) -> RaytrainError:
    """Say what went wrong and what to do. The error's own text is left out, since it may hold a signed address."""
    repository = name.partition("@")[0]
    if isinstance(error, errors.GatedRepoError):
        return InputError(
            f"{repository} is a gated model. Accept its terms on its page of the Hugging Face hub, and set HF_TOKEN "
            "to a token of that account."
        )
    if isinstance(error, errors.RevisionNotFoundError):
        if name.endswith(f"@{revision}"):
            return InputError(f"{repository} has no branch, tag or commit called {revision} on the Hugging Face hub.")
        return InputError(
            f"The Hugging Face hub no longer has commit {revision} of {repository}, which this run began with. "
            f"Name a folder that holds a copy, or {repository}@main if its files are the same."
        )
    if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError | errors.DisabledRepoError):
        return InputError(
            f"{name} is not a folder, and the Hugging Face hub has no such model. "
            "Check the name; a private model needs HF_TOKEN. Name a run by its folder."
        )
    if isinstance(error, errors.HfHubHTTPError) and error.response.status_code in (401, 403):
        return InputError(f"The Hugging Face hub refused access to {repository}. Check HF_TOKEN and its permissions.")
    if isinstance(error, errors.LocalEntryNotFoundError):
        offline = huggingface_hub.is_offline_mode()
        return InputError(
            f"{name} is not a folder, and not all of it is in this machine's cache of the Hugging Face hub. "
            + ("HF_HUB_OFFLINE is set, so the hub was not asked." if offline else "The hub did not answer.")
            + " Check the name and the network. Name a run by its folder."
        )
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EROFS):
        return StorageError(
            f"Cannot store {name} in {huggingface_hub.constants.HF_HUB_CACHE}: {error.strerror}. "
            "Make room there, or set HF_HOME to another folder."
        )
    return StorageError(
        f"The download of {name} from the Hugging Face hub broke off ({type(error).__name__}). "
        "Check the network and repeat the command, which keeps the files that are whole."
    )
