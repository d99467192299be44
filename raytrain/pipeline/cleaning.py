"""The corpus stage."""

from collections.abc import Callable

from raytrain.config.validation import some
from raytrain.data.corpus import pieces_of
from raytrain.errors import InputError
from raytrain.pipeline.cautions import about_leftovers
from raytrain.pipeline.chores import at_work, finish
from raytrain.pipeline.mending import discard_damaged_notes
from raytrain.pipeline.spreading import spread_for
from raytrain.pipeline.texts import reading_of
from raytrain.storage.layout import DRAFTS
from raytrain.storage.location import digest
from raytrain.texts.cleaning import Cleaning
from raytrain.training.journal import Journal
from raytrain.training.workload import Workload


def corpus_here(workload: Workload, journal: Journal, stopping: Callable[[], bool]) -> None:
    job, settings = workload.job, workload.job.corpus
    assert settings
    pieces = [piece for own in pieces_of(job.data).values() for piece in own]
    notes = workload.run / DRAFTS / digest([settings.model_dump(), reading_of(job)])
    discard_damaged_notes(notes)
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
    finish(journal, f"{DRAFTS}/{notes.name}/output", corpus=report)
