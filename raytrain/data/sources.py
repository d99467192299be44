"""From the paths in a job to local files: globs, folders, S3, HTTP and hub datasets."""

import fnmatch
import gzip
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import TextIO

from raytrain.data.downloads import download, hub_dataset
from raytrain.errors import InputError
from raytrain.storage import locate

_GLOB = re.compile(r"[*?\[]")
_NOT_DATA = re.compile(r"(^|/)(\.|__MACOSX/|~\$|_SUCCESS$|(readme|licen[cs]e)(\.(md|txt))?$)", re.IGNORECASE)


@dataclass(frozen=True)
class Source:
    name: str
    """As the user knows it."""
    path: Path
    listed: bool = False
    """Found in a folder or by a glob, rather than named."""

    @property
    def suffix(self) -> str:
        return suffix_of(self.path.name)

    def open(self, encoding: str, newline: str | None = None) -> TextIO:
        opener = gzip.open if self.path.suffix.lower() == ".gz" else open
        return opener(self.path, "rt", encoding="utf-8-sig" if encoding == "utf-8" else encoding, newline=newline)


def suffix_of(name: str) -> str:
    return PurePosixPath(name.lower().removesuffix(".gz")).suffix


def find_sources(paths: Sequence[str], root: str | None = None) -> list[Source]:
    return [source for path in paths for source in _find(_under(root, path))]


def _under(root: str | None, path: str) -> str:
    return path if root is None or "://" in path or path.startswith(("/", "~")) else f"{root.rstrip('/')}/{path}"


def _find(address: str) -> list[Source]:
    if address.startswith(("https://", "http://")):
        return [Source(address.partition("?")[0], download(address))]  # a query may hold a signature
    if address.startswith("hf://"):
        return [Source(address, hub_dataset(address))]
    location = locate(address)
    if location.is_file():
        return [Source(address, location.fetch())]
    names = location.files()
    if not names and (wildcard := _GLOB.search(address)):
        folder = address[: wildcard.start()].rpartition("/")[0]
        location, pattern = locate(folder or "."), address[len(folder) :].lstrip("/")
        names = [name for name in location.files() if _matches(name.split("/"), pattern.split("/"))]
    names = [name for name in names if not _NOT_DATA.search(name)]
    if not names:
        raise InputError(f"No data at {address}: no such file, and no file in such a folder.")
    return [Source(str(location / name), (location / name).fetch(), listed=True) for name in names]


def _matches(parts: list[str], pattern: list[str]) -> bool:
    """Shell rules: `*` stays within a folder and `**` crosses any number of them."""
    if not parts or not pattern:
        return not parts and not pattern
    if pattern[0] == "**":
        return any(_matches(parts[skip:], pattern[1:]) for skip in range(len(parts) + 1))
    return fnmatch.fnmatchcase(parts[0], pattern[0]) and _matches(parts[1:], pattern[1:])
