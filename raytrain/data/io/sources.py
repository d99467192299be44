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

STAGE_OUTPUT_SUFFIX = ".raytrain.jsonl"
"""The files that a corpus stage writes have this ending."""
STAGE_SQUAD_SUFFIX = ".raytrain.json"
"""Those of a questions stage have this one."""

_GLOB = re.compile(r"[*?\[]")
_BRACES = re.compile(r"\{([^{}]*,[^{}]*)\}")
_NOT_DATA = re.compile(r"(^|/)(\.|__MACOSX/|~\$|_SUCCESS$|(readme|licen[cs]e)(\.(md|txt))?$)", re.IGNORECASE)


@dataclass(frozen=True)
class Source:
    """One input file, and what is known of it from the way in which it was found."""

    name: str
    """The name by which the user knows the file, for messages."""
    location: Location
    listed: bool = False
    """Whether it was found in a folder or by a glob, rather than named."""
    partners: "tuple[Source, ...]" = ()
    """The files that hold the targets for its texts, in the same order."""
    version: FileVersion | None = None
    """Its size and tag, if the listing of its folder gave them."""
    original: "Source | None" = None
    """If this is a local copy of a byte range, the file that the range is from."""
    within: str | None = None
    """Its path from the folder that was listed, or from where a glob's first wildcard is."""
    standoff: "Source | None" = None
    """The `.ann` file in which brat keeps this text's annotations."""
    is_brat: bool = False
    """Whether it was found together with `.ann` files."""

    def unit(self, chosen: str | None) -> str:
        """Return what one record of plain text is: `chosen`, or else a listed file whole and a named one by line."""
        if chosen:
            return chosen
        return "file" if self.listed else "line"

    @functools.cached_property
    def path(self) -> Path:
        """The file on this machine's disk. A remote one is downloaded on first use."""
        return self.location.fetch()

    @property
    def suffix(self) -> str:
        return suffix_of(self.location.name)

    @property
    def is_stage_output(self) -> bool:
        """Whether a stage wrote it. If so, it is read with default settings, whatever the job's are."""
        return self.location.name.endswith((STAGE_OUTPUT_SUFFIX, STAGE_SQUAD_SUFFIX))

    @property
    def place(self) -> dict[str, str]:
        """The cells `file` and `folder`, which say where a text is from in formats that have no columns."""
        if self.original:
            return self.original.place
        name = PurePosixPath(self.name if "://" in self.name else self.path.absolute())
        return {"file": name.name, "folder": name.parent.name}

    @property
    def document_cells(self) -> dict[str, str]:
        """The cells that name a document. If it was found in a folder, the folder that it is in is its label."""
        if not self.within:
            return self.place
        return self.place | {"file": self.within, "label": self.place["folder"]}

    def open(self, encoding: str, newline: str | None = None) -> TextIO:
        """Open the file as text, unpacking gzip and dropping UTF-8's byte order mark."""
        opener = gzip.open if self.path.suffix.lower() == ".gz" else open
        return opener(self.path, "rt", encoding="utf-8-sig" if encoding == "utf-8" else encoding, newline=newline)


def suffix_of(name: str) -> str:
    """Return a name's extension in lower case, looking past `.gz`."""
    return PurePosixPath(name.lower().removesuffix(".gz")).suffix


def find_sources(paths: Sequence[str], root: str | None = None) -> list[Source]:
    """Return the files that these paths, folders, globs and addresses name. Relative paths start at `root`."""
    return _with_standoff([source for path in paths for source in _find_aligned(under_root(root, path))])


def _with_standoff(sources: list[Source]) -> list[Source]:
    """Pair brat's texts with their `.ann` files. Both stay in the list, since both decide what is read."""
    standoffs = {each.name.removesuffix(".ann") + ".txt": each for each in sources if each.name.endswith(".ann")}
    if not standoffs:
        return sources
    named = {source.name for source in sources}
    texts = [
        dataclasses.replace(each, name=name, location=locate(name), version=None, within=_with_txt_suffix(each.within))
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


def _with_txt_suffix(name: str | None) -> str | None:
    return name.removesuffix(".ann") + ".txt" if name else name


def under_root(root: str | None, path: str) -> str:
    """Return the address of a path that a job gives beside `data.root`."""
    if root is None or "://" in path or path.startswith(("/", "~")):
        return path
    return f"{root.rstrip('/')}/{path}"


def _find_aligned(address: str) -> list[Source]:
    """Find the files at an address, where `train.{de,en}` means texts and their targets.

    In folders and globs, the files of each side pair up by the rest of their names.
    """
    braces = _BRACES.search(address)
    if not braces or ("://" not in address and Path(address).expanduser().exists()):
        return _find(address)
    in_file_name = "/" not in address[braces.end() :] and bool(_GLOB.search(address))
    sides: list[list[tuple[str, Source]]] = []
    for alternative in map(str.strip, braces[1].split(",")):
        side = []
        for source in _find(address.replace(braces[0], alternative)):
            name = source.location.name
            key = "".join(name.rsplit(alternative, 1)) if in_file_name else name
            side.append((key, source))
        sides.append(side)
    counts = [Counter(key for key, _ in side) for side in sides]
    for side in sides:
        for key, source in side:
            if source.listed and len({count[key] for count in counts}) > 1:
                raise InputError(f"{source.name} has no partner of the same name on each side of {address}.")
    ordered = [[source for _, source in sorted(side, key=lambda keyed: keyed[0])] for side in sides]
    return [dataclasses.replace(texts, partners=tuple(targets)) for texts, *targets in zip(*ordered, strict=True)]


def _find(address: str) -> list[Source]:
    if address.startswith(("https://", "http://")):
        return [Source(address.partition("?")[0], locate(download(address)))]  # a query may hold a signature
    if address.startswith("hf://"):
        return [Source(address, locate(hub_dataset(address)))]
    location = locate(address)
    if location.is_file():
        return [Source(address, location)]
    found = location.versions()
    names = list(found)
    if not names and (wildcard := _GLOB.search(address)):
        folder = address[: wildcard.start()].rpartition("/")[0]
        location = locate(folder or ".")
        pattern = address[len(folder) :].lstrip("/")
        found = location.versions()
        names = [name for name in found if _matches(name.split("/"), pattern.split("/"))]
    names = sorted(name for name in names if not _NOT_DATA.search(name))
    if not names:
        raise InputError(f"No data at {address}: no such file, and no file in such a folder.")
    return [
        Source(str(location / name), location / name, listed=True, version=found[name], within=name) for name in names
    ]


def _matches(parts: list[str], pattern: list[str]) -> bool:
    """Match a path by a shell's rules: `*` stays within a folder, and `**` crosses any number of them."""
    if not parts or not pattern:
        return not parts and not pattern
    if pattern[0] == "**":
        return any(_matches(parts[skip:], pattern[1:]) for skip in range(len(parts) + 1))
    return fnmatch.fnmatchcase(parts[0], pattern[0]) and _matches(parts[1:], pattern[1:])
