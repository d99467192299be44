"""`raytrain promote`, `rollback` and `versions`: pointing a name at a model, and back again."""

import dataclasses
import os
import shutil
import time
from typing import Any

from raytrain.config.paths import split_version
from raytrain.errors import InputError
from raytrain.models.versions import COPIES, VERSIONS, Version, append_version, read_history
from raytrain.process import current_owner
from raytrain.runs.layout import RESULT, STAGES, STATUS, SWEEP
from raytrain.storage import Location, locate
from raytrain.storage.location import digest, file_digest

_LONGEST_NOTE = 1000

Address = str | os.PathLike[str]


def promote(model: Address, address: Address, note: str = "") -> Version:
    """Copy a model into a name's folder, and make the name stand for it. A model that cannot answer is refused."""
    name = _name_to_write(address, note)
    from raytrain.models import hf  # these bring torch in, which `versions` should not wait for
    from raytrain.serving.reloader import ModelVersion

    model = os.fspath(model)
    location = hf.model_location(model)
    folder = hf.find_folder(model, weights=True)
    saved = ModelVersion.load(folder, model, "cpu", None).saved
    files = [file for file in locate(folder).files() if "/" not in file or file.split("/")[0] in hf.SUBFOLDERS]
    copy = f"{COPIES}/{digest({file: file_digest(folder / file) for file in files})}"
    history = read_history(name)
    if copy not in {version.copy for version in history} or set(files) - set((name / copy).files()):
        with (name / copy).writing() as target:
            for file in files:
                (target / file).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(folder / file, target / file)
    if history and history[-1].copy == copy and not note:
        return history[-1]
    source = str(locate(model)) if location else model
    version = Version(0, source, copy, saved.metadata.task, _scores_of(location), current_owner(), time.time(), note)
    return append_version(name, version)


def rollback(address: Address, to: int | None = None, note: str = "") -> Version:
    """Make a name stand for an earlier version. By default each call goes one model further back."""
    name = _name_to_write(address, note)
    history = {version.number: version for version in versions(address)}
    if to is None:
        present = _original(history[max(history)], history)
        others = [number for number, version in history.items() if version.copy != present.copy]
        to = max((number for number in others if number < present.number), default=0)
        if not to:
            raise InputError(f"{name} has no model before its present one. Name a version with --to.")
    if to not in history:
        raise InputError(f"{name} has no version {to}. `raytrain versions {name}` lists those that it has.")
    if not (name / history[to].copy / "config.json").is_file():
        raise InputError(f"The model of version {to} is no longer in {name / history[to].copy}.")
    restored = dataclasses.replace(history[to], owner=current_owner(), time=time.time(), note=note, restores=to)
    return append_version(name, restored)


def versions(address: Address) -> list[Version]:
    """Return a name's versions, oldest first."""
    history = read_history(locate(address))
    if not history:
        raise InputError(f"{locate(address)} is not a name for a model. `raytrain promote MODEL NAME` makes one.")
    return history


def _original(version: Version, history: dict[int, Version]) -> Version:
    while version.restores in history:
        version = history[version.restores]
    return version


def _name_to_write(address: Address, note: str) -> Location:
    name = locate(address)
    if len(note) > _LONGEST_NOTE:
        raise InputError(f"A note may have {_LONGEST_NOTE:,} characters.")
    if split_version(os.fspath(address))[1]:
        raise InputError(f"{address} is one version of a name. Leave out the @ and the number.")
    if name.is_file() or any(not file.startswith((f"{VERSIONS}/", f"{COPIES}/", ".")) for file in name.files()):
        raise InputError(f"{name} holds other files. A name needs a folder of its own, as in STORAGE/models/NAME/TAG.")
    for parent in (name.parent, name.parent.parent):
        if read_history(parent):
            raise InputError(f"{name} is inside the name {parent}. Choose an address beside that one.")
        if any((parent / file).is_file() for file in (STATUS, STAGES, SWEEP)):
            raise InputError(f"{name} is inside the run {parent}. Choose an address such as STORAGE/models/NAME/TAG.")
    return name


def _scores_of(model: Location | None) -> dict[str, Any]:
    """Return the scores that are on record for the model in a folder: its run's, or those of the version it is."""
    if model is None:
        return {}
    if model.parent.name == COPIES:
        history = read_history(model.parent.parent)
        return next((each.metrics for each in history if each.copy == f"{COPIES}/{model.name}"), {})
    result = model.parent / RESULT if model.name == "model" else model / RESULT
    return dict((result.read_json() or {}).get("metrics", {}))
