"""The vocabulary stage and the corpus stage."""

import itertools
import json
import random
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import transformers

from raytrain.config.job import Job
from raytrain.data.corpus import pieces_of
from raytrain.data.pieces import contents_of, dealt
from raytrain.data.prepared import Prepared
from raytrain.data.reading import Leftovers
from raytrain.data.sources import OWN_ENDING
from raytrain.errors import InputError
from raytrain.pipeline import identity
from raytrain.pipeline.cautions import about_leftovers, some
from raytrain.pipeline.comparison import at_work
from raytrain.pipeline.hands import spread_for
from raytrain.storage import locate
from raytrain.storage.location import digest, file_digest
from raytrain.tasks import pretrained
from raytrain.tasks.blueprint import tokenizer_of
from raytrain.texts import embeddings, vocabulary
from raytrain.texts.cleaning import Cleaning
from raytrain.training.journal import DRAFTS, Journal
from raytrain.training.workload import Workload

_DOCUMENTS_TRIED = 200
_PIECES_SAMPLED = 64
_CHARACTERS_MEASURED = 2_000_000
_NO_TRAINING = {"steps": 0, "best_step": 0, "stopped_early": False, "steps_skipped": 0}
_NO_SCORES: dict[str, Any] = {"metrics": {}, "per_label": {}, "scoring": None}


@dataclass(frozen=True)
class TextPlan:
    job: Job
    data: Prepared
    warnings: list[str]
    tried: list[str]
    """The first documents."""

    def lay_in(self) -> tuple[Workload, dict[str, Any]]:
        job, storage, weights = self.job, locate(self.job.storage), None
        read: list[Any] = [_reading_of(job)]
        if job.vocabulary:
            read += [tokenizer_of(job)[0].get_vocab(), _config(job).model_type]
            weights = digest([file_digest(file) for file in _weight_files(job)])
        return Workload(job, storage, self.data, storage / job.path), identity.inputs_of_text(digest(read), weights)

    def stand_in(self, folder: Path) -> None:
        """Enough of its output to check later stages with."""
        if self.job.vocabulary:
            _config(self.job).save_pretrained(folder)
            tokenizer_of(self.job)[0].save_pretrained(folder)
            return
        group = self.job.data.split.group or ""
        rows = ({group: number, "text": text, "target": text[:80]} for number, text in enumerate(self.tried))
        (locate(folder) / f"sample{OWN_ENDING}").write("".join(json.dumps(row) + "\n" for row in rows).encode())


def plan_text(job: Job) -> TextPlan:
    corpora, leftovers, tried = pieces_of(job.data), Leftovers(), []
    for name, pieces in corpora.items():
        documents = (
            text for each in pieces for text, _ in each.documents(leftovers, job.data.split.group, bool(job.corpus))
        )
        tried += (own := list(itertools.islice(filter(str.strip, documents), _DOCUMENTS_TRIED)))
        leftovers.refuse_bad_rows(pieces[0].reading)
        if not own:
            raise InputError(f"The corpus {name} has no text.")
    warnings = ["The corpus stage pools data.mix. To keep the weights, give each corpus a stage."] * bool(
        job.corpus and job.data.mix
    )
    if job.vocabulary:
        pretrained.quiet()
        general, warnings = tokenizer_of(job)
        _config(job)
        if job.vocabulary.kind == "extend":
            vocabulary.extended(general, 1, ())
    files = contents_of([piece for pieces in corpora.values() for piece in pieces])
    return TextPlan(job, Prepared.empty(locate(job.storage), files), warnings, tried)


def vocabulary_here(workload: Workload, journal: Journal, stopping: Callable[[], bool]) -> None:
    job, settings = workload.job, workload.job.vocabulary
    assert settings
    pretrained.quiet()
    general, config, between = (
        tokenizer_of(job)[0],
        _config(job),
        at_work(journal, stopping, "learning", "the vocabulary"),
    )
    seen: dict[bool, list[str]] = {False: [], True: []}
    leftovers, lengths = Leftovers(), {False: 0, True: 0}

    def texts() -> Iterator[str]:
        for number, (split, text) in enumerate(_sample(job, settings.megabytes * 1e6, leftovers)):
            if number % 1000 == 0:
                between()
            if lengths[held := split != "train"] < _CHARACTERS_MEASURED:
                seen[held].append(text)
                lengths[held] += len(text)
            if not held:
                yield text

    if settings.kind == "extend":
        new = vocabulary.extended(general, settings.size, texts())
    else:
        new = vocabulary.trained(general, settings.kind, settings.size, texts())
    between()
    for warning in about_leftovers(leftovers):
        journal.watcher.warn(warning)
    if len(new) < (wanted := settings.size + len(general) * (settings.kind == "extend")):
        journal.watcher.warn(f"The corpus gives only {len(new):,} of the {wanted:,} tokens that were asked for.")
    (origins, shared), draft = vocabulary.origins(general, new), f"{DRAFTS}/{uuid.uuid4().hex[:8]}"
    with (workload.run / draft).writing() as folder:
        if files := _weight_files(job):
            embeddings.copy_with_rows(files, config.vocab_size, origins, folder)
        embeddings.fit_config(config, general, new)
        config.save_pretrained(folder)
        new.save_pretrained(folder)
    judged = seen[True] or seen[False]
    report = {"overlap": shared / len(new), "held_out": bool(seen[True])}
    figures = {name: vocabulary.measured(each, judged) for name, each in (("general", general), ("new", new))}
    journal.record(
        {"event": "finished", "model": draft, "result": _NO_TRAINING | _NO_SCORES | {"vocabulary": report | figures}}
    )


def corpus_here(workload: Workload, journal: Journal, stopping: Callable[[], bool]) -> None:
    job, settings = workload.job, workload.job.corpus
    assert settings
    pieces = [piece for own in pieces_of(job.data).values() for piece in own]
    notes = workload.run / DRAFTS / digest([settings.model_dump(), _reading_of(job)])
    cleaning, topics = Cleaning(settings, job.data.split.group, notes, notes / "output"), None

    def heard(what: str) -> None:
        at_work(journal, stopping, "cleaning", what)

    if settings.topics:
        from raytrain.texts.topics import TopicModel

        heard("finding topics")
        topics = TopicModel(settings.topics, cleaning.sample(pieces, settings.topics.documents))
        if topics.unknown_seeds:
            journal.watcher.warn(f"Seed words too rare or too common to name a topic: {some(topics.unknown_seeds)}.")
    counts, leftovers = cleaning.run(pieces, topics, spread_for(job), heard)
    for warning in about_leftovers(leftovers):
        journal.watcher.warn(warning)
    if not counts["kept"]:
        reasons = ", ".join(f"{count:,} {reason.replace('_', ' ')}" for reason, count in (+counts).items())
        raise InputError(f"The corpus stage keeps no document: {reasons}.")
    report = {"documents": dict((+counts).most_common()), "topics": topics.listed() if topics else []}
    draft = f"{DRAFTS}/{notes.name}/output"
    journal.record({"event": "finished", "model": draft, "result": _NO_TRAINING | _NO_SCORES | {"corpus": report}})


def _sample(job: Job, characters: float, leftovers: Leftovers) -> Iterator[tuple[str, str]]:
    """Texts with their splits. Each corpus gives its weight's share, from the starts of pieces all over it."""
    total = sum(each.weight for each in job.data.corpora.values())
    for each, pieces in zip(job.data.corpora.values(), pieces_of(job.data).values(), strict=True):
        chosen = sorted(
            random.Random(0).sample(pieces, min(len(pieces), _PIECES_SAMPLED)), key=lambda piece: piece.size
        )
        left = characters * each.weight / total
        for number, piece in enumerate(chosen):
            until = left - left / (len(chosen) - number)  # what a small piece cannot give falls to the larger ones
            for split, text, _ in dealt(piece, job.data.split, len(pieces) == 1, leftovers):
                yield split, text
                if (left := left - len(text)) <= until:
                    break
        leftovers.refuse_bad_rows(each)


def _reading_of(job: Job) -> Any:
    keys = [[piece.key for piece in pieces] for pieces in pieces_of(job.data).values()]
    return [keys, job.data.split.group if job.corpus else job.data.split.model_dump()]


def _config(job: Job) -> Any:
    if job.weights == "random" and job.model in transformers.CONFIG_MAPPING:
        return pretrained.make_config(job.model)
    return pretrained.load_config(pretrained.find_folder(job.model, weights=False), job.model)


def _weight_files(job: Job) -> list[Path]:
    if job.weights == "random":
        return []
    return pretrained.weight_files(pretrained.find_folder(job.model, weights=True), job.model)
