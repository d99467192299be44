"""What goes wrong when a job's folder travels by `ray job submit --working-dir .`."""

import itertools
import os
from collections.abc import Iterator
from pathlib import Path

from pathspec import GitIgnoreSpec

from raytrain.config.job import Job
from raytrain.errors import InputError

UPLOAD_LIMIT_BYTES = 100 << 20
_MOST_FILES_WEIGHED = 20_000
_NEVER_UPLOADED = GitIgnoreSpec.from_lines([".git", ".venv", "venv", "__pycache__"])
_UNPACKED_IN = "/runtime_resources/working_dir_files/"

_IgnoreRules = list[tuple[Path, GitIgnoreSpec]]
"""Each ignore file's path, with its patterns."""


def refuse_temporary_storage(job: Job) -> None:
    """Refuse a relative `storage` in a submitted job, which would vanish with the job."""
    if _UNPACKED_IN in f"{job.storage}/":
        raise InputError(
            f"storage is {job.storage}, inside the copy of the working folder that Ray deletes when the job ends. "
            "Set it to an absolute path on a shared file system, or to s3://bucket/prefix."
        )


def upload_warnings(files: list[str], folder: Path) -> list[str]:
    """Warn if uploading `folder` would leave out one of these data files, or be over Ray's limit."""
    inside = [Path(file) for file in files if Path(file).is_relative_to(folder)]
    if not inside:
        return []
    warnings = []
    for file in inside:
        parents = [parent for parent in file.parents if parent.is_relative_to(folder)]
        if rule := _ignored_by([rule for parent in parents for rule in _rules_in(parent)], file):
            warnings.append(
                f"`ray job submit` would leave out {file.relative_to(folder)}, because {rule.relative_to(folder)} "
                "ignores it. For a cluster, move the data to S3 or a shared disk and set data.root."
            )
            break
    sizes = list(itertools.islice(_uploaded(folder, []), _MOST_FILES_WEIGHED))
    if sum(size for size, _ in sizes) > UPLOAD_LIMIT_BYTES:
        size, largest = max(sizes)
        warnings.append(
            f"This folder is over the 100 MB that `ray job submit` uploads; its largest file is "
            f"{largest.relative_to(folder)} ({size >> 20} MB). For a cluster, list such files in .rayignore, move the "
            "data to S3 or a shared disk, and set data.root."
        )
    return warnings


def _rules_in(folder: Path) -> _IgnoreRules:
    files = [file for name in (".gitignore", ".rayignore") if (file := folder / name).is_file()]
    return [(file, GitIgnoreSpec.from_lines(file.read_text(errors="replace").splitlines())) for file in files]


def _ignored_by(rules: _IgnoreRules, path: Path) -> Path | None:
    """Return the ignore file that excludes a path, if one does."""
    slash = "/" if path.is_dir() else ""
    return next((file for file, spec in rules if spec.match_file(f"{path.relative_to(file.parent)}{slash}")), None)


def _uploaded(folder: Path, rules: _IgnoreRules) -> Iterator[tuple[int, Path]]:
    """Yield the size and the path of each file that would be uploaded."""
    if not os.access(folder, os.R_OK | os.X_OK):
        return
    rules = rules + _rules_in(folder)
    for path in folder.iterdir():
        if _NEVER_UPLOADED.match_file(path.name) or _ignored_by(rules, path):
            continue
        if path.is_file():
            yield path.stat().st_size, path
        elif path.is_dir() and not path.is_symlink():
            yield from _uploaded(path, rules)
