"""A file that one process appends to."""

from raytrain.storage.local import sync
from raytrain.storage.location import Location


class GrowingFile:
    """A file that can be appended to and truncated.

    On a disk each change is written at once. For an object store, changes wait in memory until `flush`.
    """

    def __init__(self, file: Location) -> None:
        self.file = file
        version = file.version()
        self._stored_bytes = version.size if version else 0
        self._kept_bytes = self._stored_bytes  # this is the smaller while a truncation waits to be stored
        self._pending = bytearray()

    @property
    def size(self) -> int:
        return self._kept_bytes + len(self._pending)

    def read_part(self, start: int, end: int) -> bytes:
        stored = self.file.read_part(start, min(end, self._kept_bytes)) if start < self._kept_bytes else b""
        return stored + self._pending[max(start - self._kept_bytes, 0) : max(end - self._kept_bytes, 0)]

    def append(self, content: bytes) -> None:
        self._pending += content
        if self.file.path:
            self._store()

    def truncate(self, size: int) -> None:
        del self._pending[max(size - self._kept_bytes, 0) :]
        self._kept_bytes = min(self._kept_bytes, size)
        if self.file.path:
            self._store()

    def flush(self) -> None:
        """Store what was appended so that it outlasts a power cut."""
        self._store()
        if self.file.path and self.file.is_file():
            sync(self.file.path)

    def _store(self) -> None:
        """Write the changes. If that fails midway, the next write starts at the same offset, so no half line stays."""
        if self._pending or self._kept_bytes < self._stored_bytes:
            self._kept_bytes = self._stored_bytes = self.file.write_from(self._kept_bytes, bytes(self._pending))
            self._pending.clear()
