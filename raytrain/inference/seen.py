"""The texts whose labels a model has learnt, found again through its provenance and that of its parents."""

from pathlib import Path
from typing import Any

from raytrain.config.data import Data
from raytrain.config.stage_kinds import section_kinds
from raytrain.config.validation import validate
from raytrain.data.io.sources import find_sources
from raytrain.data.preparation.labelled import records_of
from raytrain.data.splits import SPLITS, record_hash
from raytrain.errors import InputError
from raytrain.inference import metadata
from raytrain.inference.saved_model import SavedModel
from raytrain.models import hf, pins
from raytrain.runs.layout import COMMITS, PROVENANCE
from raytrain.storage.location import file_digest
from raytrain.tasks.core import capabilities


def seen_by(model: SavedModel, with_held_out: bool = False, visited: frozenset[str] = frozenset()) -> set[int]:
    """Return the `record_hash` of each such text, or raise `RaytrainError` if they cannot all be found.

    A model that raytrain did not make has no provenance, and counts as having seen nothing. `with_held_out` adds the
    texts of its own dev and test data.
    """
    provenance = model.provenance()
    if not provenance or capabilities.trains_on_a_corpus(model.task) or str(model.folder) in visited:
        return set()
    seen = seen_by_parents(model, visited)
    if trains(provenance):
        data = validate(Data, provenance["job"]["data"], model.name)
        known = set(provenance["files"].values())
        is_same = all(file_digest(source.path) in known for source in find_sources(data.train, data.root))
        own = list(map(record_hash, records_of(data, model.task, ["train"]))) if is_same else []
        has_a_pool = (provenance["job"]["distill"] or {}).get("unlabeled")  # which counts among its records
        if not own or (len(own) != provenance["inputs"]["records"]["train"] and not has_a_pool):
            raise InputError(f"The training data of {model.name} has changed since.")
        seen.update(own)
        if with_held_out:
            seen.update(map(record_hash, records_of(data, model.task, SPLITS)))
    return seen


def seen_by_parents(model: SavedModel, visited: frozenset[str] = frozenset(), teacher: bool = True) -> set[int]:
    """Do the same for the models that this one was made from, and for its `teacher`."""
    provenance = model.provenance()
    parents = provenance["parents"]
    named = [parents.get("model"), parents.get("teacher") if teacher else None, *parents.get("models", ())]
    seen: set[int] = set()
    with pins.pinned(provenance["inputs"].get(COMMITS, {})):
        for parent in (each for each in named if each and each.get("weights")):
            name = parent["source"]
            folder = hf.find_folder(name, weights=False) if hf.model_location(name) else None
            if folder and (folder / PROVENANCE).is_file() and (folder / metadata.FILE).is_file():
                seen |= seen_by(_as_it_was(folder, name, parent["weights"]), visited=visited | {str(model.folder)})
    return seen


def _as_it_was(folder: Path, name: str, weights: str) -> SavedModel:
    """Return the parent that had these weights. If its run has been made longer since, it lies beside `folder`."""
    for each in [folder, *sorted(folder.parent.glob("model-*"))]:
        parent = SavedModel.open(each, name)
        if parent.weights_digest() == weights:
            return parent
    raise InputError(f"{name}, which it was made from, is another model now.")


def is_held_out_file(model: SavedModel, file: str) -> bool:
    """Return whether these are the very files that the model's job named as dev or test."""
    provenance = model.provenance()
    data = provenance["job"]["data"]
    paths = tuple(f"/{path.lstrip('/')}" for path in (*data["dev"], *data["test"]))
    held_out = {digest for name, digest in provenance["files"].items() if f"/{name}".endswith(paths)}
    return all(file_digest(source.path) in held_out for source in find_sources([file]))


def trains(provenance: dict[str, Any]) -> bool:
    """Return whether the job in a model's provenance trained it, rather than converted or merged others."""
    job = provenance.get("job", {})
    return bool(job.get("data", {}).get("train")) and not any(map(job.get, section_kinds()))
