"""From a YAML file and `key=value` overrides to a `Job`, and back."""

import io
import json
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ruamel.yaml import YAMLError

from raytrain.config.job import Job, is_users_own
from raytrain.config.overrides import (
    Overrides,
    change,
    parse_overrides,
)
from raytrain.config.paths import Starts, anchor_paths
from raytrain.config.validation import validate
from raytrain.config.yaml import yaml_codec
from raytrain.errors import InputError

MAX_JOB_BYTES = 1 << 20

JobSource = str | os.PathLike[str] | Mapping[str, Any] | Job


def job_from(source: JobSource, overrides: Overrides = ()) -> Job:
    """A job that has no stages."""
    tree, origin, folder, typed = read_tree(source, overrides)
    if "stages" in tree:
        raise InputError(f"{origin} has stages. This command takes a job with none, or one stage's job.yaml.")
    return finish_job(tree, origin, folder, typed)


def read_tree(source: JobSource, overrides: Overrides) -> tuple[dict[str, Any], str, Path, Starts]:
    """The keys, what to call them in a message, the folder that their paths start at, and the exceptions to that."""
    if isinstance(source, Job):
        source = source.model_dump(mode="json", exclude_unset=True) | {"trackers": source.trackers}
    if isinstance(source, Mapping):
        tree, origin, folder = copy_of(source), "The job", Path.cwd()
    else:
        file = Path(source).expanduser()
        tree, origin, folder = {"name": file.stem} | read_yaml(file, "job"), str(file), file.parent
    changes = parse_overrides(overrides)
    change(tree, changes)
    return tree, origin, folder, dict.fromkeys(changes, Path.cwd())


def copy_of(keys: Mapping[str, Any]) -> dict[str, Any]:
    return dict(json.loads(json.dumps(keys, default=os.fspath)))


def finish_job(tree: dict[str, Any], origin: str, folder: Path, typed: Starts) -> Job:
    """Relative paths in a job file start at the file. Any others start at the working folder."""
    job = anchor_paths(validate(Job, tree, origin), folder, typed)
    if is_users_own(job.task) and str(folder.absolute()) not in sys.path:
        sys.path.append(str(folder.absolute()))  # a user's own task may lie beside the job file
    return job


def dump_job(job: Job) -> str:
    return dump_tree(job.model_dump(mode="json"))


def dump_tree(tree: dict[str, Any]) -> str:
    text = io.StringIO()
    yaml_codec().dump(tree, text)
    return text.getvalue()


def parse_job(text: str, origin: str) -> Job:
    """The inverse of `dump_job`."""
    return validate(Job, _parse(text, origin), origin)


def read_yaml(file: Path, kind: str) -> dict[str, Any]:
    try:
        if file.stat().st_size > MAX_JOB_BYTES:
            raise InputError(f"{file} is larger than 1 MB, which no {kind} file is. Is it the data?")
        return _parse(file.read_text(encoding="utf-8-sig"), str(file), kind)
    except OSError as error:
        raise InputError(f"Cannot read the {kind} file {file}: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise InputError(
            f"{file} is not UTF-8, on line {line}. Save the {kind} file with the UTF-8 encoding."
        ) from None


def _parse(text: str, origin: str, kind: str = "job") -> dict[str, Any]:
    try:
        tree = yaml_codec().load(text)
    except YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        where = f"{origin}, line {mark.line + 1}" if mark else origin
        raise InputError(f"{where}: not valid YAML: {getattr(error, 'problem', None) or error}") from None
    if not isinstance(tree, dict):
        usual = "task, model and data" if kind == "job" else "job and space"
        raise InputError(f"{origin} is not a {kind} file: expected keys such as {usual}.")
    return tree
