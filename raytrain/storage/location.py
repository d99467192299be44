"""What raytrain needs from a place that holds files."""

import hashlib
import json
import math
import os
import shutil
from abc import ABC, abstractmethod
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, NamedTuple, Self

from raytrain.storage.notices import warn


class FileVersion(NamedTuple):
    size: int
    tag: str
    """Changes when the file does."""


class Location(ABC):
    """A file or a folder. `write` and `upload` are atomic. Every failure is a `StorageError` that names the path."""

    @abstractmethod
    def __truediv__(self, name: str) -> Self: ...

    @property
    @abstractmethod
    def name(self) -> str: ...

    @property
    @abstractmethod
    def path(self) -> Path | None:
        """Where this is in the file system, if it is."""

    @abstractmethod
    def read(self) -> bytes | None:
        """The file's content, or None if there is no such file."""

    @abstractmethod
    def read_part(self, start: int, end: int) -> bytes:
        """Of a file that must exist."""

    @abstractmethod
    def write(self, content: bytes) -> None: ...

    @abstractmethod
    def write_from(self, offset: int, content: bytes) -> int:
        """Keep the file's first `offset` bytes, put `content` in place of the rest, and return the new size."""

    @abstractmethod
    def create(self, content: bytes) -> bool:
        """Write the file only if it does not exist. Of several callers at once, one gets True."""

    @abstractmethod
    def is_file(self) -> bool: ...

    @abstractmethod
    def files(self) -> list[str]:
        """The sorted relative paths of all files under this folder."""

    @abstractmethod
    def version(self) -> FileVersion | None:
        """None if there is no such file."""

    @abstractmethod
    def versions(self) -> dict[str, FileVersion]:
        """Of each of `files`."""

    @abstractmethod
    def delete(self) -> None:
        """Remove this file or folder, if it exists."""

    @abstractmethod
    def discard_unfinished(self, older_than: float) -> None:
        """Remove, if that can be done, what is left under this folder of writes that began that many seconds ago."""

    @abstractmethod
    def move_to(self, target: Self) -> None:
        """Replace the folder `target` with this one."""

    @abstractmethod
    def upload(self, file: Path) -> None: ...

    @abstractmethod
    def fetch(self) -> Path:
        """This file or folder on the local disk: itself, or a copy kept in the node's cache."""

    @abstractmethod
    def reading(self) -> AbstractContextManager[Path]:
        """Like `fetch` for a folder, but a copy is removed afterwards."""

    @abstractmethod
    def writing(self) -> AbstractContextManager[Path]:
        """A local folder to fill. Its files are stored here, durably, when the block ends without error.

        They get the permissions of any new file, whichever library wrote them.
        """

    def copy_to(self, target: Self) -> None:
        """Replace the folder `target` with a copy of this one."""
        target.delete()
        with self.reading() as source, target.writing() as folder:
            for name in self.files():  # `copytree` would copy the permissions too
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(source / name, folder / name)

    def read_json(self) -> Any:
        """None if there is no such file, and also, with a warning, if it is damaged."""
        content = self.read()
        if (value := parsed(content)) is None and content is not None:
            warn(f"{self} is damaged, and counts as absent.")
        return value

    def write_json(self, value: Any) -> None:
        self.write(json.dumps(value, indent=2, allow_nan=False).encode() + b"\n")


def parsed(content: bytes | None) -> Any:
    """The JSON value, or None if this is not JSON."""
    try:
        return json.loads(content or b"")
    except ValueError:
        return None


def node_cache() -> Path:
    """Where this machine keeps what it has downloaded."""
    return Path(os.environ.get("RAYTRAIN_CACHE", "~/.cache/raytrain")).expanduser()


def file_digest(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def digest(value: Any) -> str:
    """A short name for a JSON value."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:24]


def without_nan(value: Any) -> Any:
    """JSON has no NaN or infinity, so they are stored as null."""
    if isinstance(value, dict):
        return {key: without_nan(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(without_nan, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value
