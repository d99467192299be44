"""Who judges a label: the model if it has not seen the record, and otherwise one that was fitted without it."""

import json
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax
from sklearn.linear_model import LogisticRegression

from raytrain.config.data import Data
from raytrain.config.job import Job
from raytrain.config.validation import validate
from raytrain.data.io.reading import in_chunks
from raytrain.data.preparation.encoding import EVALUATION_CHUNK
from raytrain.data.records import Record
from raytrain.data.splits import record_hash
from raytrain.errors import InputError
from raytrain.inference.batching import BATCH_SIZE, outputs_for
from raytrain.inference.output import texts_of
from raytrain.inference.saved_model import SavedModel
from raytrain.inference.seen import seen_by_parents, trains
from raytrain.models import pins
from raytrain.models.shallow import linear_margins, tf_idf_vectorizer
from raytrain.pipeline.launchers import in_this_process
from raytrain.pipeline.runner import run_job
from raytrain.runs.callbacks import Callback
from raytrain.runs.layout import COMMITS
from raytrain.storage import locate
from raytrain.storage.local import scratch_folder
from raytrain.storage.location import digest, node_cache, parse_json
from raytrain.tasks.classification import Classification
from raytrain.tasks.core.capabilities import Auditable, Review
from raytrain.tasks.core.entities import EntityTask
from raytrain.tasks.multi_label import MultiLabel

Judge = Literal["model", "retrained", "tf-idf"]

_FEWEST_IN_A_FOLD = 4


class Verdict(NamedTuple):
    """What one judge makes of one record. It holds none of the record's text."""

    judge: Judge
    review: Review
    outcome: Any
    """What the task's `score` takes."""


def by_model(model: SavedModel, records: Sequence[Record], judge: Judge = "model") -> list[Verdict]:
    """Judge records that this model was not trained on."""
    task = model.task
    assert isinstance(task, Auditable)
    module = model.module()
    verdicts = []
    for chunk in in_chunks(records, *EVALUATION_CHUNK):
        items = task.encode(chunk)
        for item, outputs in zip(items, outputs_for(task, module, items, BATCH_SIZE), strict=True):
            verdicts.append(Verdict(judge, task.review(item, outputs), task.judge(item, outputs)))
    return verdicts


def by_tf_idf(model: SavedModel, records: Sequence[Record], folds: int) -> list[Verdict]:
    """Judge the labels of whole texts by a linear classifier on words and characters, each fold by the others.

    The model's own vectors would not do, since training has moved each text towards its label, right or wrong.
    """
    kind = MultiLabel if isinstance(model.task, MultiLabel) else Classification
    counts = Counter(label for record in records for label in model.task.labels_in(record))
    task = kind(model.task.tokenizer, kind.Options(), label_counts=dict(counts))
    given = np.array([np.isin(task.labels, task.labels_in(record)) for record in records])
    features = tf_idf_vectorizer().fit_transform([f"{each.text} {each.pair or ''}" for each in records])
    scores = np.zeros(given.shape)
    for held_out in _folds(records, folds):
        scores[held_out] = linear_margins(features[~held_out], given[~held_out], features[held_out], penalty=0.3)
    logits = _platt_scaled(scores, given) if kind is MultiLabel else _temperature_scaled(scores, given)
    items = (item for chunk in in_chunks(records, *EVALUATION_CHUNK) for item in task.encode(chunk))
    return [Verdict("tf-idf", task.review(item, [row]), None) for item, row in zip(items, logits, strict=True)]


def by_retraining(
    model: SavedModel, records: Sequence[Record], folds: int, note: Callable[[str], None]
) -> list[Verdict]:
    """Judge each fold by a model that the same job trains, in this process, on the other folds.

    A fold's verdicts are kept in this machine's cache, so an audit that is repeated or was killed does not redo it.
    """
    provenance = model.provenance()
    if not trains(provenance):
        raise InputError(f"{model.name} has no record of a job that trained it. Audit the model that it was made from.")
    if seen_by_parents(model, teacher=False) & set(map(record_hash, records)):
        raise InputError(
            f"The model that {model.name} began with had already learnt some of these labels, so training again would "
            "not forget them. Audit that model instead."
        )
    content = digest([record.to_json() for record in records])
    verdicts: dict[int, Verdict] = {}
    for number, held_out in enumerate(_folds(records, folds), 1):
        key = digest([provenance["job"], provenance["inputs"], content, folds, number, model.task.signature()])
        file = locate(node_cache() / "audits" / f"{key}.json")
        judged = np.flatnonzero(held_out).tolist()
        stored = parse_json(file.read())
        if stored is None:
            note(f"Training without fold {number} of {folds}")
            with scratch_folder() as scratch, pins.pinned(provenance["inputs"].get(COMMITS, {})):
                learnt = [record for record, is_out in zip(records, held_out, strict=True) if not is_out]
                result = run_job(_job_on(learnt, model, scratch), _Quiet(), in_this_process)
                stored = by_model(SavedModel.find(result.model), [records[each] for each in judged], "retrained")
            file.write(json.dumps(stored).encode())
        for position, (judge, review, outcome) in zip(judged, stored, strict=True):
            verdicts[position] = Verdict(judge, Review(*review), outcome)
    return [verdicts[position] for position in range(len(records))]


class _Quiet(Callback):
    def warn(self, text: str) -> None:
        """The job's own run has given its warnings, and one that a fold has no dev data would mislead."""


def _folds(records: Sequence[Record], count: int) -> list[np.ndarray]:
    """Return a mask for each fold. Copies of a text stay together, or each would vouch for the other's label."""
    _, texts = np.unique([record_hash(record) for record in records], return_inverse=True)
    if texts.max() + 1 < count * _FEWEST_IN_A_FOLD:
        raise InputError(
            f"The model has seen these records, and {count} folds need {count * _FEWEST_IN_A_FOLD} distinct texts to "
            "judge them by one another. Audit the whole of its training data, or records that it has not seen."
        )
    return [texts % count == fold for fold in range(count)]


def _job_on(records: Sequence[Record], model: SavedModel, scratch: Path) -> Job:
    """Return the job that trained the model, with these records as all its data and with no teacher."""
    job = validate(Job, model.provenance()["job"], model.name)
    with (scratch / "fold.jsonl").open("w", encoding="utf-8") as file:
        for record in records:
            print(json.dumps(texts_of(record) | {"label": record.answer}), file=file)
    second = "domain" if isinstance(model.task, EntityTask) else "text_pair"
    keys = {"train": file.name, "label": "label", "format": "jsonl", "max_length": job.data.max_length}
    data = Data.model_validate(keys | {"rules": job.data.rules or 1, second: "text_pair" if records[0].pair else None})
    job = job.model_copy(update={"name": "fold", "stage": None, "storage": str(scratch), "data": data, "distill": None})
    job = job.with_values("train", patience=None, zero=0, offload="none")
    return job.with_values("cluster", workers=(1, 1), replica=1, audit=0, threads=torch.get_num_threads())


def _temperature_scaled(scores: np.ndarray, given: np.ndarray) -> np.ndarray:
    best = minimize_scalar(lambda scale: -log_softmax(scale * scores, axis=1)[given].mean(), bounds=(0.1, 20))
    return np.asarray(best.x * scores)


def _platt_scaled(scores: np.ndarray, given: np.ndarray) -> np.ndarray:
    if given.all():
        return scores
    scaling = LogisticRegression().fit(scores.reshape(-1, 1), given.flatten())
    return np.asarray(scaling.decision_function(scores.reshape(-1, 1))).reshape(scores.shape)
