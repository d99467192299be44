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
from raytrain.tasks.core import capabilities

log = logging.getLogger("ray.serve")


@dataclass(frozen=True)
class ModelVersion:
    trained: SavedModel
    module: Any
    hash: str
    """The SHA-256 of the weights that answer."""

    @classmethod
    def load(cls, folder: Path, name: str, device: str | None, threads: int | None) -> "ModelVersion":
        trained, sha = SavedModel.open(folder, name), hashlib.sha256()
        module = trained.module(device, threads)
        (answer,) = predictions_for(
            trained.task, module, [capabilities.sample(trained.task, trained.description.reading)]
        )
        if without_nan(answer) != answer:
            raise InputError(f"{name} gives answers that are not numbers.")
        for file in trained.running_files:
            with file.open("rb") as stream:
                hashlib.file_digest(stream, lambda: sha)
        return cls(trained, module, sha.hexdigest())


class ModelReloader:
    """One name of a service.

    A version runs from a copy on the `shelf`, since its weights may be mapped from files that a user then overwrites.
    Replicas on a node share the shelf, so one that starts while the source is broken takes the last good version.
    """

    def __init__(self, source: str, shelf: Path, device: str | None = None, threads: int | None = None) -> None:
        self._source, self._shelf, self._settings = source, shelf, (device, threads)
        self._seen = self._tried = ""
        self.problem: str | None = None
        """Why the files that are there now are not the ones that answer."""
        try:
            self._seen = self._tried = self._stamp()
            self.version = self._load(self._seen)
        except Exception as error:
            if not (good := sorted(shelf.glob("*.good"), key=lambda file: file.stat().st_mtime)):
                raise
            self.version, self.problem = (
                ModelVersion.load(good[-1].with_suffix(""), source, *self._settings),
                str(error),
            )

    def refresh(self) -> None:
        """Call at intervals. Files are loaded once they have been the same twice, since a copy may be under way."""
        try:
            before, self._seen = self._seen, self._stamp()
            if before == self._seen != self._tried:
                self._tried = self._seen
                self.version, self.problem = self._load(self._seen), None
                log.info("Now serving %s from %s.", self.version.hash[:12], self._source)
        except Exception as error:  # noqa: BLE001 - whatever is wrong with the new version, the old one goes on
            if str(error) != self.problem:
                log.warning("Still serving %s, since %s did not load: %s", self.version.hash[:12], self._source, error)
            self.problem = str(error)
            if not isinstance(error, InputError):
                self._tried = ""  # storage may come back

    def _stamp(self) -> str:
        location = model_location(self._source)
        return digest(location.versions() if location else self._source)

    def _load(self, stamp: str) -> ModelVersion:
        folder = self._shelf / stamp
        if not folder.exists():
            self._copy(stamp, folder)
        try:
            version = ModelVersion.load(folder, self._source, *self._settings)
        except Exception:
            if not folder.with_suffix(".good").exists():
                shutil.rmtree(folder, ignore_errors=True)
            raise
        folder.with_suffix(".good").touch()
        for old in set(self._shelf.glob("*.good")) - {folder.with_suffix(".good")}:
            old.unlink(missing_ok=True)
            shutil.rmtree(old.with_suffix(""), ignore_errors=True)
        return version

    def _copy(self, stamp: str, folder: Path) -> None:
        draft = self._shelf / uuid.uuid4().hex
        try:
            draft.mkdir(parents=True)
            for file in find_folder(self._source, weights=True).iterdir():
                if file.is_file():
                    shutil.copyfile(file, draft / file.name)
                elif file.name in SUBFOLDERS:
                    shutil.copytree(file, draft / file.name)
            if self._stamp() != stamp:
                raise InputError(f"{self._source} changed while it was being read.")
            with suppress(OSError):  # another replica was quicker
                draft.rename(folder)
        finally:
            shutil.rmtree(draft, ignore_errors=True)
