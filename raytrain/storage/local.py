"""Locations on a local or network disk."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path

from raytrain.errors import StorageError
from raytrain.storage.location import Location, Version


@contextmanager
def replacing(file: Path) -> Iterator[Path]:
    """A temporary path that becomes `file` when the block ends without error."""
    file.parent.mkdir(parents=True, exist_ok=True)
    draft = file.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        yield draft
        draft.replace(file)
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def naming_failures(action: str, path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StorageError(f"Cannot {action} {path}: {error.strerror or error}.") from error


@dataclass(frozen=True)
class LocalLocation(Location):
    _path: Path

    def __str__(self) -> str:
        return str(self._path)

    def __truediv__(self, name: str) -> "LocalLocation":
        return LocalLocation(self._path / name)

    @property
    def name(self) -> str:
        return self._path.name

    @property
    def path(self) -> Path:
        return self._path

    def read(self) -> bytes | None:
        with naming_failures("read", self._path):
            try:
                return self._path.read_bytes()
            except (FileNotFoundError, NotADirectoryError):
                return None

    def read_part(self, start: int, end: int) -> bytes:
        with naming_failures("read", self._path), self._path.open("rb", buffering=0) as stream:
            return os.pread(stream.fileno(), end - start, start)

    def write(self, content: bytes) -> None:
        with naming_failures("write", self._path), replacing(self._path) as draft:
            draft.write_bytes(content)
            _sync(draft)

    def create(self, content: bytes) -> bool:
        with naming_failures("write", self._path):
            self._path.parent.mkdir(parents=True, exist_ok=True)
            try:
                with self._path.open("xb") as stream:
                    stream.write(content)
            except FileExistsError:
                return False
            return True

    def is_file(self) -> bool:
        return self._path.is_file()

    def files(self) -> list[str]:
        walk = os.walk(self._path, followlinks=True)
        return sorted(str(Path(parent, name).relative_to(self._path)) for parent, _, names in walk for name in names)

    def version(self) -> Version | None:
        with naming_failures("read", self._path):
            found = self._path.stat() if self.is_file() else None
        return found and Version(found.st_size, f"{found.st_ino}-{found.st_size}-{found.st_ctime_ns}")

    def versions(self) -> dict[str, Version]:
        return {name: version for name in self.files() if (version := (self / name).version())}

    def delete(self) -> None:
        with naming_failures("delete", self._path):
            if self._path.is_dir():
                shutil.rmtree(self._path, ignore_errors=True)  # a stale worker may still be writing in it
            else:
                self._path.unlink(missing_ok=True)

    def move_to(self, target: "LocalLocation") -> None:
        target.delete()
        with naming_failures("write", target.path):
            self._path.rename(target.path)

    def upload(self, file: Path) -> None:
        with naming_failures("write", self._path), replacing(self._path) as draft:
            shutil.copyfile(file, draft)
            _sync(draft)

    def fetch(self) -> Path:
        return self._path

    def reading(self) -> AbstractContextManager[Path]:
        return nullcontext(self._path)

    @contextmanager
    def writing(self) -> Iterator[Path]:
        try:
            with naming_failures("write", self._path):
                self._path.mkdir(parents=True, exist_ok=True)
                yield self._path
                for name in self.files():
                    _sync(self._path / name)
        except BaseException:
            self.delete()  # on a full disk, the partial files are what is filling it
            raise


def _sync(file: Path) -> None:
    with file.open("rb") as stream:
        os.fsync(stream.fileno())
