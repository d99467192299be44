"""What the stages share that read a corpus and have no task: the vocabulary stage and the corpus stage."""

import itertools
from typing import Any

from raytrain.config.job import Job
from raytrain.data.corpus.partitions import file_hashes_of
from raytrain.data.io.reading import ReadReport
from raytrain.data.preparation.corpus import partitions_of
from raytrain.data.prepared import Prepared
from raytrain.errors import InputError
from raytrain.pipeline.stages.base import OptionsT, Stage
from raytrain.pipeline.stored_run import INPUTS_FORMAT, Inputs
from raytrain.storage import locate
from raytrain.storage.location import digest
from raytrain.training.run_spec import RunSpec

_FIRST_DOCUMENTS = 200


class TextStage(Stage[OptionsT]):
    """A stage that works through the job's corpus, which may be too large to read while it is planned."""

    def first_documents(self, may_be_empty: bool) -> list[str]:
        """Read the start of each corpus, which finds most mistakes. `may_be_empty` allows a row with no text."""
        data = self.job.data
        report = ReadReport()
        found = []
        for name, partitions in partitions_of(data).items():
            documents = (each.documents(report, data.split.group, may_be_empty) for each in partitions)
            texts = (text for text, _ in itertools.chain.from_iterable(documents))
            first = list(itertools.islice(filter(str.strip, texts), _FIRST_DOCUMENTS))
            report.refuse_bad_rows(partitions[0].reading)
            if not first:
                raise InputError(f"The corpus {name} has no text.")
            found += first
        return found

    def corpus_files(self) -> Prepared:
        """Return the plan's data, which is only the hash of each file."""
        partitions = list(itertools.chain.from_iterable(partitions_of(self.job.data).values()))
        return Prepared.empty(locate(self.job.storage), file_hashes_of(partitions))

    def partition_keys(self) -> list[list[str]]:
        """Return, for each corpus, a hash of each partition's content and of how it is read."""
        return [[partition.key for partition in partitions] for partitions in partitions_of(self.job.data).values()]

    def changed_inputs(self, before: Job, old: Inputs, new: Inputs) -> list[str]:
        if (old["texts"], old["weights"]) == (new["texts"], new["weights"]):
            return []
        return ["its texts or its model have changed"]

    def parents(self, run_spec: RunSpec, inputs: Inputs) -> dict[str, Any]:
        return {"model": {"source": self.job.model, "weights": inputs["weights"]}}


def inputs_of(texts: list[Any], weights: str | None) -> Inputs:
    """Return the inputs of a text stage, given all that decides its texts and the hash of its model's weights."""
    return {"format_version": INPUTS_FORMAT, "texts": digest(texts), "weights": weights}
