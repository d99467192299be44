"""Locations on a local or network disk."""

import errno
import functools
import os
import re
import shutil
import stat
import tempfile
import time
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path

from raytrain.errors import RaytrainError, StorageError
from raytrain.storage.location import FileVersion, Location, digest
from raytrain.storage.processes import is_alive, pid_space

# Libraries in Rust and C++ pass on an error's message and not its number. The last two messages are SQLite's.
_DISK_FULL_MESSAGES = [os.strerror(code) for code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)]
_DISK_FULL_MESSAGES += ["database or disk is full", "disk I/O error"]
_TEMPORARY_NAME = re.compile(r"\.[0-9a-f]{32}\.tmp")
_LONGEST_PAUSE_IN_A_WRITE_SECONDS = 60


@contextmanager
def atomic_write(file: Path) -> Iterator[Path]:
    """Provide a temporary path, which atomically and durably replaces `file` when the block ends without error."""
    file.parent.mkdir(parents=True, exist_ok=True)
    temporary = _temporary_in(file.parent)
    try:
        yield temporary
        _sync(temporary)
        temporary.replace(file)
        _sync_folder(file.parent)
    finally:
        temporary.unlink(missing_ok=True)


@contextmanager
def as_storage_error(action: str, path: Path) -> Iterator[None]:
    """Turn an `OSError` or a full disk into a `StorageError` that says "Cannot <action> <path>"."""
    try:
        yield
    except RaytrainError:
        raise
    except Exception as error:
        reason = disk_full_reason(error)
        if not (reason or isinstance(error, OSError)):
            raise
        raise StorageError(f"Cannot {action} {path}: {reason or getattr(error, 'strerror', None) or error}.") from error


def disk_full_reason(error: BaseException) -> str | None:
    """Return the part of an error's message that says that a disk or a quota is full, or None."""
    return next((message for message in _DISK_FULL_MESSAGES if message in str(error)), None)


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """Provide a private folder for the length of the block. If this process is killed, a later one removes it."""
    with as_storage_error("write", Path(os.environ.get("TMPDIR", "/tmp"))):
        folder = tempfile.TemporaryDirectory(prefix=f"{_scratch_prefix()}{os.getpid()}-", ignore_cleanup_errors=True)
    with folder:
        try:
            yield Path(folder.name)
        except Exception as error:
            reason = disk_full_reason(error)
            if isinstance(error, RaytrainError) or not reason:
                raise
            raise StorageError(f"Cannot write {folder.name}: {reason}.") from error


@functools.cache
def _scratch_prefix() -> str:
    """Return how this machine's scratch folders are named. The first call also removes those of dead processes."""
    prefix = f"raytrain-{digest(pid_space())[:8]}-"
    for folder in Path(tempfile.gettempdir()).glob(f"{prefix}*"):
        pid = folder.name.removeprefix(prefix).partition("-")[0]
        if pid.isdecimal() and is_alive({"pid": int(pid), "pids": pid_space()}) is False:
            shutil.rmtree(folder, ignore_errors=True)
    return prefix


def sync(file: Path) -> None:
    """Wait until the file and its name are on the disk."""
    with as_storage_error("write", file):
        _sync(file)
        _sync_folder(file.parent)


@dataclass(frozen=True)
class LocalLocation(Location):
    """A file or a folder in the file system."""

    _path: Path

    def __str__(self) -> str:
        return str(self._path)

    def __truediv__(self, name: str) -> "LocalLocation":
        return LocalLocation(self._path / name)

    @property
    def name(self) -> str:
        return self._path.name

    @property
    def parent(self) -> "LocalLocation":
        return LocalLocation(self._path.parent)

    @property
    def path(self) -> Path:
        return self._path

    def read(self) -> bytes | None:
        with as_storage_error("read", self._path):
            try:
                return self._path.read_bytes()
            except (FileNotFoundError, NotADirectoryError):
                return None

    def read_part(self, start: int, end: int) -> bytes:
        with as_storage_error("read", self._path), self._path.open("rb", buffering=0) as stream:
            return os.pread(stream.fileno(), end - start, start)

    def write(self, content: bytes) -> None:
        with as_storage_error("write", self._path), atomic_write(self._path) as temporary:
            temporary.write_bytes(content)

    def write_from(self, offset: int, content: bytes) -> int:
        with as_storage_error("write", self._path):
            if not offset:
                self._path.parent.mkdir(parents=True, exist_ok=True)
            with self._path.open("ab") as stream:
                size = stream.tell()
                if size > offset:
                    stream.truncate(offset)
                stream.write(content)
        return min(size, offset) + len(content)

    def create(self, content: bytes) -> bool:
        with as_storage_error("write", self._path):
            self._path.parent.mkdir(parents=True, exist_ok=True)
            try:
                stream = self._path.open("xb")
            except FileExistsError:
                return False
            try:
                with stream:
                    stream.write(content)
                sync(self._path)
            except (OSError, StorageError):
                self._path.unlink(missing_ok=True)
                raise
            return True

    def is_file(self) -> bool:
        return self._path.is_file()

    def files(self) -> list[str]:
        walk = os.walk(self._path, followlinks=True)
        return sorted(str(Path(parent, name).relative_to(self._path)) for parent, _, names in walk for name in names)

    def folders(self) -> list[str]:
        with as_storage_error("list", self._path):
            try:
                with os.scandir(self._path) as entries:
                    return sorted(entry.name for entry in entries if entry.is_dir())
            except (FileNotFoundError, NotADirectoryError):
                return []

    def version(self) -> FileVersion | None:
        with as_storage_error("read", self._path):
            try:
                status = self._path.stat() if self.is_file() else None
            except FileNotFoundError:  # it was deleted just now
                status = None
        if status is None:
            return None
        return FileVersion(status.st_size, f"{status.st_ino}-{status.st_size}-{status.st_ctime_ns}")

    def versions(self) -> dict[str, FileVersion]:
        return {name: version for name in self.files() if (version := (self / name).version())}

    def delete(self) -> None:
        with as_storage_error("delete", self._path):
            if self._path.is_dir():
                shutil.rmtree(self._path, ignore_errors=True)  # a stale worker may still be writing in it
            else:
                self._path.unlink(missing_ok=True)

    def discard_unfinished(self, older_than: float) -> None:
        cutoff = time.time() - max(older_than, _LONGEST_PAUSE_IN_A_WRITE_SECONDS)
        for file in (self._path / name for name in self.files()):
            with suppress(OSError):
                if _TEMPORARY_NAME.fullmatch(file.name) and file.stat().st_mtime < cutoff:
                    file.unlink()

    def move_to(self, target: "LocalLocation") -> None:
        target.delete()
        with as_storage_error("write", target.path):
            self._path.rename(target.path)
            _sync_folder(target.path.parent)

    def upload(self, file: Path) -> None:
        with as_storage_error("write", self._path), atomic_write(self._path) as temporary:
            shutil.copyfile(file, temporary)

    def fetch(self) -> Path:
        return self._path

    def reading(self) -> AbstractContextManager[Path]:
        return nullcontext(self._path)

    @contextmanager
    def writing(self) -> Iterator[Path]:
        try:
            with as_storage_error("write", self._path):
                self._path.mkdir(parents=True, exist_ok=True)
                yield self._path
                files = [self._path / name for name in self.files()]
                mode = _mode_of_a_new_file(self._path)
                for file in files:
                    if stat.S_IMODE(file.stat().st_mode) != mode:  # safetensors writes for its owner alone
                        with suppress(OSError):  # some network disks have no modes
                            file.chmod(mode)
                    _sync(file)
                for folder in {self._path.parent, *(file.parent for file in files)}:
                    _sync_folder(folder)
        except BaseException:
            self.delete()  # on a full disk, the partial files are what is filling it
            raise


def _temporary_in(folder: Path) -> Path:
    return folder / f".{uuid.uuid4().hex}.tmp"


def _mode_of_a_new_file(folder: Path) -> int:
    """Find the mode by making a file. That heeds a default ACL, and reading the umask is not safe among threads."""
    probe = _temporary_in(folder)
    probe.touch()
    try:
        return stat.S_IMODE(probe.stat().st_mode)
    finally:
        probe.unlink()


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _sync_folder(folder: Path) -> None:
    with suppress(OSError):  # some network disks cannot
        _sync(folder)
