"""From the paths in a job to local files: globs, folders, S3, HTTP and hub datasets."""

import dataclasses
import fnmatch
import functools
import gzip
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import TextIO

from raytrain.data.io.downloads import download, hub_dataset
from raytrain.errors import InputError
from raytrain.storage import Location, locate
from raytrain.storage.location import FileVersion

OWN_ENDING = ".raytrain.jsonl"
"""Of the files that a corpus stage writes."""

_GLOB = re.compile(r"[*?\[]")
_ALIGNED = re.compile(r"\{([^{}]*,[^{}]*)\}")
_NOT_DATA = re.compile(r"(^|/)(\.|__MACOSX/|~\$|_SUCCESS$|(readme|licen[cs]e)(\.(md|txt))?$)", re.IGNORECASE)


@dataclass(frozen=True)
class Source:
    name: str
    """As the user knows it."""
    location: Location
    listed: bool = False
    """Found in a folder or by a glob, rather than named."""
    partners: "tuple[Source, ...]" = ()
    """Files that hold the targets for its texts, in the same order."""
    version: FileVersion | None = None
    """If the listing told it."""
    whole: "Source | None" = None
    """The file that this is a copy of a part of."""
    within: str | None = None
    """Its path from the folder that was listed, or from where a glob's first wildcard is."""
    standoff: "Source | None" = None
    """The `.ann` file in which brat keeps this text's annotations."""
    is_brat: bool = False
    """Whether it was found together with `.ann` files."""

    def unit(self, chosen: str | None) -> str:
        """What one record of plain text is."""
        return chosen or ("file" if self.listed else "line")

    @functools.cached_property
    def path(self) -> Path:
        return self.location.fetch()

    @property
    def suffix(self) -> str:
        return suffix_of(self.location.name)

    @property
    def is_ours(self) -> bool:
        """If so, it is read by default settings, whatever the job says of its other files."""
        return self.location.name.endswith(OWN_ENDING)

    @property
    def place(self) -> dict[str, str]:
        """Cells for the formats that have no columns to say where a text is from."""
        if self.whole:
            return self.whole.place
        name = PurePosixPath(self.name if "://" in self.name else self.path.absolute())
        return {"file": name.name, "folder": name.parent.name}

    @property
    def document(self) -> dict[str, str]:
        """Cells that name a document. For one that was found in a folder, the folder that it is in is its label."""
        return self.place | ({"file": self.within, "label": self.place["folder"]} if self.within else {})

    def open(self, encoding: str, newline: str | None = None) -> TextIO:
        opener = gzip.open if self.path.suffix.lower() == ".gz" else open
        return opener(self.path, "rt", encoding="utf-8-sig" if encoding == "utf-8" else encoding, newline=newline)


def suffix_of(name: str) -> str:
    return PurePosixPath(name.lower().removesuffix(".gz")).suffix


def find_sources(paths: Sequence[str], root: str | None = None) -> list[Source]:
    return _with_standoff([source for path in paths for source in _find_aligned(_under(root, path))])


def _with_standoff(sources: list[Source]) -> list[Source]:
    """Pairs brat's texts with their `.ann` files. Both stay in the list, since both decide what is read."""
    standoffs = {each.name.removesuffix(".ann") + ".txt": each for each in sources if each.name.endswith(".ann")}
    if not standoffs:
        return sources
    named = {source.name for source in sources}
    texts = [
        dataclasses.replace(each, name=name, location=locate(name), version=None, within=_as_text_file(each.within))
        for name, each in standoffs.items()
        if name not in named and not name.startswith(("https://", "http://")) and locate(name).is_file()
    ]
    named.update(text.name for text in texts)
    orphans = {each.name for name, each in standoffs.items() if name not in named}
    folders = {name.rpartition("/")[0] for name in standoffs}

    def is_brat(source: Source) -> bool:
        is_beside = source.name.rpartition("/")[0] in folders or source.suffix == ".conf"
        return is_beside and source.name not in orphans

    return [
        dataclasses.replace(each, standoff=standoffs.get(each.name), is_brat=is_brat(each)) for each in sources + texts
    ]


def _as_text_file(name: str | None) -> str | None:
    return name and name.removesuffix(".ann") + ".txt"


def _under(root: str | None, path: str) -> str:
    return path if root is None or "://" in path or path.startswith(("/", "~")) else f"{root.rstrip('/')}/{path}"


def _find_aligned(address: str) -> list[Source]:
    """`train.{de,en}` is texts and their targets. In folders, files pair up by the rest of their names."""
    match = _ALIGNED.search(address)
    if not match or ("://" not in address and Path(address).expanduser().exists()):
        return _find(address)
    names = [name.strip() for name in match[1].split(",")]
    sides = [_find(address.replace(match[0], name)) for name in names]
    in_file_name = "/" not in address[match.end() :] and bool(_GLOB.search(address))
    keys = [
        ["".join(each.location.name.rsplit(name, 1)) if in_file_name else each.location.name for each in side]
        for name, side in zip(names, sides, strict=True)
    ]
    counts = [Counter(own) for own in keys]
    for side, own in zip(sides, keys, strict=True):
        for source, key in zip(side, own, strict=True):
            if source.listed and len({count[key] for count in counts}) > 1:
                raise InputError(f"{source.name} has no partner of the same name on each side of {address}.")
    ordered = [
        [side[n] for n in sorted(range(len(side)), key=own.__getitem__)] for side, own in zip(sides, keys, strict=True)
    ]
    return [dataclasses.replace(texts, partners=tuple(targets)) for texts, *targets in zip(*ordered, strict=True)]


def _find(address: str) -> list[Source]:
    if address.startswith(("https://", "http://")):
        return [Source(address.partition("?")[0], locate(download(address)))]  # a query may hold a signature
    if address.startswith("hf://"):
        return [Source(address, locate(hub_dataset(address)))]
    location = locate(address)
    if location.is_file():
        return [Source(address, location)]
    names = list(found := location.versions())
    if not names and (wildcard := _GLOB.search(address)):
        folder = address[: wildcard.start()].rpartition("/")[0]
        location, pattern = locate(folder or "."), address[len(folder) :].lstrip("/")
        found = location.versions()
        names = [name for name in found if _matches(name.split("/"), pattern.split("/"))]
    names = sorted(name for name in names if not _NOT_DATA.search(name))
    if not names:
        raise InputError(f"No data at {address}: no such file, and no file in such a folder.")
    return [
        Source(str(location / name), location / name, listed=True, version=found[name], within=name) for name in names
    ]


def _matches(parts: list[str], pattern: list[str]) -> bool:
    """Shell rules: `*` stays within a folder and `**` crosses any number of them."""
    if not parts or not pattern:
        return not parts and not pattern
    if pattern[0] == "**":
        return any(_matches(parts[skip:], pattern[1:]) for skip in range(len(parts) + 1))
    return fnmatch.fnmatchcase(parts[0], pattern[0]) and _matches(parts[1:], pattern[1:])
