"""The vocabulary stage, which learns or extends a tokenizer on a corpus, and fits a model's embeddings to it."""

import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from raytrain.config.job import Job
from raytrain.config.stage_sections import Vocabulary
from raytrain.data.corpus.partitions import assign_splits
from raytrain.data.io.reading import ReadReport
from raytrain.data.preparation.corpus import PrepareOptions, partitions_of
from raytrain.data.tokenizer import Tokenizer
from raytrain.models import embeddings, hf, vocabulary
from raytrain.models.architectures import is_a_model_type
from raytrain.models.starting_model import named_type, tokenizer_of
from raytrain.pipeline.data_warnings import reading_warnings
from raytrain.pipeline.stages.base import Plan, StageContext, StageResult
from raytrain.pipeline.stages.text_base import TextStage, inputs_of
from raytrain.pipeline.stored_run import Inputs, run_folder
from raytrain.storage import Location, locate
from raytrain.storage.location import digest
from raytrain.tasks.core.loading import upload_model
from raytrain.training.run_spec import RunSpec

_PARTITIONS_SAMPLED = 64
_CHARACTERS_MEASURED = 2_000_000


class VocabularyStage(TextStage[Vocabulary]):
    """Makes a copy of the job's model with a tokenizer that suits the job's corpus."""

    Options = Vocabulary
    state = "learning"

    def plan(self, prepare_options: PrepareOptions, run: Location) -> Plan:
        job = self.job
        if job.weights == "pretrained":
            hf.refuse_pickled_weights(job.model)
        self.first_documents(may_be_empty=False)
        hf.quiet()
        general, warnings = tokenizer_of(job)
        _config_of(job)
        if self.options.kind == "extend":
            vocabulary.extend_tokenizer(general, 1, ())  # this refuses a tokenizer that cannot be extended
        tokenizer_key = job.model_dump_json(include={"vocabulary", "data"})
        return Plan(job=job, data=self.corpus_files(), warnings=warnings, tokenizer_key=tokenizer_key)

    def write_stand_in(self, plan: Plan, folder: Path) -> None:
        general, _ = tokenizer_of(self.job)
        _config_of(self.job).save_pretrained(folder)
        general.save_pretrained(folder)

    def materialize(self, plan: Plan) -> tuple[RunSpec, Inputs]:
        """The model goes into the storage, since a sweep runs this stage on another node."""
        job = self.job
        general, _ = tokenizer_of(job)
        tokenizer = Tokenizer(general, 0)
        config = _config_of(job)
        texts = [[self.partition_keys(), job.data.split.model_dump()], tokenizer.fingerprint, config.model_type]
        model, weights = upload_model(job, config, tokenizer, locate(job.storage))
        inputs = inputs_of(texts, weights or digest([]))  # as stored runs have it for random weights
        return RunSpec(job, model, plan.data, run_folder(job)), inputs

    def run(self, context: StageContext) -> StageResult:
        job = self.job
        options = self.options
        hf.quiet()
        source = context.run_spec.model.fetch()
        context.progress("the vocabulary")
        general = hf.load_tokenizer(source, job.model)
        config = hf.load_config(source, job.model)
        read_report = ReadReport()
        trained_on = _StridedSample()
        held_out = _StridedSample()

        def training_texts() -> Iterator[str]:
            for number, (split, text) in enumerate(_sample(job, options.megabytes * 1e6, read_report)):
                if number % 1000 == 0:
                    context.progress()
                if split == "train":
                    trained_on.add(text)
                    yield text
                else:
                    held_out.add(text)

        if options.kind == "extend":
            new = vocabulary.extend_tokenizer(general, options.size, training_texts())
            wanted = len(general) + options.size
        else:
            new = vocabulary.train_tokenizer(general, options.kind, options.size, training_texts())
            wanted = options.size
        context.progress()
        for warning in reading_warnings(read_report):
            context.warn(warning)
        if len(new) < wanted:
            context.warn(f"The corpus gives only {len(new):,} of the {wanted:,} tokens that were asked for.")

        origins, shared = vocabulary.token_origins(general, new)
        with context.writing_output() as folder:
            if job.weights == "pretrained":
                embeddings.copy_with_rows(hf.weight_files(source, job.model), config.vocab_size, origins, folder)
            embeddings.fit_config(config, general, new)
            config.save_pretrained(folder)
            new.save_pretrained(folder)
        texts = held_out.texts or trained_on.texts
        report = {
            "overlap": shared / len(new),
            "held_out": bool(held_out.texts),
            "general": vocabulary.measure(general, texts),
            "new": vocabulary.measure(new, texts),
        }
        return StageResult(fields={"vocabulary": report})


class _StridedSample:
    """Texts from all along a stream, at a stride that doubles whenever they are too many to measure."""

    def __init__(self) -> None:
        self.texts: list[str] = []
        self._count = 0
        self._stride = 1
        self._characters = 0

    def add(self, text: str) -> None:
        if self._count % self._stride == 0:
            self.texts.append(text)
            self._characters += len(text)
            if self._characters > _CHARACTERS_MEASURED and len(self.texts) > 1:
                self.texts = self.texts[::2]
                self._stride *= 2
                self._characters = sum(map(len, self.texts))
        self._count += 1


def _sample(job: Job, characters: float, read_report: ReadReport) -> Iterator[tuple[str, str]]:
    """Yield (split, text). Each corpus gives its weight's share, from the starts of partitions all over it."""
    total = sum(corpus.weight for corpus in job.data.corpora.values())
    for corpus, partitions in zip(job.data.corpora.values(), partitions_of(job.data).values(), strict=True):
        chosen = random.Random(0).sample(partitions, min(len(partitions), _PARTITIONS_SAMPLED))
        chosen.sort(key=lambda partition: partition.size)
        left = characters * corpus.weight / total
        for number, partition in enumerate(chosen):
            until = left - left / (len(chosen) - number)  # what a small partition cannot give falls to the larger ones
            for split, text, _ in assign_splits(partition, job.data.split, len(partitions) == 1, read_report):
                yield split, text
                left -= len(text)
                if left <= until:
                    break
        read_report.refuse_bad_rows(corpus)


def _config_of(job: Job) -> Any:
    if job.weights == "random" and is_a_model_type(job.model):
        return hf.make_config(job.model)
    return hf.load_config(hf.find_folder(job.model, weights=False), job.model, **named_type(job))
