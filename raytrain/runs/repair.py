"""Removing damaged files before a resume reads them, so that each counts as absent."""

import json
import re

import numpy as np

from raytrain.config.loading import dump_tree
from raytrain.runs.layout import INPUTS, JOB, RESULT, STATUS
from raytrain.storage import Location
from raytrain.storage.damage import ends_of, looks_whole
from raytrain.storage.location import parsed
from raytrain.storage.notices import warn

_UNCHECKED = "It is written again from this job, which can no longer be compared with the one that began the run."
_CONSEQUENCES = {
    JOB: _UNCHECKED,
    INPUTS: _UNCHECKED,
    STATUS: "It is made again from the logs.",
    RESULT: "The run finishes again from its last checkpoint.",
}


def discard_damaged_records(run: Location) -> list[str]:
    """Return the names of the files that were damaged. A finished run's result has copies of its job and its inputs."""
    found = {name: (run / name).version() for name in _CONSEQUENCES}
    damaged = [name for name, version in found.items() if version and not looks_whole(run / name, version.size)]
    copies = (parsed((run / RESULT).read()) or {}).get("provenance") if damaged else None
    for name in damaged:
        if copies and name in (JOB, INPUTS):
            warn(f"{run / name} is damaged. It is written again from {RESULT}.")
            (run / name).write((dump_tree(copies["job"]) if name == JOB else json.dumps(copies["inputs"])).encode())
        else:
            warn(f"{run / name} is damaged. {_CONSEQUENCES[name]}")
            (run / name).delete()
    return damaged


def discard_damaged_labels(labelled: Location) -> None:
    """A teacher's block is a shard, and a note that says that the shard is whole."""
    sizes = {name: version.size for name, version in labelled.versions().items()}
    for note in (name for name in sizes if re.fullmatch(r"\d+\.json", name)):
        files = [note, f"{note.removesuffix('.json')}-00000.arrow"]
        if not all(_is_whole(labelled, name, sizes) for name in files):
            warn(f"The teacher's labels in {labelled / files[1]} are damaged or gone, and are made again.")
            (labelled / note).delete()


def discard_damaged_notes(notes: Location) -> None:
    """A corpus stage's notes rest on one another, so one that is damaged makes the stage start over."""
    sizes = {name: version.size for name, version in notes.versions().items()}

    def is_sound(name: str) -> bool:
        piece, _, ending = name.rpartition(".")
        if ending == "hashes":  # there is one of 8 bytes for each mark in the piece's `firsts`
            size = 8 * sizes.get(f"{piece}.firsts", sizes[name] // 8)
            return sizes[name] == size and (not size or not notes.path or all(map(any, ends_of(notes / name, size))))
        if ending == "firsts" and notes.path:  # NULs would say that the piece holds only repeats
            return any((notes / name).read() or b"") or _holds_only_repeats(notes, int(piece))
        return ending not in ("json", "jsonl") or _is_whole(notes, name, sizes)

    if damaged := next((name for name in sorted(sizes, key=_hashes_first) if not is_sound(name)), None):
        warn(f"{notes / damaged} is damaged, so the corpus stage starts over.")
        notes.delete()


def _hashes_first(name: str) -> bool:
    return not name.endswith(".hashes")


def _holds_only_repeats(notes: Location, piece: int) -> bool:
    def hashes(number: int) -> np.ndarray:
        return np.frombuffer((notes / f"{number}.hashes").read() or b"", "<i8")

    unseen = hashes(piece)
    for earlier in range(piece):
        if unseen.size:
            unseen = np.setdiff1d(unseen, hashes(earlier))
    return not unseen.size


def _is_whole(folder: Location, name: str, sizes: dict[str, int]) -> bool:
    """S3 stores a file whole or not at all."""
    return name in sizes and (folder.path is None or looks_whole(folder / name, sizes[name]))
