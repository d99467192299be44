"""`raytrain suggest`: one pass over a pool of any size, which holds only the best candidates in memory."""

import heapq
import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from raytrain.commands.predict import predictor_for
from raytrain.config.overrides import Overrides
from raytrain.data.io.reading import ReadReport, in_chunks
from raytrain.data.preparation.encoding import EVALUATION_CHUNK
from raytrain.data.records import Record
from raytrain.data.splits import record_hash
from raytrain.errors import InputError, RaytrainError
from raytrain.inference.batching import has_probabilities
from raytrain.inference.files import Predictor, records_with_cells, split_overrides, texts_in
from raytrain.inference.output import Answer, File, Output, texts_of
from raytrain.inference.saved_model import SavedModel
from raytrain.inference.seen import seen_by
from raytrain.inference.vectors import Encoder
from raytrain.labelling import strategies
from raytrain.labelling.strategies import Strategy
from raytrain.pipeline.data_warnings import reading_warnings

MAX_COUNT = 10_000

_NOTE_EVERY = 20_000


@dataclass
class Suggestions:
    """What became of a pool's texts."""

    pool: int = 0
    left_out: int = 0
    """How many were blank, had been trained on, or were in an excluded file."""
    chosen: int = 0
    warnings: list[str] = field(default_factory=list)


class _Candidate(NamedTuple):
    worth: float
    draw: int
    """A seeded hash of the text, which breaks ties and tells repeats."""
    record: Record
    cells: Answer
    prediction: Answer


def suggest(
    model: File,
    pool: File,
    output: File,
    count: int = 100,
    overrides: Overrides = (),
    *,
    strategy: str = "clusters",
    exclude: Sequence[File] = (),
    keep: Sequence[str] = (),
    seed: int = 0,
    workers: int | None = None,
    note: Callable[[str], None] = lambda text: None,
) -> Suggestions:
    """Write the `count` texts of a pool that are most worth labelling next, the least certain first."""
    chosen_by = strategies.strategy_named(strategy)
    if not 1 <= count <= MAX_COUNT or not 0 <= seed < 2**32:
        raise InputError(f"The count is from 1 to {MAX_COUNT:,}, and the seed from 0 to {2**32 - 1:,}.")
    target = Output.named(output, None, pool, os.fspath(model), "label", "text")
    use, reading = split_overrides(overrides)
    saved = SavedModel.find(os.fspath(model), use)
    encoder = Encoder.of_texts(saved.name) if chosen_by == "clusters" else None
    found = Suggestions(warnings=list(saved.warnings))
    known = _known_texts(saved, [exclude] if isinstance(exclude, str) else exclude, found.warnings)
    report = ReadReport()

    def unknown_rows() -> Iterator[tuple[Record, Answer]]:
        columns = [keep] if isinstance(keep, str) else keep
        for record, cells in records_with_cells(saved, pool, reading, columns, report, labelled=False):
            found.pool += 1
            if found.pool % _NOTE_EVERY == 0:
                note(f"Read {found.pool:,} texts")
            if record.text.strip() and record_hash(record) not in known:
                yield record, cells
            else:
                found.left_out += 1

    predictor = predictor_for(saved, use, has_probabilities(saved.task), workers)
    if chosen_by == "random":
        drawn = (_Candidate(0, record_hash(record, seed), record, cells, {}) for record, cells in unknown_rows())
        rows = ((each.record, each.cells) for each in _best(drawn, count))
        best = list(_predicted(rows, predictor, chosen_by, seed))
    else:
        most = strategies.candidates_for(count, pool=10**12) if encoder else count
        best = _best(_predicted(unknown_rows(), predictor, chosen_by, seed), most)
    if not best:
        raise InputError(f"{pool} has no text to suggest. Of its {found.pool:,}, all are blank or already labelled.")
    if encoder:
        best = best[: strategies.candidates_for(count, found.pool - found.left_out)]
        vectors = encoder.texts([each.record for each in best])
        best = [best[row] for row in strategies.cluster_centres(vectors, count, seed)]
    found.chosen = target.write(_entry(each, target) for each in best)
    found.warnings += reading_warnings(report)
    if found.chosen < count:
        found.warnings.append(f"The pool has only {found.chosen:,} distinct texts that are not labelled yet.")
    return found


def _known_texts(model: SavedModel, excluded: Sequence[File], warnings: list[str]) -> set[int]:
    known = {record_hash(record) for file in excluded for record in texts_in(model, file)}
    try:
        return known | seen_by(model, with_held_out=True)
    except RaytrainError as error:
        reason = str(error).splitlines()[0]
        warnings.append(f"Texts that the model already has labels for may be suggested. {reason} See --exclude.")
        return known


def _predicted(
    rows: Iterator[tuple[Record, Answer]], predictor: Predictor, strategy: Strategy, seed: int
) -> Iterator[_Candidate]:
    waiting: deque[tuple[Record, Answer]] = deque()

    def records() -> Iterator[Record]:
        for row in rows:
            waiting.append(row)
            yield row[0]

    for predictions in predictor(in_chunks(records(), *EVALUATION_CHUNK)):
        for prediction in predictions:
            record, cells = waiting.popleft()
            worth = strategies.uncertainty_of(prediction, strategy)
            if worth is None and strategy != "random":
                raise InputError("This model's answers have no probability to be unsure by. Use --strategy random.")
            prediction.pop("probabilities", None)
            yield _Candidate(worth or 0.0, record_hash(record, seed), record, cells, prediction)


def _best(candidates: Iterator[_Candidate], count: int) -> list[_Candidate]:
    """Return the `count` distinct texts of most worth, best first."""
    heap: list[_Candidate] = []
    held = set()
    for candidate in candidates:
        if candidate.draw not in held:
            held.add(candidate.draw)
            if len(heap) < count:
                heapq.heappush(heap, candidate)
            else:
                held.remove(heapq.heappushpop(heap, candidate).draw)
    return sorted(heap, reverse=True)


def _entry(candidate: _Candidate, target: Output) -> Answer:
    """The prediction is not called `label`, so that nobody trains on it by mistake."""
    record, prediction = candidate.record, candidate.prediction
    if target.format == "label-studio":
        return target.entry(record, candidate.cells, prediction)
    predicted = next(iter(prediction.values()))
    return target.entry(
        record, candidate.cells, texts_of(record) | {"predicted": predicted, "uncertainty": candidate.worth}
    )
