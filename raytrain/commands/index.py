"""`raytrain index`: papers, a retriever and a reader, made into one model folder that answers questions."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from raytrain.config.overrides import Overrides, change
from raytrain.config.validation import validate
from raytrain.data.io.collection import MAX_PASSAGES
from raytrain.data.io.reading import ReadReport
from raytrain.data.io.whole_documents import read_documents
from raytrain.errors import InputError
from raytrain.inference.batching import embed
from raytrain.inference.files import read_options_from, split_overrides
from raytrain.inference.metadata import ModelMetadata
from raytrain.inference.saved_model import SavedModel
from raytrain.pipeline.data_warnings import reading_warnings
from raytrain.storage import locate
from raytrain.tasks.core.passage_index import FOLDER, Passage, write_passages
from raytrain.tasks.core.windows import windows
from raytrain.tasks.question_answering import QuestionAnswering
from raytrain.tasks.retrieval import Retrieval
from raytrain.tasks.search import SearchOptions

PASSAGE_WORDS = 100
SHARED_WORDS = 25
_PASSAGES_AT_A_TIME = 512


@dataclass(frozen=True)
class Index:
    """Where an index was written, and how much it holds."""

    folder: str
    documents: int
    passages: int
    warnings: list[str]


def make_index(
    papers: str, retriever: str, reader: str, output: str, overrides: Overrides, note: Callable[[str], object] = str
) -> Index:
    """Cut papers into passages, embed those with the retriever, and write them to `output` with both models."""
    target = locate(output)
    if target.files() or target.is_file():
        raise InputError(f"{target} is already there. Name a new folder.")
    retriever_model = SavedModel.find(retriever)
    reader_model = SavedModel.find(reader)
    for role, model, kind in (("retriever", retriever_model, Retrieval), ("reader", reader_model, QuestionAnswering)):
        if not isinstance(model.task, kind):
            raise InputError(f"The {role} {model.name} is a model for {model.metadata.task}.")
    use, reading = split_overrides(overrides)
    if "task" in use:
        raise InputError("An index is always for the task search. Leave `task` out.")
    kept = reader_model.metadata.model_dump(include={"options", "max_length", "onnx"})
    change(kept, {key.removeprefix("data."): value for key, value in use.items()})
    description = validate(ModelMetadata, kept | {"task": "search"}, "Override")
    validate(SearchOptions, description.options, "Override", prefix="options.")
    passages: list[Passage] = []
    documents = 0
    report = ReadReport()
    for document in read_documents([papers], read_options_from({}, reading), report):
        documents += 1
        passages += _passages_of(document.citation, document.text)
        if len(passages) > MAX_PASSAGES:
            raise InputError(f"{papers} makes over {MAX_PASSAGES:,} passages, which is the limit.")
    if not passages:
        raise InputError(f"{papers} has no text.")
    module = retriever_model.module()
    vectors = []
    for start in range(0, len(passages), _PASSAGES_AT_A_TIME):
        note(f"Embedding passages: {start:,} of {len(passages):,}")
        vectors.append(
            embed(retriever_model.task, module, (each.text for each in passages[start : start + _PASSAGES_AT_A_TIME]))
        )
    with target.writing() as folder:
        retriever_model.copy_to(folder / FOLDER)
        write_passages(folder, passages, np.concatenate(vectors))
        reader_model.copy_to(folder)
        description.write(folder)  # last, since it is what makes the folder a search
    return Index(str(target), documents, len(passages), reading_warnings(report))


def _passages_of(source: str, text: str) -> Iterator[Passage]:
    words = list(re.finditer(r"\S{1,40}", text))
    for window in windows(len(words), PASSAGE_WORDS, SHARED_WORDS):
        start = words[window.start].start()
        end = words[window.end - 1].end()
        yield Passage(source, start, text[start:end])
