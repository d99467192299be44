"""Where a job's relative paths start, and which of its values name an earlier stage instead."""

import glob
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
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


def names_a_checkpoint(model: str) -> bool:
    """Return whether a model's name is that of a checkpoint's folder, which may have been removed since."""
    return bool(re.search(r"(^|/)checkpoints/step-[^/]*/?$", model))


def split_version(model: str) -> tuple[str, str | None]:
    """Return the path in `NAME@NUMBER`, and the number if there is one."""
    found = re.fullmatch(r"(.+)@(\d{1,6})", model)
    return (found[1], found[2]) if found else (model, None)


def is_a_local_model(path: str) -> bool:
    """Return whether a name for a model is a path here, and so not a name on the hub."""
    return names_a_checkpoint(path) or any(map(os.path.isdir, (path, split_version(path)[0])))


@dataclass(frozen=True)
class Machine:
    """The machine on which a job's paths were written. By default that is this one."""

    home: str | None = None
    inputs: dict[str, str] | None = None
    """For another machine, each local input that the job named there, with the address at which it is now."""

    def absolute(self, folder: Path, path: str) -> str:
        if "://" in path:
            return path
        if self.home and (path == "~" or path.startswith("~/")):
            path = self.home + path[1:]
        return os.path.normpath(folder.absolute() / Path(path).expanduser())

    def has(self, path: str, is_here: Callable[[str], object]) -> bool:
        return bool(is_here(path)) if self.inputs is None else path in self.inputs


THIS_MACHINE = Machine()


def with_inputs(job: Job, change: Callable[[str, str], str]) -> Job:
    """Return a job, whose paths are absolute, with `change(kind, path)` in place of each input on a local disk.

    The kind is "model" or "data". A path to data may be a glob.
    """

    def changed(kind: str, path: str, root: str | None = None) -> str:
        whole = path if root is None or path.startswith(("/", "~", "@")) or "://" in path else f"{root}/{path}"
        if not whole.startswith(("/", "~")):
            return path
        moved = change(kind, whole)
        return path if moved == whole else moved

    job = job.with_names(lambda _, name: changed("model", name), lambda _, path: changed("data", path))
    data = job.data.with_paths(lambda _, path, root: changed("data", path, root))
    if data.collection:
        tables = {
            name: tuple(changed("data", path, data.root) for path in getattr(data.collection, name))
            for name in ("corpus", "queries")
        }
        data = data.model_copy(update={"collection": data.collection.model_copy(update=tables)})
    if job.distill:
        pool = tuple(changed("data", path, data.root) for path in job.distill.unlabeled)
        job = job.with_values("distill", unlabeled=pool)
    return job.model_copy(update={"data": data})


def anchor_paths(job: Job, folder: Path, starts: Starts, machine: Machine = THIS_MACHINE) -> Job:
    """Make local paths absolute, so that the job means the same on every node and from every folder.

    Relative paths start at `folder`, unless `starts` has another for their key.
    """

    def absolute(key: str, path: str) -> str:
        return machine.absolute(starts.get(key, folder), path)

    def anchor_model(key: str, name: str) -> str:
        is_path = name.startswith((".", "~")) or (bool(name) and machine.has(absolute(key, name), is_a_local_model))
        return absolute(key, name) if is_path else name

    def anchor_file(key: str, path: str) -> str:
        return path if names_a_stages_output(path) else absolute(key, path)

    job = job.with_names(anchor_model, anchor_file)
    job = job.model_copy(update={"storage": absolute("storage", job.storage), "data": _anchor_data(job.data, absolute)})
    if job.distill:
        pool = _anchor_pool(job.distill.unlabeled, job.data.root, absolute, machine)
        job = job.with_values("distill", unlabeled=pool)
    if moved := machine.inputs:
        job = with_inputs(job, lambda _, path: moved.get(path, path))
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


def _anchor_pool(paths: tuple[str, ...], root: str | None, absolute: _Absolute, machine: Machine) -> tuple[str, ...]:
    """A file of unlabelled texts is looked for beside the job file first, and otherwise under `data.root`."""
    pool = []
    for path in dict.fromkeys(paths):
        beside = absolute("distill.unlabeled", path)
        pool.append(beside if root is None or machine.has(beside, glob.glob) else path)
    return tuple(pool)
