"""A sweep's folder as a pyarrow file system, which is what Tune reads checkpoints and errors through."""

from typing import Any, NoReturn

import pyarrow
from pyarrow.fs import FileInfo, FileSystem, FileSystemHandler, FileType, LocalFileSystem, PyFileSystem

from raytrain.storage import Location, locate


def filesystem_and_path(folder: Location) -> tuple[FileSystem, str]:
    """Return a file system that reaches `folder`, and the folder's path in it, which for a store is `bucket/prefix`."""
    if folder.path:
        return LocalFileSystem(), str(folder.path)
    scheme, _, path = str(folder).partition("://")
    return PyFileSystem(_ObjectStore(scheme)), path


class _ObjectStore(FileSystemHandler):
    """Reads a store with raytrain's own client. pyarrow's take other credentials, and do not know `az://`."""

    def __init__(self, scheme: str) -> None:
        self._scheme = scheme

    def get_type_name(self) -> str:
        return self._scheme

    def normalize_path(self, path: str) -> str:
        return path

    def get_file_info(self, paths: list[str]) -> list[FileInfo]:
        return [self._info(path) for path in paths]

    def get_file_info_selector(self, selector: Any) -> list[FileInfo]:
        found = {}
        for name, version in self._locate(selector.base_dir).versions().items():
            parts = name.split("/")
            depth = len(parts) if selector.recursive else 1
            for length in range(1, depth + 1):
                path = "/".join([selector.base_dir, *parts[:length]])
                if length == len(parts):
                    found[path] = FileInfo(path, FileType.File, size=version.size)
                else:
                    found[path] = FileInfo(path, FileType.Directory)
        return list(found.values())

    def open_input_file(self, path: str) -> Any:
        content = self._locate(path).read()
        if content is None:
            raise FileNotFoundError(f"{self._scheme}://{path}")
        return pyarrow.BufferReader(content)

    def open_input_stream(self, path: str) -> Any:
        return self.open_input_file(path)

    def _refuse_to_write(self, *_: Any, **__: Any) -> NoReturn:
        raise PermissionError("A sweep's folder can be read through Ray Tune, but not changed.")

    create_dir = delete_dir = delete_dir_contents = delete_root_dir_contents = delete_file = _refuse_to_write
    move = copy_file = open_output_stream = open_append_stream = _refuse_to_write

    def _info(self, path: str) -> FileInfo:
        location = self._locate(path)
        if version := location.version():
            return FileInfo(path, FileType.File, size=version.size)
        return FileInfo(path, FileType.Directory if location.files() else FileType.NotFound)

    def _locate(self, path: str) -> Location:
        return locate(f"{self._scheme}://{path}")
