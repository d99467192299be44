"""The version of a model that answers, and its replacement when the model's files change."""

import hashlib
import logging
import shutil
import uuid
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from raytrain.errors import InputError
from raytrain.inference.batching import predictions_for
from raytrain.inference.saved_model import SavedModel
from raytrain.models.hf import SUBFOLDERS, find_folder, model_location
from raytrain.storage.location import digest, without_nan
from raytrain.tasks.chat import Chat
from raytrain.tasks.core import capabilities

log = logging.getLogger("ray.serve")


@dataclass(frozen=True)
class ModelVersion:
    """A version is a loaded model that has been seen to answer."""

    saved: SavedModel
    module: Any
    hash: str
    """This is the SHA-256 of the weights that answer."""

    @classmethod
    def load(cls, folder: Path, name: str, device: str | None, threads: int | None) -> "ModelVersion":
        """Load the model in a folder and try it on one text."""
        saved = SavedModel.open(folder, name)
        module = saved.module(device, threads)
        task = saved.task
        if isinstance(task, Chat):
            task = task.with_parameters(task.Parameters(max_new_tokens=1))
        (answer,) = predictions_for(task, module, [capabilities.sample(task, saved.metadata.reading)])
        if without_nan(answer) != answer:
            raise InputError(f"{name} gives answers that are not numbers.")
        sha = hashlib.sha256()
        for file in saved.running_files:
            with file.open("rb") as stream:
                hashlib.file_digest(stream, lambda: sha)
        return cls(saved, module, sha.hexdigest())


class ModelReloader:
    """A reloader holds the current version of one of a service's models, and replaces it when the files change.

    A version runs from a copy in `cache_dir`, since its weights may be mapped from files that a user then overwrites.
    The replicas on a node share that folder, so one that starts while the source is broken takes the last good version.
    """

    def __init__(self, source: str, cache_dir: Path, device: str | None = None, threads: int | None = None) -> None:
        self._source = source
        self._cache_dir = cache_dir
        self._device = device
        self._threads = threads
        self._seen = ""  # the fingerprint of the files at the last look
        self._tried = ""  # that of the files which were last loaded, or which failed to load
        self.problem: str | None = None
        """This says why the files that are there now are not the ones that answer."""
        try:
            self._seen = self._tried = self._fingerprint()
            self.version = self._load(self._seen)
        except Exception as error:
            good = sorted(cache_dir.glob("*.good"), key=lambda file: file.stat().st_mtime)
            if not good:
                raise
            self.version = ModelVersion.load(good[-1].with_suffix(""), source, device, threads)
            self.problem = str(error)

    def refresh(self) -> None:
        """Look for new files. They are loaded once two calls have found them the same, as a copy may be under way."""
        try:
            before = self._seen
            self._seen = self._fingerprint()
            if self._seen == before and self._seen != self._tried:
                self._tried = self._seen
                self.version = self._load(self._seen)
                self.problem = None
                log.info("Now serving %s from %s.", self.version.hash[:12], self._source)
        except Exception as error:  # noqa: BLE001 - whatever is wrong with the new version, the old one goes on
            if str(error) != self.problem:
                log.warning("Still serving %s, since %s did not load: %s", self.version.hash[:12], self._source, error)
            self.problem = str(error)
            if not isinstance(error, InputError):
                self._tried = ""  # storage may come back

    def _fingerprint(self) -> str:
        location = model_location(self._source)
        return digest(location.versions() if location else self._source)

    def _load(self, fingerprint: str) -> ModelVersion:
        folder = self._cache_dir / fingerprint
        if not folder.exists():
            self._copy(fingerprint, folder)
        try:
            version = ModelVersion.load(folder, self._source, self._device, self._threads)
        except Exception:
            if not folder.with_suffix(".good").exists():
                shutil.rmtree(folder, ignore_errors=True)
            raise
        folder.with_suffix(".good").touch()
        for old in set(self._cache_dir.glob("*.good")) - {folder.with_suffix(".good")}:
            old.unlink(missing_ok=True)
            shutil.rmtree(old.with_suffix(""), ignore_errors=True)
        return version

    def _copy(self, fingerprint: str, folder: Path) -> None:
        draft = self._cache_dir / uuid.uuid4().hex
        try:
            draft.mkdir(parents=True)
            for file in find_folder(self._source, weights=True).iterdir():
                if file.is_file():
                    shutil.copyfile(file, draft / file.name)
                elif file.name in SUBFOLDERS:
                    shutil.copytree(file, draft / file.name)
            if self._fingerprint() != fingerprint:
                raise InputError(f"{self._source} changed while it was being read.")
            with suppress(OSError):  # another replica was quicker
                draft.rename(folder)
        finally:
            shutil.rmtree(draft, ignore_errors=True)
