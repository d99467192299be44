"""From a YAML file and `key=value` overrides to a `Job`, and back."""

import glob
import io
import json
import os
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, YAMLError
from ruamel.yaml.constructor import SafeConstructor

from raytrain.config.job import Job
from raytrain.config.validation import suggest, validate
from raytrain.errors import InputError

MAX_JOB_BYTES = 1 << 20

Overrides = Iterable[str] | Mapping[str, Any]
JobSource = str | os.PathLike[str] | Mapping[str, Any] | Job
Starts = dict[str, Path]
"""For keys that were set from outside the job file, the folder that their relative paths start at."""

# Setting one of these on the command line means "instead of" the other.
_ALTERNATIVES = {"train.steps": "epochs", "train.epochs": "steps"}
# Taken as typed: `data.separator=@` and `name=007` are not meant as YAML.
_TEXT_KEYS = {"name", "data.separator", "data.text", "data.text_pair", "data.label", "data.target", "data.domain"}
_TEXT_KEYS |= {"options.template"}


class _Constructor(SafeConstructor):
    """Leaves dates as text, since `name: 2026-01-31` is a name."""


_Constructor.add_constructor("tag:yaml.org,2002:timestamp", SafeConstructor.construct_yaml_str)


def _yaml() -> YAML:
    yaml = YAML(typ="safe", pure=True)
    yaml.Constructor = _Constructor
    yaml.default_flow_style = False
    yaml.width = 4096
    yaml.representer.sort_base_mapping_type_on_output = False
    return yaml


def job_from(source: JobSource, overrides: Overrides = ()) -> Job:
    """A job that has no stages."""
    tree, origin, folder, typed = read_tree(source, overrides)
    if "stages" in tree:
        raise InputError(f"{origin} has stages. This command takes a job with none, or one stage's job.yaml.")
    return finish_job(tree, origin, folder, typed)


def read_tree(source: JobSource, overrides: Overrides) -> tuple[dict[str, Any], str, Path, Starts]:
    """The keys, what to call them in a message, the folder that their paths start at, and the exceptions to that."""
    if isinstance(source, Job):
        source = source.model_dump(mode="json", exclude_unset=True)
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


def change(tree: dict[str, Any], changes: Mapping[str, Any]) -> None:
    for key, value in changes.items():
        stage = key.split(".")[1] if key.startswith("stages.") and key.count(".") > 1 else None
        if stage and stage not in (stages := list(map(str, tree.get("stages") or ()))):
            raise InputError(f"Cannot set {key}: there is no stage {stage}.{suggest(stage, stages)}")
        set_key(tree, key, value)


def finish_job(tree: dict[str, Any], origin: str, folder: Path, typed: Starts) -> Job:
    """Relative paths in a job file start at the file. Any others start at the working folder."""
    job = anchor_paths(validate(Job, tree, origin), folder, typed)
    if ":" in job.task and str(folder.absolute()) not in sys.path:
        sys.path.append(str(folder.absolute()))  # a user's own task may lie beside the job file
    return job


def dump_job(job: Job) -> str:
    return dump_tree(job.model_dump(mode="json"))


def dump_tree(tree: dict[str, Any]) -> str:
    text = io.StringIO()
    _yaml().dump(tree, text)
    return text.getvalue()


def parse_job(text: str, origin: str) -> Job:
    """The inverse of `dump_job`."""
    return validate(Job, _parse(text, origin), origin)


def parse_overrides(overrides: Overrides) -> dict[str, Any]:
    if isinstance(overrides, Mapping):
        return {key: os.fspath(value) if isinstance(value, Path) else value for key, value in overrides.items()}
    changes = {}
    for override in overrides:
        key, equals, text = override.partition("=")
        if not equals or not key:
            raise InputError(f"{override!r} is not an override. Write key=value, for example train.lr=1e-4.")
        try:
            changes[key] = text if within_stage(key) in _TEXT_KEYS and text != "null" else _yaml().load(text)
        except YAMLError:
            changes[key] = text  # a glob, for example
    return changes


def set_key(tree: dict[str, Any], key: str, value: Any) -> None:
    """Set a dotted key in nested mappings."""
    *parents, last = key.split(".")
    for parent in parents:
        if tree.get(parent) is None:
            tree[parent] = {}
        tree = tree[parent]
        if not isinstance(tree, dict):
            raise InputError(f"Cannot set {key}: {parent} holds a value, not keys.")
    tree[last] = value
    if within_stage(key) in _ALTERNATIVES and value is not None:
        tree.pop(_ALTERNATIVES[within_stage(key)], None)


def within_stage(key: str) -> str:
    return key.split(".", 2)[-1] if key.startswith("stages.") else key


def anchor_paths(job: Job, folder: Path, typed: Starts) -> Job:
    """Make local paths absolute, so that the job means the same on every node and from every folder."""

    def absolute(key: str, path: str) -> str:
        start = typed.get(key, folder)
        return path if "://" in path else os.path.normpath(start.absolute() / Path(path).expanduser())

    def model(key: str, name: str | None) -> str | None:
        is_path = name and (name.startswith((".", "~")) or Path(absolute(key, name)).is_dir())
        return absolute(key, name) if name and is_path else name

    def anchored(key: str, path: str, root: str | None) -> str:
        return path if root is not None or path.startswith("@") else absolute(key, path)

    job = job.model_copy(update={"data": job.data.with_paths(anchored)})
    for name, each in job.data.mix.items():
        if each.root is not None:
            rooted = each.model_copy(update={"root": absolute(f"data.mix.{name}.root", each.root)})
            job = job.with_values("data", mix=job.data.mix | {name: rooted})
    if job.data.root is not None:
        job = job.with_values("data", root=absolute("data.root", job.data.root))
    else:
        if found := job.data.collection:
            tables = {
                name: tuple(absolute(f"data.collection.{name}", path) for path in getattr(found, name))
                for name in ("corpus", "queries")
            }
            job = job.with_values("data", collection=found.model_copy(update=tables))
    if job.distill:
        pool = {path: absolute("distill.unlabeled", path) for path in job.distill.unlabeled}
        beside = [whole if job.data.root is None or glob.glob(whole) else path for path, whole in pool.items()]  # noqa: PTH207
        job = job.with_values("distill", teacher=model("distill.teacher", job.distill.teacher), unlabeled=tuple(beside))
    if job.export:
        job = job.with_values("export", model=model("export.model", job.export.model))
    if merge := job.merge:
        files = {
            name: tuple(path and absolute(f"merge.{name}", path) for path in getattr(merge, name))
            for name in ("statistics", "dev")
        }
        models = tuple(model("merge.models", name) for name in merge.models)
        job = job.with_values("merge", models=models, **files).model_copy(update={"model": models[0]})
    return job.model_copy(
        update={
            "storage": absolute("storage", job.storage),
            "model": job.export.model if job.export else model("model", job.model),
            "tokenizer": model("tokenizer", job.tokenizer),
        }
    )


def read_yaml(file: Path, kind: str) -> dict[str, Any]:
    try:
        if file.stat().st_size > MAX_JOB_BYTES:
            raise InputError(f"{file} is larger than 1 MB, which no {kind} file is. Is it the data?")
        return _parse(file.read_text(encoding="utf-8-sig"), str(file), kind)
    except OSError as error:
        raise InputError(f"Cannot read the {kind} file {file}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise InputError(f"{file} is not UTF-8. Save the {kind} file with the UTF-8 encoding.") from None


def _parse(text: str, origin: str, kind: str = "job") -> dict[str, Any]:
    try:
        tree = _yaml().load(text)
    except YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        where = f"{origin}, line {mark.line + 1}" if mark else origin
        raise InputError(f"{where}: not valid YAML: {getattr(error, 'problem', None) or error}") from None
    if not isinstance(tree, dict):
        usual = "task, model and data" if kind == "job" else "job and space"
        raise InputError(f"{origin} is not a {kind} file: expected keys such as {usual}.")
    return tree
