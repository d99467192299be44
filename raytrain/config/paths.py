"""Where a job's relative paths start, and which of its values name an earlier stage instead."""

import glob
import os
import re
from collections.abc import Callable
from pathlib import Path

from raytrain.config.data import Data
from raytrain.config.job import Job

Starts = dict[str, Path]
"""For each key that was set from outside the job file, the folder that its relative paths start at."""

STAGE_NAME = re.compile(r"[A-Za-z0-9][\w-]{0,63}")

_Absolute = Callable[[str, str], str]
"""Given a dotted key and a path in it, this returns the absolute path."""


def stage_named(value: object) -> str | None:
    """Return the stage that a value such as "@teacher" names, or None for any other value."""
    return value[1:] if isinstance(value, str) and value.startswith("@") else None


def names_a_stages_output(path: str) -> bool:
    """Return whether a value of a section's `file_keys` is "@stage", rather than a file such as `@dev.csv`."""
    return bool(STAGE_NAME.fullmatch(stage_named(path) or ""))


def anchor_paths(job: Job, folder: Path, starts: Starts) -> Job:
    """Make local paths absolute, so that the job means the same on every node and from every folder.

    Relative paths start at `folder`, unless `starts` has another for their key.
    """

    def absolute(key: str, path: str) -> str:
        if "://" in path:
            return path
        return os.path.normpath(starts.get(key, folder).absolute() / Path(path).expanduser())

    def anchor_model(key: str, name: str) -> str:
        is_path = name.startswith((".", "~")) or (bool(name) and Path(absolute(key, name)).is_dir())
        return absolute(key, name) if is_path else name

    def anchor_file(key: str, path: str) -> str:
        return path if names_a_stages_output(path) else absolute(key, path)

    job = job.with_names(anchor_model, anchor_file)
    job = job.model_copy(update={"storage": absolute("storage", job.storage), "data": _anchor_data(job.data, absolute)})
    if job.distill:
        pool = _anchor_pool(job.distill.unlabeled, job.data.root, absolute)
        job = job.with_values("distill", unlabeled=pool)
    return job


def _anchor_data(data: Data, absolute: _Absolute) -> Data:
    """A path under a root stays relative, and the root is made absolute instead."""

    def anchor(key: str, path: str, root: str | None) -> str:
        return path if root is not None or path.startswith("@") else absolute(key, path)

    data = data.with_paths(anchor)
    for name, source in data.mix.items():
        if source.root is not None:
            anchored = source.model_copy(update={"root": absolute(f"data.mix.{name}.root", source.root)})
            data = data.model_copy(update={"mix": data.mix | {name: anchored}})
    if data.root is not None:
        return data.model_copy(update={"root": absolute("data.root", data.root)})
    if data.collection:
        tables = {
            name: tuple(absolute(f"data.collection.{name}", path) for path in getattr(data.collection, name))
            for name in ("corpus", "queries")
        }
        return data.model_copy(update={"collection": data.collection.model_copy(update=tables)})
    return data


def _anchor_pool(paths: tuple[str, ...], root: str | None, absolute: _Absolute) -> tuple[str, ...]:
    """A file of unlabelled texts is looked for beside the job file first, and otherwise under `data.root`."""
    pool = []
    for path in dict.fromkeys(paths):
        beside = absolute("distill.unlabeled", path)
        pool.append(beside if root is None or glob.glob(beside) else path)  # noqa: PTH207
    return tuple(pool)
