"""From a YAML file and `key=value` overrides to a `Job`, and back."""

import io
import json
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ruamel.yaml import YAMLError

from raytrain.config.job import Job
from raytrain.config.overrides import Overrides, change, parse_overrides
from raytrain.config.paths import THIS_MACHINE, Machine, Starts, anchor_paths
from raytrain.config.validation import validate
from raytrain.config.yaml import yaml_codec
from raytrain.errors import InputError

MAX_JOB_BYTES = 1 << 20

JobSource = str | os.PathLike[str] | Mapping[str, Any] | Job


class JobTree(NamedTuple):
    """A job's keys before they are validated, with what is needed to report on them and to resolve their paths."""

    tree: dict[str, Any]
    origin: str
    """What to call the job in a message."""
    folder: Path
    """Where its relative paths start."""
    starts: Starts
    """Where they start for the keys that were set from outside the file."""


def job_from(source: JobSource, overrides: Overrides = ()) -> Job:
    """Read a job that has no stages. `config.stages.jobs_from` reads any job."""
    tree, origin, folder, starts = read_tree(source, overrides)
    if "stages" in tree:
        raise InputError(f"{origin} has stages. This command takes a job with none, or one stage's job.yaml.")
    return finish_job(tree, origin, folder, starts)


def read_tree(source: JobSource, overrides: Overrides) -> JobTree:
    """Read a job's keys from a file, a mapping or a `Job`, and apply the overrides."""
    if isinstance(source, Job):
        source = source.model_dump(mode="json", exclude_unset=True) | {"trackers": source.trackers}
    if isinstance(source, Mapping):
        tree = copy_of(source)
        origin = "The job"
        folder = Path.cwd()
    else:
        file = Path(source).expanduser()
        tree = {"name": file.stem} | read_yaml(file, "job")
        origin = str(file)
        folder = file.parent
    changes = parse_overrides(overrides)
    change(tree, changes)
    return JobTree(tree, origin, folder, dict.fromkeys(changes, Path.cwd()))


def copy_of(keys: Mapping[str, Any]) -> dict[str, Any]:
    """Return a deep copy that holds only JSON values, with each path as a string."""
    return dict(json.loads(json.dumps(keys, default=os.fspath)))


def finish_job(tree: dict[str, Any], origin: str, folder: Path, starts: Starts, machine: Machine = THIS_MACHINE) -> Job:
    """Validate one job's keys, and make its paths absolute."""
    job = anchor_paths(validate(Job, tree, origin), folder, starts, machine)
    if job.has_users_code and machine == THIS_MACHINE and str(folder.absolute()) not in sys.path:
        sys.path.append(str(folder.absolute()))  # a user's own code may lie beside the job file
    return job


def dump_job(job: Job) -> str:
    return dump_tree(job.model_dump(mode="json"))


def dump_tree(tree: dict[str, Any]) -> str:
    text = io.StringIO()
    yaml_codec().dump(tree, text)
    return text.getvalue()


def parse_job(text: str, origin: str) -> Job:
    """Read a job that `dump_job` wrote."""
    return validate(Job, _parse(text, origin), origin)


def read_yaml(file: Path, kind: str) -> dict[str, Any]:
    """Read the keys of a file. `kind` is "job" or "sweep", for the messages."""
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
        problem = getattr(error, "problem", None) or error
        raise InputError(f"{where}: not valid YAML: {problem}{_pasting_hint(text)}") from None
    if not isinstance(tree, dict):
        usual = "task, model and data" if kind == "job" else "job and space"
        raise InputError(f"{origin} is not a {kind} file: expected keys such as {usual}.")
    return tree


def _pasting_hint(text: str) -> str:
    """Name the first thing in the text that pasting leaves behind and that YAML refuses, if there is one."""
    for number, line in enumerate(text.splitlines(), start=1):
        if line.startswith("```"):
            return f". Line {number} is a Markdown fence; delete it."
        if line.lstrip(" ").startswith("\t"):
            return f". Line {number} is indented with a tab; use spaces."
        if "\N{NO-BREAK SPACE}" in line:
            return f". Line {number} has a no-break space; type an ordinary one in its place."
    return ""
