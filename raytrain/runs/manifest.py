"""Checkpoint folders: what makes one complete, which to resume from, and which to remove.

A worker writes the files. The driver, which holds the run's lease, then writes the manifest. A folder with no manifest
is not a checkpoint, so a worker that was cut off cannot add one.
"""

import json
import re
import uuid
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from raytrain.storage import Location
from raytrain.storage.location import file_digest

FORMAT_VERSION = 1
MANIFEST = "manifest.json"

_FOLDER = re.compile(r"step-(\d+)-[0-9a-f]+")


class Damaged(Exception):
    """A checkpoint cannot be used. The message says why."""


@dataclass(frozen=True)
class PendingCheckpoint:
    """A checkpoint folder whose files are all written, but which has no manifest yet."""

    folder: str
    step: int
    files: dict[str, str]
    """The SHA-256 of each file, by its name."""
    seconds: float = 0.0
    """How long writing took."""
    held_seconds: float = 0.0
    """How long training stood still for it."""


def new_folder(step: int) -> str:
    return f"step-{step:09d}-{uuid.uuid4().hex[:6]}"


def step_of(folder: str) -> int:
    return int(folder.split("-")[1])


def list_checkpoints(checkpoints: Location) -> dict[str, bool]:
    """Return each checkpoint folder, newest first, and whether it has a manifest."""
    files = set(checkpoints.files())
    folders = {name.partition("/")[0] for name in files}
    return {name: f"{name}/{MANIFEST}" in files for name in sorted(folders, reverse=True) if _FOLDER.fullmatch(name)}


def newest_step(checkpoints: Location) -> int:
    """Return the step of the newest folder that has a manifest, or 0."""
    return next((step_of(name) for name, whole in list_checkpoints(checkpoints).items() if whole), 0)


def publish(checkpoints: Location, pending: PendingCheckpoint) -> None:
    manifest = {"format_version": FORMAT_VERSION, "step": pending.step, "files": pending.files}
    (checkpoints / pending.folder / MANIFEST).write_json(manifest)


def superseded(
    folders: dict[str, bool], newest: str, keep: int, damaged: Collection[str], cooldown_after: int | None = None
) -> list[str]:
    """Return the folders to remove now that `newest` is published.

    An unfinished folder of a later step stays, because a worker may still be writing it. So does the newest that is
    not past the step `cooldown_after`, from which the run can be made longer.
    """
    step = step_of(newest)
    older = [name for name, whole in folders.items() if whole and step_of(name) < step and name not in damaged]
    kept = {newest, *older[: keep - 1]}
    if cooldown_after is not None and step > cooldown_after:
        kept.update([name for name in older if step_of(name) <= cooldown_after][:1])
    return [
        name
        for name, whole in folders.items()
        if name not in kept and (whole or step_of(name) < step or name in damaged)
    ]


def remove(checkpoint: Location) -> None:
    """Remove the manifest first, so that no half of a folder is left to count as a checkpoint."""
    (checkpoint / MANIFEST).delete()
    checkpoint.delete()


def verify(folder: Path) -> list[str]:
    """Return the names of the checkpoint's files. Raise `Damaged` unless each is what the manifest says."""
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        version = manifest["format_version"]
        files = dict(manifest["files"])
    except FileNotFoundError:
        raise Damaged("it has no manifest, so its save did not finish") from None
    except (ValueError, KeyError, TypeError):
        raise Damaged("its manifest cannot be read") from None
    if version != FORMAT_VERSION:
        raise Damaged(f"it is in format {version}, which needs a newer raytrain")
    for name, expected in files.items():
        if "/" in name or not (folder / name).is_file():
            raise Damaged(f"{name} is missing")
        if file_digest(folder / name) != expected:
            raise Damaged(f"{name} does not match its checksum")
    return list(files)
