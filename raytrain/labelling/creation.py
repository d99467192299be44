"""Making a project from a pool, or taking up the one that is already there."""

import dataclasses
import itertools
import json
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import cast, get_args

import numpy as np
from pydantic import TypeAdapter, ValidationError
from safetensors.numpy import save

from raytrain.config.job import Job
from raytrain.config.overrides import Overrides
from raytrain.config.validation import suggest
from raytrain.data.io.reading import ReadReport, in_chunks
from raytrain.data.preparation.encoding import EVALUATION_CHUNK
from raytrain.data.records import Record
from raytrain.errors import InputError
from raytrain.inference.batching import has_probabilities, predictions_for
from raytrain.inference.files import read_options_from
from raytrain.inference.saved_model import SavedModel
from raytrain.inference.vectors import Encoder
from raytrain.labelling import project, strategies
from raytrain.labelling.answers import GIVEN, Answer, line_for
from raytrain.labelling.pool import Pool, value_of
from raytrain.labelling.project import ANSWER, Item, Kind, Settings, as_set, likeliest_of, read_settings
from raytrain.pipeline.data_warnings import reading_warnings
from raytrain.runs.layout import LABELS, STAGES, STATUS, SWEEP
from raytrain.runs.lease import Lease
from raytrain.storage import Location
from raytrain.storage.location import digest
from raytrain.tasks import task_class
from raytrain.tasks.core.units import words_of

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
MAX_WORDS = 500_000
MAX_LABELS = 1000
MAX_GUIDELINES_BYTES = 100_000

_TEST_TEXTS = 200
_AROUND_AN_ANSWER = 150
_NOTE_EVERY = 2000


@dataclass(frozen=True)
class Request:
    """What `raytrain label` was given. What is None or empty has its default, or stays as it is in the project."""

    pool: str
    overrides: Overrides = ()
    name: str | None = None
    task: str | None = None
    labels: Sequence[str] = ()
    guidelines: Path | None = None
    model: str | None = None
    encoder: str | None = None
    strategy: str | None = None
    test: int | None = None
    overlap: float | None = None
    keep: Sequence[str] = ()
    seed: int | None = None


def open_project(
    storage: Location, request: Request, note: Callable[[str], None], warn: Callable[[str], None]
) -> Location:
    """Return the folder of the request's project. One that exists can gain labels, and change its guidelines."""
    folder = _folder_for(storage, request)
    changes = _changes(request)
    pool = Pool.open(request.pool, read_options_from({}, request.overrides))
    before = read_settings(folder)
    model = SavedModel.find(request.model) if request.model and not before else None
    task = _task_of(request, pool, model, before)
    report = ReadReport()
    items = pool.items(task, request.keep, report)
    source = digest([[each.text, each.pair, each.given] for each in items])
    labels = _labels_of(request, task, items, model, before)
    if before:
        _refuse_another_project(folder, before, request, task, source)
        (folder / project.SETTINGS).write(
            before.model_copy(update=changes | {"labels": labels}).model_dump_json().encode()
        )
        return folder
    for warning in reading_warnings(report):
        warn(warning)
    settings = Settings.model_validate(
        {"task": task, "labels": labels, "source": source, "seed": request.seed or 0} | changes
    )
    has_pairs = items[0].pair is not None and task != "question_answering"
    settings = settings.model_copy(update={"has_pairs": has_pairs})
    with Lease(folder, on_wait=note):
        if read_settings(folder) or (folder / "test").files() or set((folder / "train").files()) - {"given.jsonl"}:
            raise InputError(f"{folder} holds the answers of another project. Choose another --name.")
        if pool.is_review:
            items = _start_review(folder, items, task)
            settings = settings.model_copy(update={"is_review": True})
        else:
            random.Random(settings.seed).shuffle(items)
            settings = settings.model_copy(update={"test": _test_size(request, pool, task, len(items))})
            (folder / project.VECTORS).write(save(_vectors(items, settings, request.encoder or ENCODER, note)))
            items = _with_suggestions(items, model, settings, note) if model else items
        lines = (json.dumps(dataclasses.asdict(item)) + "\n" for item in items)
        (folder / project.ITEMS).write("".join(lines).encode())
        (folder / project.SETTINGS).write(settings.model_dump_json().encode())
    return folder


def labels_in_file(file: Path) -> list[str]:
    """Return the labels in a JSON list, or in a text file with one on each line."""
    text = _read_small_text(file)
    if file.suffix.lower() != ".json":
        return text.splitlines()
    try:
        return TypeAdapter(list[str]).validate_json(text)
    except ValidationError:
        raise InputError(f"{file} is not a JSON list of texts.") from None


def _read_small_text(file: Path) -> str:
    """Return the guidelines, or the list of labels, in a file of UTF-8."""
    try:
        if file.expanduser().stat().st_size > MAX_GUIDELINES_BYTES:
            raise InputError(f"{file} is over {MAX_GUIDELINES_BYTES:,} bytes, which is the limit.")
        return file.expanduser().read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(f"Cannot read {file}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise InputError(f"{file} is not plain text in UTF-8. Save it as that.") from None


def _folder_for(storage: Location, request: Request) -> Location:
    name = request.name or request.pool.rstrip("/*").rpartition("/")[2].partition(".")[0]
    try:
        name = Job.is_folder_name(name)
    except ValueError as error:
        raise InputError(f"--name: {error}.") from None
    projects = storage / LABELS
    if any((projects / file).is_file() for file in (STATUS, STAGES, SWEEP)):
        raise InputError(f"{projects} is a run, and projects need a folder of that name. Choose another --storage.")
    return projects / name


def _changes(request: Request) -> dict[str, object]:
    """Return the settings that the request gives, of those that can change at any time."""
    if not 0 <= (request.overlap or 0) <= 1:
        raise InputError("--overlap is a share, from 0 to 1.")
    changes = {
        "guidelines": _read_small_text(request.guidelines) if request.guidelines else None,
        "strategy": strategies.strategy_named(request.strategy) if request.strategy else None,
        "overlap": request.overlap,
    }
    return {key: value for key, value in changes.items() if value is not None}


def _task_of(request: Request, pool: Pool, model: SavedModel | None, before: Settings | None) -> Kind:
    kinds = get_args(Kind)
    asked = request.task.lower() if request.task else None
    if asked and asked not in kinds:
        raise InputError(f"--task {request.task}:{suggest(asked, kinds)} Choose from {', '.join(kinds)}.")
    of_model = None
    if model:
        of_model = next((kind for kind in kinds[:-1] if isinstance(model.task, task_class(kind))), None)
        if of_model is None or pool.task or asked not in (None, of_model):
            raise InputError(
                f"{model.name} is a model for {model.metadata.task}, and cannot make this project's suggestions. "
                "--model is for plain texts that get labels or entities."
            )
    if pool.is_review and asked not in (None, pool.task):
        raise InputError(f"{pool.name} holds an audit's findings for {pool.task}. Leave --task out.")
    return cast(Kind, asked or (before.task if before else None) or of_model or pool.task or "classification")


def _labels_of(
    request: Request, task: Kind, items: list[Item], model: SavedModel | None, before: Settings | None
) -> tuple[str, ...]:
    if task == "question_answering":
        return (ANSWER,)
    answers = (value for item in items for value in (item.given, item.suggestion) if value is not None)
    in_the_file = {each if isinstance(each, str) else each[2] for value in answers for each in as_set(value)}
    of_model = model.task.labels if model else ()
    named = [*(before.labels if before else ()), *map(str.strip, request.labels), *of_model, *sorted(in_the_file)]
    labels = tuple(dict.fromkeys(filter(None, named)))
    if not (2 if task == "classification" else 1) <= len(labels) <= MAX_LABELS:
        raise InputError(
            f"A project has up to {MAX_LABELS:,} labels, and this one has {len(labels):,}. Name them with --labels "
            "a,b,c or --labels-from FILE, or name a --model that has them."
        )
    return labels


def _refuse_another_project(folder: Location, before: Settings, request: Request, task: Kind, source: str) -> None:
    differs = {
        "texts": source != before.source,
        "--task": task != before.task,
        "--test": request.test not in (None, before.test),
        "--seed": request.seed not in (None, before.seed),
    }
    if what := [name for name, is_different in differs.items() if is_different]:
        raise InputError(f"{folder} is a project with other {' and '.join(what)}. Give this one another --name.")


def _test_size(request: Request, pool: Pool, task: Kind, items: int) -> int:
    if request.test is None:
        return 0 if pool.was_chosen or task == "question_answering" else min(_TEST_TEXTS, items // 5)
    if not 0 <= request.test < items:
        raise InputError(f"--test must leave some of the {items:,} texts to train on.")
    return request.test


def _start_review(folder: Location, items: list[Item], task: Kind) -> list[Item]:
    """Store every record with the label that it has, and return the disputed ones."""
    disputed = [item for item in items if as_set(item.given) != as_set(item.suggestion)]
    if not disputed:
        raise InputError("The audit disputes no record, so there is nothing to review.")
    ordered = disputed + [item for item in items if as_set(item.given) == as_set(item.suggestion)]
    lines = (line_for(task, item, Answer(number, "the file", item.given, "")) for number, item in enumerate(ordered))
    (folder / GIVEN).write("".join(lines).encode())
    return disputed


def _vectors(items: list[Item], settings: Settings, name: str, note: Callable[[str], None]) -> dict[str, np.ndarray]:
    records = [_as_the_head_reads(item, settings.task) for item in items]
    by_word = settings.task in ("ner", "spans")
    spans = list(map(words_of, records)) if by_word else []
    firsts = np.cumsum([0, *map(len, spans)])
    if firsts[-1] > MAX_WORDS:
        raise InputError(
            f"The texts have {firsts[-1]:,} words, and the limit for entities is {MAX_WORDS:,}. Take fewer."
        )
    encoder = Encoder.of_words(name) if by_word else Encoder.of_texts(name)
    parts = []
    for start in range(0, len(records), _NOTE_EVERY):
        note(f"Making vectors: {start:,} of {len(records):,} texts")
        for chunk in in_chunks(records[start : start + _NOTE_EVERY], _NOTE_EVERY, 200_000):
            parts.append((encoder.words(chunk) if by_word else encoder.texts(chunk)).astype(np.float16))
    vectors = _centred(np.concatenate(parts))
    if not by_word:
        return {"texts": vectors}
    means = np.stack(
        [vectors[a:b].sum(axis=0, dtype=np.float32) / max(b - a, 1) for a, b in itertools.pairwise(firsts)]
    )
    return {"texts": _centred(means), "words": vectors, "spans": np.concatenate(spans), "firsts": firsts}


def _as_the_head_reads(item: Item, task: Kind) -> Record:
    if task != "question_answering":
        return Record(item.text, item.pair)
    ((start, end, _),) = item.given
    return Record(item.text, (item.pair or "")[max(start - _AROUND_AN_ANSWER, 0) : end + _AROUND_AN_ANSWER])


def _centred(vectors: np.ndarray) -> np.ndarray:
    """Give vectors a mean of 0 and a usual length of 1, so that one strength of regularisation suits any encoder."""
    centred = vectors - vectors.mean(axis=0, dtype=np.float32)
    centred /= max(float(np.sqrt(np.einsum("ij,ij->i", centred, centred)).mean()), 1e-6)
    return np.asarray(centred, dtype=np.float16)


def _with_suggestions(
    items: list[Item], model: SavedModel, settings: Settings, note: Callable[[str], None]
) -> list[Item]:
    note(f"Asking {model.name} for its suggestions")
    module = model.module()
    records = (model.record(n, (each.text, each.pair) if each.pair else each.text) for n, each in enumerate(items))
    predictions = (
        prediction
        for chunk in in_chunks(records, *EVALUATION_CHUNK)
        for prediction in predictions_for(model.task, module, chunk, has_probabilities(model.task))
    )
    return [
        dataclasses.replace(
            item,
            suggestion=value_of(found),
            uncertainty=strategies.uncertainty_of(found, settings.strategy) or 0,
            likeliest=likeliest_of(found.get("probabilities", {})),
        )
        for item, found in zip(items, predictions, strict=True)
    ]
