"""`Location`, the interface to a file or a folder wherever it is stored, and helpers for JSON and hashes."""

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
    """What can be known of a file's content without reading it."""

    size: int
    tag: str
    """A value that changes whenever the file does, such as an ETag."""


class Location(ABC):
    """A file or a folder. `write` and `upload` are atomic. Every failure is a `StorageError` that names the path."""

    @abstractmethod
    def __truediv__(self, name: str) -> Self: ...

    @property
    @abstractmethod
    def name(self) -> str: ...

    @property
    @abstractmethod
    def parent(self) -> Self: ...

    @property
    @abstractmethod
    def path(self) -> Path | None:
        """The path in this machine's file system, or None for an object store."""

    @abstractmethod
    def read(self) -> bytes | None:
        """Return the file's content, or None if there is no such file."""

    @abstractmethod
    def read_part(self, start: int, end: int) -> bytes:
        """Return the bytes from `start` up to `end`, or fewer if the file ends first. The file must exist."""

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
        """Return the sorted relative paths of all files under this folder."""

    @abstractmethod
    def folders(self) -> list[str]:
        """Return the sorted names of the folders directly in this one, without looking inside them."""

    @abstractmethod
    def version(self) -> FileVersion | None:
        """Return the file's size and tag, or None if there is no such file."""

    @abstractmethod
    def versions(self) -> dict[str, FileVersion]:
        """Return the version of each file under this folder, by its relative path."""

    @abstractmethod
    def delete(self) -> None:
        """Remove this file or folder, if it exists."""

    @abstractmethod
    def discard_unfinished(self, older_than: float) -> None:
        """Remove what interrupted writes left under this folder, if it is over `older_than` seconds old.

        A store that cannot find such writes does nothing.
        """

    @abstractmethod
    def move_to(self, target: Self) -> None:
        """Replace the folder `target` with this one."""

    @abstractmethod
    def upload(self, file: Path) -> None:
        """Replace this file with a copy of a local one."""

    @abstractmethod
    def fetch(self) -> Path:
        """Return this file or folder on the local disk: itself, or a copy that is kept in the node's cache."""

    @abstractmethod
    def reading(self) -> AbstractContextManager[Path]:
        """Provide this folder on the local disk for the length of a block. A copy is removed afterwards."""

    @abstractmethod
    def writing(self) -> AbstractContextManager[Path]:
        """Provide a local folder to fill. Its files are stored here, durably, when the block ends without error.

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
        """Return the file's JSON value. If the file is absent, return None; if it is damaged, warn and return None."""
        content = self.read()
        value = parse_json(content)
        if value is None and content is not None:
            warn(f"{self} is damaged, and counts as absent.")
        return value

    def write_json(self, value: Any) -> None:
        self.write(json.dumps(value, indent=2, allow_nan=False).encode() + b"\n")


def parse_json(content: bytes | None) -> Any:
    """Return the JSON value of these bytes, or None if they are not JSON."""
    try:
        return json.loads(content or b"")
    except ValueError:
        return None


def node_cache() -> Path:
    """Return the folder in which this machine keeps what it has downloaded."""
    return Path(os.environ.get("RAYTRAIN_CACHE", "~/.cache/raytrain")).expanduser()


def file_digest(file: Path) -> str:
    """Return a file's SHA-256 in hexadecimal."""
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def digest(value: Any) -> str:
    """Return a short hash of a JSON value, for use as a name."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:24]


def without_nan(value: Any) -> Any:
    """Return a JSON value with None in place of each NaN and infinity, which JSON cannot hold."""
    if isinstance(value, dict):
        return {key: without_nan(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(without_nan, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value
