"""Reading a job file with `stages` as one `Job` for each stage, and the "@stage" references between them."""

import copy
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from raytrain.config.job import Job, section_class
from raytrain.config.loading import JobSource, finish_job, read_tree
from raytrain.config.overrides import Overrides, set_key
from raytrain.config.paths import STAGE_NAME, THIS_MACHINE, Machine, Starts, names_a_stages_output, stage_named
from raytrain.config.stage_kinds import MODEL_LABELLED, MODEL_SETTINGS, ModelStageSection, section_kinds
from raytrain.config.validation import suggest
from raytrain.errors import InputError

_SECTION = re.compile(r"(stages\.[^.]+\.)?([^.]+|data\.split|data\.collection|distill\.reading)|stages\.[^.]+")
_RUN_FILES = {"model", "checkpoints", "lease", "tensorboard"}
_TOP_LEVEL_ONLY = ("name", "storage", "stage", "stages")
_LIKE_A_CORPUS = ("questions", "topics", MODEL_LABELLED)
_OUTPUT_FOR = {"data.graph": "model", "data.dictionary": "lexicon"}
# A stage that sets the first of a pair does not inherit the others, which belong to another model or source.
_REPLACES = {
    "model": MODEL_SETTINGS,
    "data.train": ("data.mix",),
    "data.mix": ("data.train",),
    "data.label": ("data.target",),
    "data.dev": ("data.split.dev",),
    "data.test": ("data.split.test",),
    "data.split.dev": ("data.dev",),
    "data.split.test": ("data.test",),
}


@dataclass(frozen=True)
class _ParsedStage:
    """A stage's job, with the keys that it was made from, which a later stage may inherit."""

    job: Job
    tree: dict[str, Any]
    starts: Starts


def jobs_from(source: JobSource, overrides: Overrides = ()) -> Job | list[Job]:
    """Return one job or, if there are stages, one for each, in the file's order."""
    return jobs_in(*read_tree(source, overrides))


def jobs_in(
    tree: dict[str, Any], origin: str, folder: Path, starts: Starts, machine: Machine = THIS_MACHINE
) -> Job | list[Job]:
    """Do what `jobs_from` does, for keys that `read_tree` has read."""
    if "stages" not in tree:
        return finish_job(tree, origin, folder, starts, machine)
    stages = tree.pop("stages")
    if not isinstance(stages, dict) or not stages:
        raise InputError(f"{origin}: stages: expected a name for each stage, with its keys indented under it.")
    names = [str(name) for name in stages]
    earlier: dict[str, _ParsedStage] = {}
    for name, own in zip(names, stages.values(), strict=True):
        where = f"{origin}, stage {name}"
        own = own or {}
        _refuse_bad_stage(name, own, where, earlier)
        own = _with_section_defaults(own, where, previous=next(reversed(earlier), None))

        parent = earlier.get(_parent_of(own) or "")
        merged = _inherit(parent.tree if parent else tree, own) | {"stage": name}
        merged = _keys_passed_on(earlier.get(stage_named(own.get("model")) or "")) | merged
        own_starts = _starts_of(name, own, inherited=parent.starts if parent else starts, top_level=starts)

        job = finish_job(copy.deepcopy(merged), where, folder, own_starts, machine)
        _refuse_bad_references(job, where, earlier, names)
        earlier[name] = _ParsedStage(job, merged, own_starts)
    return [stage.job for stage in earlier.values()]


def references(job: Job) -> dict[str, str]:
    """Return each stage that the job names, with a key that names it."""
    return {stage: key for stage, key, _ in _references(job)}


def with_models(job: Job, outputs: Mapping[str, str]) -> Job:
    """Return the job with each "@stage" replaced by that stage's entry in `outputs`: its model, corpus or files."""

    def resolve(_key: str, value: str, _root: str | None = None) -> str:
        stage = stage_named(value)
        return outputs[stage] if stage else value

    def resolve_file(key: str, path: str) -> str:
        return resolve(key, path) if names_a_stages_output(path) else path

    return job.with_names(resolve, resolve_file).model_copy(update={"data": job.data.with_paths(resolve)})


def dotted(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each dotted key with its value. A mapping of the user's own names, such as class weights, is one value."""
    for key, value in tree.items():
        if isinstance(value, dict) and value and _SECTION.fullmatch(f"{prefix}{key}"):
            yield from dotted(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _with_section_defaults(own: dict[str, Any], where: str, previous: str | None) -> dict[str, Any]:
    """Make a bare section an empty one, and give a stage that works on one model that of the stage before."""
    own = dict(own)
    for kind in section_kinds():
        if kind in own and section_class(kind).may_be_bare:
            own[kind] = _keys(own[kind], where)
            if issubclass(section_class(kind), ModelStageSection):
                own[kind] = {"model": f"@{previous}" if previous else None} | own[kind]
    return own


def _parent_of(own: dict[str, Any]) -> str | None:
    """Return the stage to inherit from in place of the top level. An export is thus judged on its model's own data."""
    for kind in section_kinds():
        if isinstance(own.get(kind), dict) and issubclass(section_class(kind), ModelStageSection):
            return stage_named(own[kind].get("model"))
    return None


def _inherit(inherited: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
    """Return the inherited keys with a stage's own set over them, one by one."""
    merged = copy.deepcopy(inherited)
    for key in _not_inherited(inherited, own):
        _remove_key(merged, key)
    for key, value in dict(dotted(own)).items():
        set_key(merged, key, copy.deepcopy(value))
    return merged


def _not_inherited(inherited: dict[str, Any], own: dict[str, Any]) -> Iterator[str]:
    leaves = dict(dotted(own))
    for key, others in _REPLACES.items():
        if leaves.get(key) or key in own:
            yield from others
    for kind in section_kinds():
        if kind in own:
            yield from section_class(kind).not_inherited
        if own.get(kind) is not None:
            yield from (other for other in section_kinds() if other != kind)
    if "task" in inherited and "task" in own and own["task"] != inherited["task"]:
        yield from ("options", "train.metric")


def _remove_key(tree: dict[str, Any], key: str) -> None:
    *parents, last = key.split(".")
    section: Any = tree
    for parent in parents:
        section = section.get(parent) if isinstance(section, dict) else None
    if isinstance(section, dict):
        section.pop(last, None)


def _keys_passed_on(source: _ParsedStage | None) -> dict[str, Any]:
    """Return the keys that a stage takes from `source`, the earlier stage whose model it starts from."""
    if source is None or source.job.section is None:
        return {}
    return {key: copy.deepcopy(source.tree[key]) for key in source.job.section.passed_on if key in source.tree}


def _starts_of(name: str, own: dict[str, Any], inherited: Starts, top_level: Starts) -> Starts:
    """Return where a stage's overridden paths start: those that it inherits, and those set as `stages.NAME.KEY`."""
    leaves = dict(dotted(own))
    prefix = f"stages.{name}."
    kept = {key: start for key, start in inherited.items() if key not in leaves}
    return kept | {key.removeprefix(prefix): start for key, start in top_level.items() if key.startswith(prefix)}


def _references(job: Job) -> Iterator[tuple[str, str, str | None]]:
    """Yield each stage that the job names, the key that names it, and the output that the key needs (None for any)."""
    named: list[tuple[str, str, str | None]] = [(key, name, "model") for key, name in job.named_models()]
    named += [(key, path, _OUTPUT_FOR.get(key, "corpus")) for key, path in job.data.paths()]
    named += [(key, path, None) for key, path in job.named_files() if names_a_stages_output(path)]
    for key, value, needed in named:
        stage = stage_named(value)
        if stage is not None:
            yield stage, key, needed


def _refuse_bad_stage(name: str, own: Any, where: str, earlier: Mapping[str, _ParsedStage]) -> None:
    if not STAGE_NAME.fullmatch(name) or name.lower() in _RUN_FILES:
        reserved = ", ".join(sorted(_RUN_FILES))
        raise InputError(f"{where}: a stage's name is up to 64 letters, digits, _ and -, and none of {reserved}.")
    if name.lower() in map(str.lower, earlier):
        raise InputError(f"{where}: two stages differ only in letter case, and would share a folder on some disks.")
    own = _keys(own, where)
    for key in _TOP_LEVEL_ONLY:
        if key in own:
            raise InputError(f"{where}: {key} belongs at the top of the file.")
    train = _keys(own.get("train"), where)
    if train.get("steps") and train.get("epochs"):
        raise InputError(f"{where}: train.epochs and train.steps are both set; keep one.")


def _refuse_bad_references(job: Job, where: str, earlier: Mapping[str, _ParsedStage], names: list[str]) -> None:
    for stage, key, needed in _references(job):
        start = f"{where}: {key} names the stage {stage}, which"
        if stage not in names:
            raise InputError(f"{start} does not exist.{suggest(stage, earlier)}")
        if stage not in earlier:
            raise InputError(f"{start} does not come before this one.")
        output = earlier[stage].job.output
        if needed and output != needed and not (needed == "corpus" and output in _LIKE_A_CORPUS):
            made = f"a {output}" if output in ("model", "corpus") else f"no {needed}"
            raise InputError(f"{start} makes {made}.")


def _keys(value: Any, where: str) -> dict[str, Any]:
    if not isinstance(value, dict | None):
        raise InputError(f"{where}: expected keys and values, not {value!r:.60}.")
    return value or {}


def as_list(jobs: Job | list[Job]) -> list[Job]:
    """Return a file's stages, or its one job, as a list."""
    return jobs if isinstance(jobs, list) else [jobs]
