"""The topics stage, which finds what a collection of documents is about."""

import itertools
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

import numpy as np
from pydantic import BeforeValidator, Field, NonNegativeInt, model_validator

from raytrain.config.section import Strings
from raytrain.config.stage_kinds import StageSection
from raytrain.data.io.reading import ReadReport
from raytrain.data.io.sources import STAGE_OUTPUT_SUFFIX
from raytrain.data.io.whole_documents import Document, read_documents
from raytrain.data.records import Column, fold
from raytrain.errors import InputError
from raytrain.pipeline.data_warnings import reading_warnings
from raytrain.pipeline.stages.base import Plan, Stage, StageContext, StageResult
from raytrain.runs.layout import TOPICS
from raytrain.wording import counted

if TYPE_CHECKING:
    from raytrain.topics.fitting import BagsOfWords, Topics

MAX_DOCUMENTS = 200_000
MAX_CHARACTERS = 200_000_000
DOCUMENTS = f"documents{STAGE_OUTPUT_SUFFIX}"

_FEWEST_DOCUMENTS = 20
_EXAMPLES = 3
_EXAMPLE_CHARACTERS = 240
_OWN_COLUMNS = ("text", "source", "topic", "shares")
_COUNTS = (5, 10, 20)


def _as_a_list(value: Any) -> Any:
    return [value] if isinstance(value, int) else value


class TopicDiscovery(StageSection):
    """The `topics` section: which topic model to fit to the job's documents."""

    output = "topics"
    job_keys = ("data",)

    method: Literal["lda", "hdp"] = "lda"
    count: Annotated[tuple[Annotated[int, Field(ge=2, le=500)], ...], BeforeValidator(_as_a_list)] = Field(
        default=_COUNTS, min_length=1, max_length=20
    )
    """LDA's number of topics. Of several, the one with the most coherent topics is kept."""
    iterations: int = Field(default=500, ge=1, le=100_000)
    language: str = "english"
    stop_words: Strings = ()
    keep: Strings = ()
    """Columns to copy to the output."""
    seed: NonNegativeInt = 0

    @model_validator(mode="after")
    def _hdp_counts_for_itself(self) -> Self:
        if self.method == "hdp" and self.count != _COUNTS:
            raise ValueError("hdp infers the number of topics; leave count out")
        return self


class TopicsStage(Stage[TopicDiscovery]):
    """Writes each document with its topics' shares. It works on the driver, and starts again if it is stopped."""

    Options = TopicDiscovery

    def check(self) -> str:
        from raytrain.data.keywords import check_language
        from raytrain.topics.fitting import import_tomotopy

        import_tomotopy()
        check_language(self.options.language)
        if self.job.data.mix:
            raise InputError("The topics stage reads data.train, which may be a list. Leave data.mix out.")
        if len(list(itertools.islice(self._documents(ReadReport()), _FEWEST_DOCUMENTS))) < _FEWEST_DOCUMENTS:
            raise InputError(
                f"Topics need at least {_FEWEST_DOCUMENTS} distinct documents. A text file counts as one, unless "
                "data.unit is line or paragraph."
            )
        return "It will find the topics of the documents in data.train."

    def write_stand_in(self, plan: Plan, folder: Path) -> None:
        documents = itertools.islice(self._documents(ReadReport()), 200)
        folder.mkdir(parents=True)
        _write_documents(folder, ((each, np.eye(2)[number % 2]) for number, each in enumerate(documents)))

    def run(self, context: StageContext) -> StageResult:
        from raytrain.topics.fitting import BagsOfWords

        options = self.options
        documents = self._read_all(context)
        bags = BagsOfWords.of([each.text for each in documents], options.language, options.stop_words, context.progress)
        if len(bags.words) < 2:
            raise InputError("The documents share too few words to have topics.")
        if empty := sum(not words for words in bags.documents):
            context.warn(f"{counted(empty, 'document')} had only words that are too rare or too common for a topic.")
        topics, tried = self._most_coherent(bags, context)
        found: dict[str, Any] = self._described(topics, bags, documents) | {"tried": tried}
        (context.run_spec.run / TOPICS).write_json(found)
        with context.writing_output() as folder:
            _write_documents(folder, zip(documents, topics.document_shares, strict=True))
        report = {f"{each['topic']}: {' '.join(each['words'][:7])}": each["documents"] for each in found["topics"]}
        report |= {key: found[key] for key in ("coherence", "mutual_information", "coverage") if key in found}
        summary = f"{counted(len(found['topics']), 'topic')} in {counted(len(documents), 'distinct document')}"
        return StageResult(summary, report=report)

    def _documents(self, report: ReadReport) -> Iterator[Document]:
        data = self.job.data
        keep = [Column("topics.keep", (name,)) for name in self.options.keep]
        keep += [Column("data.label", (data.label,))] if data.label else []
        return read_documents(data.train, data, report, data.root, keep)

    def _read_all(self, context: StageContext) -> list[Document]:
        report = ReadReport()
        documents = []
        characters = 0
        for document in self._documents(report):
            context.progress("reading the documents")
            documents.append(document)
            characters += len(document.text)
            if len(documents) > MAX_DOCUMENTS or characters > MAX_CHARACTERS:
                raise InputError(
                    f"The topics stage takes up to {MAX_DOCUMENTS:,} documents, with {MAX_CHARACTERS:,} characters in "
                    "all. Give it a sample."
                )
        for warning in reading_warnings(report):
            context.warn(warning)
        return documents

    def _most_coherent(self, bags: "BagsOfWords", context: StageContext) -> "tuple[Topics, list[list[float]]]":
        """Return the best fit, and the number of topics and the mean coherence of each."""
        from raytrain.topics import fitting, measures

        options = self.options
        fits = []
        for count in options.count if options.method == "lda" else [None]:

            def progress(done: int, what: str = f"{count} topics" if count else "HDP") -> None:
                context.progress(f"{what}: iteration {done:,} of {options.iterations:,}")

            topics = fitting.fit(bags, count, options.iterations, options.seed, progress)
            fits.append((topics, float(np.mean(measures.coherences(topics, bags.counts())))))
        best, _ = max(fits, key=lambda fit: fit[1])
        return best, [[len(topics.word_shares), coherence] for topics, coherence in fits]

    def _described(self, topics: "Topics", bags: "BagsOfWords", documents: Sequence[Document]) -> dict[str, Any]:
        """Return the content of `topics.json`. Topics are numbered from 1."""
        from raytrain.topics import measures

        shares = topics.document_shares
        main = np.where(shares.any(axis=1), shares.argmax(axis=1), -1)
        counts = bags.counts()
        coherences = measures.coherences(topics, counts)
        label = self.job.data.label
        compared = measures.against_labels(topics, counts, [each.cells[label] for each in documents]) if label else {}
        nearest = compared.pop("nearest", None)
        listed = []
        for topic, words in enumerate(measures.top_words(topics)):
            typical = [each for each in np.argsort(-shares[:, topic], kind="stable")[:_EXAMPLES] if main[each] == topic]
            examples = [" ".join(documents[each].text.split())[:_EXAMPLE_CHARACTERS] for each in typical]
            entry = {"topic": topic + 1, "words": [bags.words[word] for word in words], "examples": examples}
            entry |= {"documents": int((main == topic).sum()), "coherence": coherences[topic]}
            listed.append(entry | dict(zip(("label", "similarity"), nearest[topic] if nearest else (), strict=False)))
        return {"format_version": 1, "topics": listed, "coherence": float(np.mean(coherences))} | compared


def _write_documents(folder: Path, documents: Iterator[tuple[Document, np.ndarray]]) -> None:
    with (folder / DOCUMENTS).open("w", encoding="utf-8") as file:
        for document, shares in documents:
            kept = {
                f"input_{name}" if fold(name) in _OWN_COLUMNS else name: cell for name, cell in document.cells.items()
            }
            row: dict[str, Any] = {"text": document.text, "source": document.citation, **kept}
            row |= {
                "topic": int(shares.argmax()) + 1 if shares.any() else 0,
                "shares": shares.astype(float).round(4).tolist(),
            }
            print(json.dumps(row, ensure_ascii=False), file=file)
