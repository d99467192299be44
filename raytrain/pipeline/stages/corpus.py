"""The corpus stage, which removes repeats and filters documents by length and by topic."""

import itertools
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from raytrain.config.first_keys import stable_dump
from raytrain.config.stage_sections import Corpus
from raytrain.config.validation import some
from raytrain.data.corpus.cleaning import CorpusCleaner, Document, documents_in
from raytrain.data.io.reading import ReadReport
from raytrain.data.io.sources import STAGE_OUTPUT_SUFFIX
from raytrain.data.preparation.corpus import PrepareOptions, partitions_of
from raytrain.errors import InputError
from raytrain.pipeline.data_warnings import reading_warnings
from raytrain.pipeline.executors import choose_executor
from raytrain.pipeline.stages.base import Plan, StageContext, StageResult
from raytrain.pipeline.stages.text_base import TextStage, inputs_of
from raytrain.pipeline.stored_run import Inputs, run_folder
from raytrain.runs.layout import DRAFTS
from raytrain.runs.repair import discard_damaged_notes
from raytrain.storage import Location, locate
from raytrain.storage.location import digest
from raytrain.training.run_spec import RunSpec


@dataclass(frozen=True, kw_only=True)
class CorpusPlan(Plan):
    """The plan of a corpus stage. Its first documents stand in for its output."""

    first_documents: list[Document]


class CorpusStage(TextStage[Corpus]):
    """Cleans a corpus for later stages. It keeps notes on each partition, so it resumes where it stopped."""

    Options = Corpus
    state = "cleaning"

    def plan(self, prepare_options: PrepareOptions, run: Location) -> Plan:
        documents: list[Document] = [{"text": text} for text in self.first_documents(may_be_empty=True)]
        if self.options.keep or self.options.where:
            first, report = next(iter(partitions_of(self.job.data).values()))[0], ReadReport()
            found = (each for each, _ in documents_in(first, self.options, None, report) if each["text"].strip())
            documents = list(itertools.islice(found, len(documents)))
            report.refuse_bad_rows(first.reading)
        warnings = []
        if self.job.data.mix:
            warnings.append("The corpus stage pools data.mix. To keep the weights, give each corpus a stage.")
        return CorpusPlan(job=self.job, data=self.corpus_files(), warnings=warnings, first_documents=documents)

    def write_stand_in(self, plan: Plan, folder: Path) -> None:
        assert isinstance(plan, CorpusPlan)
        group = self.job.data.split.group or ""
        rows = ({group: number, "target": each["text"][:80]} | each for number, each in enumerate(plan.first_documents))
        (locate(folder) / f"sample{STAGE_OUTPUT_SUFFIX}").write(
            "".join(json.dumps(row) + "\n" for row in rows).encode()
        )

    def materialize(self, plan: Plan) -> tuple[RunSpec, Inputs]:
        run_spec = RunSpec(self.job, locate(self.job.storage), plan.data, run_folder(self.job))
        return run_spec, inputs_of([self._texts_key()], weights=None)

    def run(self, context: StageContext) -> StageResult:
        job = self.job
        options = self.options
        partitions = list(itertools.chain.from_iterable(partitions_of(job.data).values()))
        notes_name = f"{DRAFTS}/{digest([stable_dump(options), self._texts_key()])}"
        notes = context.run_spec.run / notes_name
        discard_damaged_notes(notes)
        context.draft = f"{notes_name}/output"
        cleaning = CorpusCleaner(options, job.data.split.group, notes, notes / "output")

        topics = None
        if options.topics:
            from raytrain.data.corpus.topics import TopicModel

            context.progress("finding topics")
            topics = TopicModel(options.topics, cleaning.sample(partitions, options.topics.documents))
            if topics.unknown_seeds:
                context.warn(f"Seed words too rare or too common to name a topic: {some(topics.unknown_seeds)}.")

        counts, read_report = cleaning.run(partitions, topics, choose_executor(job), context.progress)
        for warning in reading_warnings(read_report):
            context.warn(warning)
        documents = {outcome: count for outcome, count in counts.most_common() if count > 0}
        if not counts["kept"]:
            reasons = [f"{count:,} {outcome.replace('_', ' ')}" for outcome, count in counts.items() if count > 0]
            raise InputError(f"The corpus stage keeps no document: {', '.join(reasons)}.")
        return StageResult(fields={"corpus": {"documents": documents, "topics": topics.listed() if topics else []}})

    def _texts_key(self) -> list[Any]:
        return [self.partition_keys(), self.job.data.split.group]
