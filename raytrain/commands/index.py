"""`raytrain index`: papers and the models that search them, made into one model folder."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from raytrain.commands.output import new_folder
from raytrain.config.overrides import Overrides, change
from raytrain.config.validation import validate
from raytrain.data.io.collection import MAX_PASSAGES
from raytrain.data.io.reading import ReadReport
from raytrain.data.io.whole_documents import Document, read_documents
from raytrain.data.keywords import check_language
from raytrain.data.records import Column
from raytrain.errors import InputError
from raytrain.inference.batching import embed
from raytrain.inference.files import read_options_from, split_overrides
from raytrain.inference.metadata import ModelMetadata
from raytrain.inference.saved_model import SavedModel
from raytrain.pipeline.data_warnings import reading_warnings
from raytrain.tasks import task_class
from raytrain.tasks.classification import Classification
from raytrain.tasks.core.library import FOLDER, RERANKER, Library, Passage, RankingOptions, document_key, write_library
from raytrain.tasks.core.parts import AssembledTask
from raytrain.tasks.core.windows import windows
from raytrain.tasks.question_answering import QuestionAnswering
from raytrain.tasks.regression import Regression
from raytrain.tasks.retrieval import Retrieval

PASSAGE_WORDS = 100
SHARED_WORDS = 25
_PASSAGES_AT_A_TIME = 512
_NO_AND_YES = (["0", "1"], ["label_0", "label_1"], ["false", "true"], ["no", "yes"], ["irrelevant", "relevant"])


@dataclass(frozen=True)
class Index:
    """Where an index was written, and how much it holds."""

    folder: str
    documents: int
    passages: int
    warnings: list[str]


def make_index(
    papers: str,
    retriever: str,
    reader: str | None,
    output: str,
    overrides: Overrides,
    note: Callable[[str], object] = str,
    reranker: str | None = None,
    keep: Sequence[str] = (),
) -> Index:
    """Cut papers into passages, embed those with the retriever, and write them to `output` with the models."""
    target = new_folder(output)
    retriever_model = _open("retriever", retriever, Retrieval)
    main = _open("reader", reader, QuestionAnswering) if reader else retriever_model
    reranker_model = _open_reranker(reranker) if reranker else None
    use, reading = split_overrides(overrides)
    metadata, options = _metadata(main, "search" if reader else "passage_search", use)
    if not reader:  # the passages must be embedded as the queries will be
        of_vectors = {"options.pooling": getattr(options, "pooling", None), "data.max_length": metadata.max_length}
        retriever_model = SavedModel.find(retriever, of_vectors)

    passages: list[Passage] = []
    owners: list[Document] = []
    keys: list[tuple[int, int]] = []
    documents = 0
    report = ReadReport()
    columns = [Column("--keep", (name,)) for name in ([keep] if isinstance(keep, str) else keep)]
    for document in read_documents([papers], read_options_from({}, reading), report, keep=columns):
        documents += 1
        own = list(_passages_of(document.citation, document.text))
        passages += own
        owners += [document] * len(own)
        keys += [(document_key(document.text), document_key(f"{document.title} {document.text}"))] * len(own)
        if len(passages) > MAX_PASSAGES:
            raise InputError(f"{papers} makes over {MAX_PASSAGES:,} passages, which is the limit.")
    if not passages:
        raise InputError(f"{papers} has no text.")

    module = retriever_model.module()
    vectors = []
    for start in range(0, len(passages), _PASSAGES_AT_A_TIME):
        note(f"Embedding passages: {start:,} of {len(passages):,}")
        texts = (each.text for each in passages[start : start + _PASSAGES_AT_A_TIME])
        vectors.append(embed(retriever_model.task, module, texts))
    with target.writing() as folder:
        write_library(
            folder, passages, np.concatenate(vectors), keys, [each.cells for each in owners], options.language
        )
        Library(folder, open_part=SavedModel.part_in).check(options)
        if reader:
            retriever_model.copy_to(folder / FOLDER)
        if reranker_model:
            reranker_model.copy_to(folder / RERANKER)
        main.copy_to(folder)
        metadata.write(folder)  # last, since it is what makes the folder a search
    return Index(str(target), documents, len(passages), reading_warnings(report))


def _open(role: str, name: str, kind: type | tuple[type, ...]) -> SavedModel:
    model = SavedModel.find(name)
    if not isinstance(model.task, kind) or isinstance(model.task, AssembledTask):
        raise InputError(f"The {role} {model.name} is a model for {model.metadata.task}.")
    return model


def _open_reranker(name: str) -> SavedModel:
    model = _open("reranker", name, (Regression, Classification))
    if isinstance(model.task, Classification) and [each.casefold() for each in model.outputs] not in _NO_AND_YES:
        raise InputError(f"The reranker {model.name} must give a pair one number, or one of the labels 0 and 1.")
    if model.provenance() and not model.metadata.reading.text_pair:
        raise InputError(f"The reranker {model.name} was not trained on pairs of texts.")
    return model


def _metadata(model: SavedModel, task: str, overrides: dict[str, Any]) -> tuple[ModelMetadata, RankingOptions]:
    if "task" in overrides:
        raise InputError("An index's task follows from whether it has a reader. Leave `task` out.")
    kept = model.metadata.model_dump(include={"options", "max_length", "onnx"})
    kept["options"]["ranking"] = "hybrid"
    change(kept, {key.removeprefix("data."): value for key, value in overrides.items()})
    metadata = validate(ModelMetadata, kept | {"task": task}, "Override")
    options = validate(task_class(task).Options, metadata.options, "Override", prefix="options.")
    assert isinstance(options, RankingOptions)
    check_language(options.language)
    return metadata, options


def _passages_of(source: str, text: str) -> Iterator[Passage]:
    words = list(re.finditer(r"\S{1,40}", text))
    for window in windows(len(words), PASSAGE_WORDS, SHARED_WORDS):
        start = words[window.start].start()
        end = words[window.end - 1].end()
        yield Passage(source, start, text[start:end])
