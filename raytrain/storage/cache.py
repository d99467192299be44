"""Folders that are built once, named by what they were built from, and shared by every run in a storage.

On a shelf, `KEY.txt` points to the folder `KEY-ID`. Beside that, `KEY-ID.files` has the size and checksum of each of
its files, and `KEY-ID.draft` names the process that is still building it.
"""

import fnmatch
import re
import time
import uuid
import zlib
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from raytrain.errors import StorageError
from raytrain.storage.damage import looks_whole
from raytrain.storage.local import LocalLocation, naming_failures
from raytrain.storage.location import Location, parsed
from raytrain.storage.notices import warn
from raytrain.storage.processes import is_alive, this_process
from raytrain.storage.retries import briefly

ABANDONED_AFTER_SECONDS = 24 * 3600
"""How long what was begun on another machine may lie untouched before it is taken for the work of a dead process."""

_FOLDER = re.compile(r"(?P<key>[\w-]+)-[0-9a-f]{8}")

Needs = Callable[[Location], Iterable[str]]


def _files_of_a_model(folder: Location) -> list[str]:
    shards = (parsed((folder / "model.safetensors.index.json").read()) or {}).get("weight_map", {}).values()
    index = ["model.safetensors.index.json"] if any("-of-" in name for name in folder.files()) else []
    return ["config.json", "tokenizer_config.json", "tokenizer.json", "*.safetensors", *index, *set(shards)]


def cached(
    storage: Location, kind: str, key: str, build: Callable[[Path], None], needs: Needs = _files_of_a_model
) -> Location:
    """The folder for `key`, filled by `build` unless it is already there and whole.

    Each builder fills a folder of its own and then races to point the key at it, so neither a kill nor a second
    builder can leave a reader with half a folder. A folder with no list of its files must have a match for each of the
    patterns that `needs` gives.
    """
    shelf = storage / ".cache" / kind
    pointer = shelf / f"{key}.txt"
    if name := _pointed_at(pointer):
        if not (fault := _fault_in(shelf, name, needs)):
            return shelf / name
        warn(f"The cache {shelf / name} is made again: {fault}.")
        if _pointed_at(pointer) == name:
            pointer.delete()
        _remove(shelf, name)
    elif pointer.is_file():
        warn(f"{pointer} is damaged, so what it pointed to is made again.")
    _remove_abandoned(shelf)
    name = f"{key}-{uuid.uuid4().hex[:8]}"
    try:
        _fill(shelf, name, build)
    except BaseException:
        with briefly(), suppress(StorageError):
            _remove(shelf, name)
        raise
    if not pointer.create(name.encode()):
        if winner := _pointed_at(pointer):
            _remove(shelf, name)
            return shelf / winner
        pointer.write(name.encode())  # it is damaged, or its maker died before filling it
    (shelf / f"{name}.draft").delete()
    return shelf / name


def _pointed_at(pointer: Location) -> str | None:
    found = _FOLDER.fullmatch((pointer.read() or b"").decode(errors="replace"))
    return found[0] if found and pointer.name == f"{found['key']}.txt" else None


def _fill(shelf: Location, name: str, build: Callable[[Path], None]) -> None:
    def claim() -> None:
        (shelf / f"{name}.draft").write_json(this_process() | {"time": time.time()})

    claim()
    with (shelf / name).writing() as folder:
        build(folder)
        listed = {file: [(folder / file).stat().st_size, _crc(folder / file)] for file in LocalLocation(folder).files()}
        claim()  # a long build must not look abandoned while it is uploaded
    (shelf / f"{name}.files").write_json(listed)


def _fault_in(shelf: Location, name: str, needs: Needs) -> str | None:
    folder = shelf / name
    sizes = {file: version.size for file, version in folder.versions().items()}
    if not sizes:
        return "it has been cleared"
    if (listed := (shelf / f"{name}.files").read_json()) is not None:
        missing = [file for file in listed if file not in sizes]
        damaged = (file for file, (size, crc) in listed.items() if sizes[file] != size or _differs(folder / file, crc))
    else:
        missing = [pattern for pattern in needs(folder) if not fnmatch.filter(sizes, pattern)]
        damaged = (file for file, size in sizes.items() if not looks_whole(folder / file, size))
    if missing:
        return f"it has no {missing[0]}"
    return next((f"its {file} is damaged" for file in damaged), None)


def _differs(file: Location, crc: int) -> bool:
    """An object store keeps its own checksums, so only a file on a disk is read."""
    return file.path is not None and _crc(file.path) != crc


def _crc(file: Path) -> int:
    crc = 0
    with naming_failures("read", file), file.open("rb") as stream:
        while block := stream.read(1 << 20):
            crc = zlib.crc32(block, crc)
    return crc


def _remove_abandoned(shelf: Location) -> None:
    """Remove the drafts of builders that were killed. A folder that was finished stays: a run may be reading it."""
    entries = {file.partition("/")[0] for file in shelf.files()}
    for name in {entry.partition(".")[0] for entry in entries}:
        found = _FOLDER.fullmatch(name)
        if not found or (f"{name}.files" in entries and f"{name}.draft" not in entries):
            continue
        with suppress(StorageError, OSError):  # it may be a teammate's, or be going as it is looked at
            if _is_abandoned(shelf, name) and _pointed_at(shelf / f"{found['key']}.txt") != name:
                _remove(shelf, name)
    shelf.discard_unfinished(ABANDONED_AFTER_SECONDS)


def _is_abandoned(shelf: Location, name: str) -> bool:
    builder, folder = parsed((shelf / f"{name}.draft").read()) or {}, shelf / name
    if (alive := is_alive(builder)) is not None:
        return not alive
    times = [builder["time"]] if builder else []
    if folder.path:
        times += [(folder.path / file).stat().st_mtime for file in folder.files()]
    return bool(times) and time.time() - max(times) > ABANDONED_AFTER_SECONDS


def _remove(shelf: Location, name: str) -> None:
    for entry in (name, f"{name}.files", f"{name}.draft"):
        (shelf / entry).delete()
