"""Removing damaged files before a resume reads them, so that each counts as absent."""

import json
import re

import numpy as np

from raytrain.config.loading import dump_tree
from raytrain.runs.layout import INPUTS, JOB, RESULT, STATUS
from raytrain.storage import Location
from raytrain.storage.damage import ends_of, looks_intact
from raytrain.storage.location import parse_json
from raytrain.storage.notices import warn

_UNCHECKED = "It is written again from this job, which can no longer be compared with the one that began the run."
_CONSEQUENCES = {
    JOB: _UNCHECKED,
    INPUTS: _UNCHECKED,
    STATUS: "It is made again from the logs.",
    RESULT: "The run finishes again from its last checkpoint.",
}


def discard_damaged_records(run: Location) -> list[str]:
    """Remove the run's damaged records, and return their names.

    A finished run's result has copies of its job and its inputs, from which those two files are written again.
    """
    found = {name: (run / name).version() for name in _CONSEQUENCES}
    damaged = [name for name, version in found.items() if version and not looks_intact(run / name, version.size)]
    copies = (parse_json((run / RESULT).read()) or {}).get("provenance") if damaged else None
    for name in damaged:
        if copies and name in (JOB, INPUTS):
            warn(f"{run / name} is damaged. It is written again from {RESULT}.")
            text = dump_tree(copies["job"]) if name == JOB else json.dumps(copies["inputs"])
            (run / name).write(text.encode())
        else:
            warn(f"{run / name} is damaged. {_CONSEQUENCES[name]}")
            (run / name).delete()
    return damaged


def discard_damaged_labels(labelled: Location) -> None:
    """Have a teacher label its damaged blocks again. A block is a shard, and a marker that says it is complete."""
    sizes = {name: version.size for name, version in labelled.versions().items()}
    for marker in (name for name in sizes if re.fullmatch(r"\d+\.json", name)):
        shard = f"{marker.removesuffix('.json')}-00000.arrow"
        if not (_is_whole(labelled, marker, sizes) and _is_whole(labelled, shard, sizes)):
            warn(f"The teacher's labels in {labelled / shard} are damaged or gone, and are made again.")
            (labelled / marker).delete()


def discard_damaged_notes(notes: Location) -> None:
    """Make a corpus stage start over if any of its working files is damaged, since they depend on one another."""
    sizes = {name: version.size for name, version in notes.versions().items()}

    def is_sound(name: str) -> bool:
        partition, _, ending = name.rpartition(".")
        if ending == "hashes":  # there is one of 8 bytes for each mark in the partition's `firsts`
            size = 8 * sizes.get(f"{partition}.firsts", sizes[name] // 8)
            if sizes[name] != size:
                return False
            if not size or not notes.path:
                return True
            return all(any(end) for end in ends_of(notes / name, size))  # neither end is all NULs
        if ending == "firsts" and notes.path:  # NULs would say that the partition holds only repeats
            return any((notes / name).read() or b"") or _holds_only_repeats(notes, int(partition))
        return ending not in ("json", "jsonl") or _is_whole(notes, name, sizes)

    for name in sorted(sizes, key=_hashes_first):
        if not is_sound(name):
            warn(f"{notes / name} is damaged, so the corpus stage starts over.")
            notes.delete()
            return


def _hashes_first(name: str) -> bool:
    return not name.endswith(".hashes")


def _holds_only_repeats(notes: Location, partition: int) -> bool:
    def hashes(number: int) -> np.ndarray:
        return np.frombuffer((notes / f"{number}.hashes").read() or b"", "<i8")

    unseen = hashes(partition)
    for earlier in range(partition):
        if unseen.size:
            unseen = np.setdiff1d(unseen, hashes(earlier))
    return not unseen.size


def _is_whole(folder: Location, name: str, sizes: dict[str, int]) -> bool:
    """Only a file on a disk needs a look, because an object store keeps a file whole or not at all."""
    return name in sizes and (folder.path is None or looks_intact(folder / name, sizes[name]))
