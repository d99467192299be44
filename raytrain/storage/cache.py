"""Folders that are built once, named by what they were built from, and shared by every run in a storage.

Each kind of folder has a directory, `<storage>/.cache/KIND`, which holds:

    KEY.txt        the name of the finished folder for a key
    KEY-ID/        a folder
    KEY-ID.files   the size and the checksum of each of its files
    KEY-ID.draft   the process that is still building it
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
from raytrain.storage.damage import looks_intact
from raytrain.storage.local import LocalLocation, as_storage_error
from raytrain.storage.location import Location, parse_json
from raytrain.storage.notices import warn
from raytrain.storage.processes import is_alive, this_process
from raytrain.storage.retries import brief_retries

ABANDONED_AFTER_SECONDS = 24 * 3600
"""Work that was begun on another machine is taken for a dead process's once it is untouched for this long."""

_FOLDER = re.compile(r"(?P<key>[\w-]+)-[0-9a-f]{8}")

RequiredFiles = Callable[[Location], Iterable[str]]
"""Given a folder, this returns patterns for the files that it must have."""


def _files_of_a_model(folder: Location) -> list[str]:
    shards = (parse_json((folder / "model.safetensors.index.json").read()) or {}).get("weight_map", {}).values()
    index = ["model.safetensors.index.json"] if any("-of-" in name for name in folder.files()) else []
    return ["config.json", "tokenizer_config.json", "tokenizer.json", "*.safetensors", *index, *set(shards)]


def cached(
    storage: Location,
    kind: str,
    key: str,
    build: Callable[[Path], None],
    required_files: RequiredFiles = _files_of_a_model,
) -> Location:
    """Return the folder for `key`, calling `build` to fill it unless it is already there and undamaged.

    Each builder fills a folder of its own and then races to point the key at it, so neither a kill nor a second
    builder can leave a reader with half a folder. A folder that has no list of its files is checked against
    `required_files` instead.
    """
    cache_dir = storage / ".cache" / kind
    pointer = cache_dir / f"{key}.txt"
    if name := _read_pointer(pointer):
        damage = _find_damage(cache_dir, name, required_files)
        if not damage:
            return cache_dir / name
        warn(f"The cache {cache_dir / name} is made again: {damage}.")
        if _read_pointer(pointer) == name:
            pointer.delete()
        _remove(cache_dir, name)
    elif pointer.is_file():
        warn(f"{pointer} is damaged, so what it pointed to is made again.")
    _remove_abandoned(cache_dir)
    name = f"{key}-{uuid.uuid4().hex[:8]}"
    try:
        _fill(cache_dir, name, build)
    except BaseException:
        with brief_retries(), suppress(StorageError):
            _remove(cache_dir, name)
        raise
    if not pointer.create(name.encode()):
        if winner := _read_pointer(pointer):
            _remove(cache_dir, name)
            return cache_dir / winner
        pointer.write(name.encode())  # it is damaged, or its maker died before filling it
    (cache_dir / f"{name}.draft").delete()
    return cache_dir / name


def _read_pointer(pointer: Location) -> str | None:
    found = _FOLDER.fullmatch((pointer.read() or b"").decode(errors="replace"))
    return found[0] if found and pointer.name == f"{found['key']}.txt" else None


def _fill(cache_dir: Location, name: str, build: Callable[[Path], None]) -> None:
    def claim() -> None:
        (cache_dir / f"{name}.draft").write_json(this_process() | {"time": time.time()})

    claim()
    with (cache_dir / name).writing() as folder:
        build(folder)
        manifest = {
            file: [(folder / file).stat().st_size, _crc(folder / file)] for file in LocalLocation(folder).files()
        }
        claim()  # a long build must not look abandoned while it is uploaded
    (cache_dir / f"{name}.files").write_json(manifest)


def _find_damage(cache_dir: Location, name: str, required_files: RequiredFiles) -> str | None:
    """Return what is wrong with a folder, for a warning, or None if nothing is."""
    folder = cache_dir / name
    sizes = {file: version.size for file, version in folder.versions().items()}
    if not sizes:
        return "it has been cleared"
    manifest = (cache_dir / f"{name}.files").read_json()
    if manifest is not None:
        missing = [file for file in manifest if file not in sizes]
        damaged = (
            file for file, (size, crc) in manifest.items() if sizes[file] != size or _has_wrong_crc(folder / file, crc)
        )
    else:
        missing = [pattern for pattern in required_files(folder) if not fnmatch.filter(sizes, pattern)]
        damaged = (file for file, size in sizes.items() if not looks_intact(folder / file, size))
    if missing:
        return f"it has no {missing[0]}"
    return next((f"its {file} is damaged" for file in damaged), None)


def _has_wrong_crc(file: Location, crc: int) -> bool:
    """Check a file on a disk. One in an object store is not read, since the store keeps its own checksums."""
    return file.path is not None and _crc(file.path) != crc


def _crc(file: Path) -> int:
    crc = 0
    with as_storage_error("read", file), file.open("rb") as stream:
        while block := stream.read(1 << 20):
            crc = zlib.crc32(block, crc)
    return crc


def _remove_abandoned(cache_dir: Location) -> None:
    """Remove the drafts of builders that were killed. A folder that was finished stays: a run may be reading it."""
    entries = {file.partition("/")[0] for file in cache_dir.files()}
    for name in {entry.partition(".")[0] for entry in entries}:
        found = _FOLDER.fullmatch(name)
        if not found or (f"{name}.files" in entries and f"{name}.draft" not in entries):
            continue
        with suppress(StorageError, OSError):  # it may be a teammate's, or be going as it is looked at
            if _is_abandoned(cache_dir, name) and _read_pointer(cache_dir / f"{found['key']}.txt") != name:
                _remove(cache_dir, name)
    cache_dir.discard_unfinished(ABANDONED_AFTER_SECONDS)


def _is_abandoned(cache_dir: Location, name: str) -> bool:
    builder = parse_json((cache_dir / f"{name}.draft").read()) or {}
    alive = is_alive(builder)
    if alive is not None:
        return not alive
    folder = cache_dir / name
    times = [builder["time"]] if builder else []
    if folder.path:
        times += [(folder.path / file).stat().st_mtime for file in folder.files()]
    return bool(times) and time.time() - max(times) > ABANDONED_AFTER_SECONDS


def _remove(cache_dir: Location, name: str) -> None:
    for entry in (name, f"{name}.files", f"{name}.draft"):
        (cache_dir / entry).delete()
