"""The vocabulary stage."""

import random
from collections.abc import Callable, Iterator

from raytrain.config.job import Job
from raytrain.data.corpus.partitions import assign_splits
from raytrain.data.corpus.prepare import partitions_of
from raytrain.data.io.reading import ReadReport
from raytrain.models import embeddings, hf, vocabulary
from raytrain.pipeline.data_warnings import about_leftovers
from raytrain.pipeline.stages.base import at_work, finish
from raytrain.runs.layout import new_draft
from raytrain.runs.writer import RunWriter
from raytrain.training.run_spec import RunSpec

_PIECES_SAMPLED = 64
_CHARACTERS_MEASURED = 2_000_000


class _Thinned:
    """Texts from all along a stream, at a stride that doubles whenever they are too many to measure."""

    def __init__(self) -> None:
        self.texts: list[str] = []
        self._count, self._stride, self._characters = 0, 1, 0

    def add(self, text: str) -> None:
        if self._count % self._stride == 0:
            self.texts.append(text)
            self._characters += len(text)
            if self._characters > _CHARACTERS_MEASURED and len(self.texts) > 1:
                self.texts, self._stride = self.texts[::2], 2 * self._stride
                self._characters = sum(map(len, self.texts))
        self._count += 1


def vocabulary_here(run_spec: RunSpec, run_writer: RunWriter, stopping: Callable[[], bool]) -> None:
    job, settings = run_spec.job, run_spec.job.vocabulary
    assert settings
    hf.quiet()
    source, between = run_spec.model.fetch(), at_work(run_writer, stopping, "learning", "the vocabulary")
    general, config = hf.load_tokenizer(source, job.model), hf.load_config(source, job.model)
    leftovers, trained_on, held_out = ReadReport(), _Thinned(), _Thinned()

    def texts() -> Iterator[str]:
        for number, (split, text) in enumerate(_sample(job, settings.megabytes * 1e6, leftovers)):
            if number % 1000 == 0:
                between()
            (trained_on if split == "train" else held_out).add(text)
            if split == "train":
                yield text

    if settings.kind == "extend":
        new = vocabulary.extend_tokenizer(general, settings.size, texts())
    else:
        new = vocabulary.train_tokenizer(general, settings.kind, settings.size, texts())
    between()
    for warning in about_leftovers(leftovers):
        run_writer.callback.warn(warning)
    if len(new) < (wanted := settings.size + len(general) * (settings.kind == "extend")):
        run_writer.callback.warn(f"The corpus gives only {len(new):,} of the {wanted:,} tokens that were asked for.")
    (origins, shared), draft = vocabulary.token_origins(general, new), new_draft()
    with (run_spec.run / draft).writing() as folder:
        if job.weights == "pretrained":
            embeddings.copy_with_rows(hf.weight_files(source, job.model), config.vocab_size, origins, folder)
        embeddings.fit_config(config, general, new)
        config.save_pretrained(folder)
        new.save_pretrained(folder)
    judged = held_out.texts or trained_on.texts
    report = {"overlap": shared / len(new), "held_out": bool(held_out.texts)}
    figures = {name: vocabulary.measure(each, judged) for name, each in (("general", general), ("new", new))}
    finish(run_writer, draft, vocabulary=report | figures)


def _sample(job: Job, characters: float, leftovers: ReadReport) -> Iterator[tuple[str, str]]:
    """Texts with their splits. Each corpus gives its weight's share, from the starts of pieces all over it."""
    total = sum(each.weight for each in job.data.corpora.values())
    for each, pieces in zip(job.data.corpora.values(), partitions_of(job.data).values(), strict=True):
        chosen = sorted(
            random.Random(0).sample(pieces, min(len(pieces), _PIECES_SAMPLED)), key=lambda piece: piece.size
        )
        left = characters * each.weight / total
        for number, piece in enumerate(chosen):
            until = left - left / (len(chosen) - number)  # what a small piece cannot give falls to the larger ones
            for split, text, _ in assign_splits(piece, job.data.split, len(pieces) == 1, leftovers):
                yield split, text
                if (left := left - len(text)) <= until:
                    break
        leftovers.refuse_bad_rows(each)
