"""A file that one process appends to."""

from raytrain.storage.local import sync
from raytrain.storage.location import Location


class GrowingFile:
    """On a disk each change is written at once. For an object store, changes wait in memory until `flush`."""

    def __init__(self, file: Location) -> None:
        self.file = file
        self._kept = self._stored = version.size if (version := file.version()) else 0
        self._pending = bytearray()

    @property
    def size(self) -> int:
        return self._kept + len(self._pending)

    def read_part(self, start: int, end: int) -> bytes:
        stored = self.file.read_part(start, min(end, self._kept)) if start < self._kept else b""
        return stored + self._pending[max(start - self._kept, 0) : max(end - self._kept, 0)]

    def append(self, content: bytes) -> None:
        self._pending += content
        if self.file.path:
            self._store()

    def truncate(self, size: int) -> None:
        del self._pending[max(size - self._kept, 0) :]
        self._kept = min(self._kept, size)
        if self.file.path:
            self._store()

    def flush(self) -> None:
        """Store what was appended so that it outlasts a power cut."""
        self._store()
        if self.file.path and self.file.is_file():
            sync(self.file.path)

    def _store(self) -> None:
        """After a write that failed part of the way, the next starts at the same place, so no half of a line stays."""
        if self._pending or self._kept < self._stored:
            self._kept = self._stored = self.file.write_from(self._kept, bytes(self._pending))
            self._pending.clear()
