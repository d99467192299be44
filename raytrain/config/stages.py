"""A job file with `stages`, as one job for each stage."""

import copy
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from raytrain.config.job import CHORES, Job
from raytrain.config.loading import JobSource, finish_job, read_tree
from raytrain.config.overrides import Overrides, set_key
from raytrain.config.paths import Starts
from raytrain.config.validation import suggest
from raytrain.errors import InputError

REFERRING_KEYS = ("model", "tokenizer", "distill.teacher", "export.model", "merge.models")

_NAME = re.compile(r"[A-Za-z0-9][\w-]{0,63}")
_SECTION = re.compile(r"(stages\.[^.]+\.)?([^.]+|data\.split|data\.collection|distill\.reading)|stages\.[^.]+")
_RUN_FILES = {"model", "checkpoints", "lease", "tensorboard"}
_OF_THE_MODEL = ("weights", "init", "config", "tokenizer", "lowercase", "layers")
# A stage that sets the first of a pair does not inherit the others, which belong to another model, task or source.
_REPLACES = {
    "model": _OF_THE_MODEL,
    "data.train": ("data.mix",),
    "data.mix": ("data.train",),
    "data.label": ("data.target",),
    "data.dev": ("data.split.dev",),
    "data.test": ("data.split.test",),
    "data.split.dev": ("data.dev",),
    "data.split.test": ("data.test",),
    "export": (*_OF_THE_MODEL, "lora", "distill", *CHORES),
    "merge": (*_OF_THE_MODEL, "lora", "distill", "export"),
    "vocabulary": ("lora", "distill"),
    "corpus": (*_OF_THE_MODEL, "lora", "distill"),
}


def jobs_from(source: JobSource, overrides: Overrides = ()) -> Job | list[Job]:
    """One job or, if there are stages, one for each, in the file's order."""
    return jobs_in(*read_tree(source, overrides))


def jobs_in(tree: dict[str, Any], origin: str, folder: Path, typed: Starts) -> Job | list[Job]:
    if "stages" not in tree:
        return finish_job(tree, origin, folder, typed)
    stages = tree.pop("stages")
    if not isinstance(stages, dict) or not stages:
        raise InputError(f"{origin}: stages: expected a name for each stage, with its keys indented under it.")
    trees: dict[str, tuple[dict[str, Any], Starts]] = {}
    jobs = []
    for name, own in stages.items():
        where, own = f"{origin}, stage {name}", own or {}
        _refuse_bad_stage(str(name), own, where, trees)
        if "export" in own:
            own = own | {"export": {"model": f"@{list(trees)[-1]}" if trees else None} | _keys(own["export"], where)}
        if "corpus" in own:
            own = own | {"corpus": _keys(own["corpus"], where)}
        leaves = dict(dotted(own))
        # An export is judged on the data of the stage that it exports.
        inherited, inherited_typed = trees.get(stage_named(leaves.get("export.model")) or "", (tree, typed))
        merged = _merge(inherited, own) | {"stage": str(name)}
        if "vocabulary" in (source := trees.get(stage_named(own.get("model")) or "", ({}, {}))[0]):
            # It is the same model with other tokens, and has no weights if that had none.
            merged = {
                key: copy.deepcopy(source[key]) for key in ("weights", "init", "config") if key in source
            } | merged
        prefix = f"stages.{name}."
        own_typed = {key.removeprefix(prefix): start for key, start in typed.items() if key.startswith(prefix)}
        trees[str(name)] = (
            merged,
            {key: start for key, start in inherited_typed.items() if key not in leaves} | own_typed,
        )
        jobs.append(finish_job(copy.deepcopy(merged), where, folder, trees[str(name)][1]))
        _refuse_bad_references(
            jobs[-1], where, {str(job.stage): job for job in jobs[:-1]}, [str(other) for other in stages]
        )
    return jobs


def stage_named(value: object) -> str | None:
    return value[1:] if isinstance(value, str) and value.startswith("@") else None


def references(job: Job) -> dict[str, str]:
    """Each stage that the job names, with a key that names it."""
    return dict(_named(job))


def with_models(job: Job, models: Mapping[str, str]) -> Job:
    """The job with each "@stage" replaced by where that stage's model or corpus is."""
    data = job.data.with_paths(lambda _key, path, _root: models[stage] if (stage := stage_named(path)) else path)
    job = job.model_copy(update={"data": data})
    for key, value in _referring(job):
        found = tuple(models[stage] if (stage := stage_named(each)) else each for each in _listed(value))
        section, _, name = key.rpartition(".")
        change = {name: found if isinstance(value, tuple) else found[0]}
        job = job.with_values(section, **change) if section else job.model_copy(update=change)
    return job


def _named(job: Job) -> list[tuple[str, str]]:
    values = [*((key, each) for key, value in _referring(job) for each in _listed(value)), *job.data.paths()]
    return [(stage, key) for key, value in values if (stage := stage_named(value)) is not None]


def _referring(job: Job) -> list[tuple[str, Any]]:
    values = dotted(job.model_dump(include={key.partition(".")[0] for key in REFERRING_KEYS}))
    return [(key, value) for key, value in values if key in REFERRING_KEYS]


def _listed(value: Any) -> tuple[Any, ...]:
    return value if isinstance(value, tuple) else (value,)


def _refuse_bad_stage(name: str, own: Any, where: str, earlier: Mapping[str, Any]) -> None:
    if not _NAME.fullmatch(name) or name.lower() in _RUN_FILES:
        reserved = ", ".join(sorted(_RUN_FILES))
        raise InputError(f"{where}: a stage's name is up to 64 letters, digits, _ and -, and none of {reserved}.")
    if name.lower() in map(str.lower, earlier):
        raise InputError(f"{where}: two stages differ only in letter case, and would share a folder on some disks.")
    for key in {"name", "storage", "stage", "stages"} & set(_keys(own, where)):
        raise InputError(f"{where}: {key} belongs at the top of the file.")
    if all(_keys((own or {}).get("train"), where).get(key) for key in ("steps", "epochs")):
        raise InputError(f"{where}: train.epochs and train.steps are both set; keep one.")


def _refuse_bad_references(job: Job, where: str, earlier: Mapping[str, Job], every: list[str]) -> None:
    for stage, key in _named(job):
        if stage not in earlier:
            reason = "does not come before this one." if stage in every else f"does not exist.{suggest(stage, earlier)}"
            raise InputError(f"{where}: {key} names the stage {stage}, which {reason}")
        if key.startswith("data.") != (earlier[stage].output == "corpus"):
            raise InputError(f"{where}: {key} names the stage {stage}, which makes a {earlier[stage].output}.")


def _merge(inherited: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
    merged, leaves = copy.deepcopy(inherited), dict(dotted(own))
    dropped = [other for key, others in _REPLACES.items() if leaves.get(key) or key in own for other in others]
    if own.get("task", merged.get("task")) != merged.get("task"):
        dropped += ["options", "train.metric"] * ("task" in merged)
    for key in dropped:
        *parents, last = key.split(".")
        section: Any = merged
        for parent in parents:
            section = section.get(parent) if isinstance(section, dict) else None
        if isinstance(section, dict):
            section.pop(last, None)
    for key, value in leaves.items():
        set_key(merged, key, copy.deepcopy(value))
    return merged


def dotted(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Dotted keys. A mapping of the user's own names, such as class weights, is one value."""
    for key, value in tree.items():
        if isinstance(value, dict) and value and _SECTION.fullmatch(f"{prefix}{key}"):
            yield from dotted(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _keys(value: Any, where: str) -> dict[str, Any]:
    if not isinstance(value, dict | None):
        raise InputError(f"{where}: expected keys and values, not {value!r:.60}.")
    return value or {}
