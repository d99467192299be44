"""The corpus stage."""

from collections.abc import Callable

from raytrain.config.validation import some
from raytrain.data.corpus.cleaning import Cleaning
from raytrain.data.corpus.prepare import partitions_of
from raytrain.errors import InputError
from raytrain.pipeline.data_warnings import about_leftovers
from raytrain.pipeline.executors import choose_executor
from raytrain.pipeline.stages.base import at_work, finish
from raytrain.pipeline.stages.text_plan import reading_of
from raytrain.runs.layout import DRAFTS
from raytrain.runs.repair import discard_damaged_notes
from raytrain.runs.writer import RunWriter
from raytrain.storage.location import digest
from raytrain.training.run_spec import RunSpec


def corpus_here(run_spec: RunSpec, run_writer: RunWriter, stopping: Callable[[], bool]) -> None:
    job, settings = run_spec.job, run_spec.job.corpus
    assert settings
    pieces = [piece for own in partitions_of(job.data).values() for piece in own]
    notes = run_spec.run / DRAFTS / digest([settings.model_dump(), reading_of(job)])
    discard_damaged_notes(notes)
    cleaning, topics = Cleaning(settings, job.data.split.group, notes, notes / "output"), None

    def heard(what: str) -> None:
        at_work(run_writer, stopping, "cleaning", what)

    if settings.topics:
        from raytrain.data.corpus.topics import TopicModel

        heard("finding topics")
        topics = TopicModel(settings.topics, cleaning.sample(pieces, settings.topics.documents))
        if topics.unknown_seeds:
            run_writer.callback.warn(
                f"Seed words too rare or too common to name a topic: {some(topics.unknown_seeds)}."
            )
    counts, leftovers = cleaning.run(pieces, topics, choose_executor(job), heard)
    for warning in about_leftovers(leftovers):
        run_writer.callback.warn(warning)
    if not counts["kept"]:
        reasons = ", ".join(f"{count:,} {reason.replace('_', ' ')}" for reason, count in (+counts).items())
        raise InputError(f"The corpus stage keeps no document: {reasons}.")
    report = {"documents": dict((+counts).most_common()), "topics": topics.listed() if topics else []}
    finish(run_writer, f"{DRAFTS}/{notes.name}/output", corpus=report)
