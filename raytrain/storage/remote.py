"""What all object stores have in common. A folder there is only a prefix of its files' keys."""

from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, Self

from raytrain.storage.damage import ends_of
from raytrain.storage.local import LocalLocation, as_storage_error, atomic_write, scratch_folder
from raytrain.storage.location import FileVersion, Location, digest, node_cache
from raytrain.storage.notices import warn
from raytrain.storage.retries import in_parallel
from raytrain.storage.stores import Store

IN_PARTS_FROM_BYTES = 8 << 20  # as for boto3's own transfers
THREADS = 4


@dataclass(frozen=True)
class RemoteLocation(Location):
    """A key or a prefix in a bucket. A subclass supplies the requests for its store."""

    store: ClassVar[Store]
    bucket: str
    key: str

    def __str__(self) -> str:
        return f"{self.store.scheme}://{self.bucket}/{self.key}"

    def __truediv__(self, name: str) -> Self:
        return type(self)(self.bucket, f"{self.key}/{name}".strip("/"))

    @property
    def name(self) -> str:
        return self.key.rpartition("/")[2]

    @property
    def parent(self) -> Self:
        return type(self)(self.bucket, self.key.rpartition("/")[0])

    @property
    def path(self) -> None:
        return None

    def write_from(self, offset: int, content: bytes) -> int:
        kept = (self.read() or b"")[:offset] if offset else b""
        self.write(kept + content)
        return len(kept) + len(content)

    def create(self, content: bytes) -> bool:
        return self._write_if_absent(content) or self.read() == content  # a retry can lose to its own first attempt

    def is_file(self) -> bool:
        return self.version() is not None

    def files(self) -> list[str]:
        return sorted(self.versions())

    def folders(self) -> list[str]:
        names = (prefix.removeprefix(self._prefix).rstrip("/") for prefix in self._list_prefixes())
        return sorted(name for name in names if name not in ("", ".."))

    def versions(self) -> dict[str, FileVersion]:
        found = {key.removeprefix(self._prefix): version for key, version in self._list().items()}
        # Keys are any text, and are about to become local paths.
        return {name: version for name, version in found.items() if not {"", ".."} & set(name.split("/"))}

    def move_to(self, target: Self) -> None:
        target.delete()
        for name in self.files():
            (self / name)._copy_file(target / name)
        self.delete()

    def fetch(self) -> Path:
        copies = node_cache() / self.store.scheme
        if version := self.version():
            return self._download(copies / digest([str(self), version]) / self.name, version)
        # A folder's copy is named by its files' versions, so a changed folder is never taken for the old one.
        versions = self.versions()
        return self._download_all(copies / digest([str(self), versions]), versions)

    @contextmanager
    def reading(self) -> Iterator[Path]:
        with scratch_folder() as folder:
            yield self._download_all(folder, self.versions())

    @contextmanager
    def writing(self) -> Iterator[Path]:
        with scratch_folder() as folder:
            with as_storage_error("write", folder):
                yield folder
            in_parallel(lambda name: (self / name).upload(folder / name), LocalLocation(folder).files(), THREADS)

    @abstractmethod
    def _write_if_absent(self, content: bytes) -> bool: ...

    @abstractmethod
    def _list(self) -> dict[str, FileVersion]:
        """Return the version of each file under this folder, by its whole key."""

    @abstractmethod
    def _list_prefixes(self) -> list[str]:
        """Return the whole key of each folder directly in this one."""

    @abstractmethod
    def _copy_file(self, target: Self) -> None:
        """Copy this file within the store, and return only when the copy is complete."""

    @abstractmethod
    def _download_to(self, file: Path) -> None: ...

    @property
    def _prefix(self) -> str:
        return f"{self.key}/" if self.key else ""

    def _download(self, file: Path, version: FileVersion) -> Path:
        copy = LocalLocation(file)
        if found := copy.version():
            if found.size == version.size and self._ends_match(copy, found.size):
                return file
            warn(f"This machine's copy of {self} is damaged, and is fetched again.")
        with as_storage_error("write", file), atomic_write(file) as temporary:
            self._download_to(temporary)
        return file

    def _ends_match(self, copy: LocalLocation, size: int) -> bool:
        """Compare a copy's ends with the store's, but only if one of them is all NULs, as after a power cut."""
        ends = ends_of(copy, size)
        return all(map(any, ends)) or ends == ends_of(self, size)

    def _download_all(self, folder: Path, versions: dict[str, FileVersion]) -> Path:
        in_parallel(lambda name: (self / name)._download(folder / name, versions[name]), versions, THREADS)
        return folder
