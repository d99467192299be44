"""The plan of a vocabulary stage or a corpus stage, which have texts and no task."""

import itertools
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import transformers

from raytrain.config.job import Job
from raytrain.data.corpus.partitions import contents_of
from raytrain.data.corpus.prepare import partitions_of
from raytrain.data.io.reading import ReadReport
from raytrain.data.io.sources import OWN_ENDING
from raytrain.data.prepared import Prepared
from raytrain.data.tokenizer import Tokenizer
from raytrain.errors import InputError
from raytrain.models import hf, vocabulary
from raytrain.models.spec import named_type, tokenizer_of, upload_model
from raytrain.pipeline import fingerprint as fingerprints
from raytrain.storage import locate
from raytrain.storage.location import digest
from raytrain.training.run_spec import RunSpec

_DOCUMENTS_TRIED = 200


@dataclass(frozen=True)
class TextPlan:
    job: Job
    data: Prepared
    warnings: list[str]
    tried: list[str]
    """The first documents."""

    def lay_in(self) -> tuple[RunSpec, dict[str, Any]]:
        job, storage = self.job, locate(self.job.storage)
        model, weights, read = storage, None, [reading_of(job)]
        if job.vocabulary:
            tokenizer, config = Tokenizer(tokenizer_of(job)[0], 0), _config_of(job)
            read += [tokenizer.fingerprint, config.model_type]
            model, staged_weights = upload_model(job, config, tokenizer, storage)
            weights = staged_weights or digest([])  # as stored runs have it for random weights
        return RunSpec(job, model, self.data, storage / job.path), fingerprints.inputs_of_text(digest(read), weights)

    def stand_in(self, folder: Path) -> None:
        """Enough of its output to check later stages with."""
        if self.job.vocabulary:
            _config_of(self.job).save_pretrained(folder)
            tokenizer_of(self.job)[0].save_pretrained(folder)
            return
        group = self.job.data.split.group or ""
        rows = ({group: number, "text": text, "target": text[:80]} for number, text in enumerate(self.tried))
        (locate(folder) / f"sample{OWN_ENDING}").write("".join(json.dumps(row) + "\n" for row in rows).encode())


def plan_text(job: Job) -> TextPlan:
    corpora, leftovers, tried = partitions_of(job.data), ReadReport(), []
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
        hf.quiet()
        general, warnings = tokenizer_of(job)
        _config_of(job)
        if job.vocabulary.kind == "extend":
            vocabulary.extended(general, 1, ())
    files = contents_of([piece for pieces in corpora.values() for piece in pieces])
    return TextPlan(job, Prepared.empty(locate(job.storage), files), warnings, tried)


def reading_of(job: Job) -> Any:
    keys = [[piece.key for piece in pieces] for pieces in partitions_of(job.data).values()]
    return [keys, job.data.split.group if job.corpus else job.data.split.model_dump()]


def _config_of(job: Job) -> Any:
    if job.weights == "random" and job.model in transformers.CONFIG_MAPPING:
        return hf.make_config(job.model)
    return hf.load_config(hf.find_folder(job.model, weights=False), job.model, **named_type(job))
