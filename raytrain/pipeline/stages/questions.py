"""The questions stage, which turns documents into question-answer pairs in SQuAD's form."""

import dataclasses
import functools
import itertools
import json
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import Field, NonNegativeInt

from raytrain.config.stage_kinds import StageSection
from raytrain.data.executor import process_remaining
from raytrain.data.io.collection import MAX_PASSAGES
from raytrain.data.io.reading import ReadReport
from raytrain.data.io.sources import STAGE_SQUAD_SUFFIX
from raytrain.data.io.whole_documents import read_documents
from raytrain.errors import InputError
from raytrain.pipeline.data_warnings import reading_warnings
from raytrain.pipeline.executors import choose_executor
from raytrain.pipeline.stages.base import Plan, Stage, StageContext, StageResult
from raytrain.runs.layout import DRAFTS
from raytrain.storage import Location, locate
from raytrain.storage.cache import cached
from raytrain.storage.location import digest, parse_json
from raytrain.wording import counted

if TYPE_CHECKING:
    from raytrain.inference.saved_model import SavedModel
    from raytrain.questions.pairs import Pair
    from raytrain.questions.passages import Passage

DOUBTFUL = "doubtful.jsonl"

_PASSAGES_IN_A_BLOCK = 32
_BLOCKS_IN_A_FILE = 200
_FIRST_PASSAGES = 50


class Questions(StageSection):
    """The `questions` section: the models that write and check pairs, and how many to ask for."""

    output = "questions"
    model_keys = ("writer", "reader")
    job_keys = ("data",)
    may_be_bare = False

    reader: str
    """A model for `question_answering`, which marks answers and checks each pair."""
    writer: str | None = None
    """A model for `question_generation`. With none, only titles give questions."""
    titles: bool = True
    """Whether a title that is a question gives a pair."""
    per_passage: int = Field(default=2, ge=1, le=100)
    passage_words: int = Field(default=120, ge=20, le=2000)
    min_f1: float = Field(default=0.7, gt=0, le=1)
    """How closely the reader must find the answer again. A pair whose answer it finds in part is doubtful."""
    seed: NonNegativeInt = 0


class QuestionsStage(Stage[Questions]):
    """Writes pairs a block of passages at a time. Blocks are shared among workers and stored, so the stage resumes."""

    Options = Questions
    state = "labelling"

    def check(self) -> str:
        if self.job.data.mix:
            raise InputError("The questions stage reads data.train, which may be a list. Leave data.mix out.")
        if not (self.options.writer or self.options.titles):
            raise InputError("With no questions.writer and questions.titles: false, nothing would make a question.")
        self._open_models()
        self._first_passages()
        return "It will write questions for the documents in data.train."

    def write_stand_in(self, plan: Plan, folder: Path) -> None:
        from raytrain.questions.pairs import Pair

        passages = self._first_passages()
        pairs = [Pair(n, f"What is {n}?", *each.sentences[0], "writer", "kept") for n, each in enumerate(passages)]
        _write_squad(locate(folder), 0, _paragraphs(passages, pairs, "kept", 0))

    def run(self, context: StageContext) -> StageResult:
        context.progress("reading the documents")
        report = ReadReport()
        passages = []
        for passage in self._passages(report):
            context.progress()
            passages.append(passage)
            if len(passages) > MAX_PASSAGES:
                raise InputError(f"data.train makes over {MAX_PASSAGES:,} passages, which is the limit for one stage.")
        for warning in reading_warnings(report):
            context.warn(warning)
        blocks = [passages[n : n + _PASSAGES_IN_A_BLOCK] for n in range(0, len(passages), _PASSAGES_IN_A_BLOCK)]
        notes = self._write_blocks(blocks, context)
        counts = _collect(blocks, notes, context)
        if not counts["kept"]:
            raise InputError(
                f"The questions stage keeps no pair: {counts['doubtful']:,} are doubtful and {counts['dropped']:,} "
                "were dropped. Name a writer that was trained for question_generation, or lower questions.min_f1."
            )
        summary = f"{counted(counts['kept'], 'model-written pair')} from {counted(len(passages), 'passage')}"
        if counts["doubtful"]:
            summary += f"; to judge the doubtful ones, run `raytrain label {context.run_spec.run / DOUBTFUL}`"
        names = ("kept", "kept, from titles", "doubtful", "dropped")
        return StageResult(summary, report={name: counts[name] for name in names})

    def _write_blocks(self, blocks: "list[list[Passage]]", context: StageContext) -> Location:
        """Have every block's pairs stored, and return the folder that holds them."""
        storage = locate(self.job.storage)
        models = {
            role: cached(storage, "teachers", _key_of(model), model.copy_to)
            for role, model in self._open_models().items()
        }
        options = self.options.model_dump(exclude=set(Questions.model_keys))
        files = context.run_spec.data.files
        reading = self.job.data.model_dump(mode="json", exclude={"root", "train"})
        key = digest([options, reading, list(files.values()), [each.name.split("-")[0] for each in models.values()]])
        notes = context.run_spec.run / DRAFTS / key

        def remaining() -> "list[tuple[int, list[Passage]]]":
            return [(n, block) for n, block in enumerate(blocks) if parse_json((notes / f"{n}.json").read()) is None]

        make = functools.partial(_BlockWriter, models, self.options, notes)
        executor = choose_executor(self.job, runs_models=True)
        process_remaining(
            make,
            remaining,
            executor,
            lambda left: context.progress(f"{len(blocks) - left:,} of {len(blocks):,} blocks"),
        )
        return notes

    def _open_models(self) -> "dict[str, SavedModel]":
        from raytrain.inference.saved_model import SavedModel
        from raytrain.tasks.question_answering import QuestionAnswering
        from raytrain.tasks.question_generation import QuestionGeneration
        from raytrain.tasks.search import Search

        models = {}
        for role, name in self.options.names_in(Questions.model_keys):
            model = models[role] = SavedModel.find(name)
            kind, task = (QuestionAnswering, "answering") if role == "reader" else (QuestionGeneration, "generation")
            if not isinstance(model.task, kind) or isinstance(model.task, Search):
                raise InputError(f"questions.{role}: {name} is a model for {model.metadata.task}, not question_{task}.")
        return models

    def _passages(self, report: ReadReport) -> "Iterator[Passage]":
        from raytrain.questions.passages import passages_of

        data = self.job.data
        for document in read_documents(data.train, data, report, data.root):
            yield from passages_of(document, self.options.passage_words, self.options.titles)

    def _first_passages(self) -> "list[Passage]":
        passages = list(itertools.islice(self._passages(ReadReport()), _FIRST_PASSAGES))
        if not passages:
            raise InputError("data.train has no sentence of six words or more to ask about.")
        return passages


class _BlockWriter:
    """What each worker calls on a block. It gives False on a node that does not see the storage."""

    def __init__(self, models: dict[str, Location], options: Questions, notes: Location) -> None:
        from raytrain.inference.saved_model import SavedModel
        from raytrain.questions.pairs import PairWriter

        self._notes = notes
        self._write: PairWriter | None = None
        if models["reader"].files():
            opened = {role: SavedModel.open(model.fetch(), role) for role, model in models.items()}
            reader = _always_answering(opened["reader"])
            self._write = PairWriter(opened.get("writer"), reader, options.per_passage, options.min_f1, options.seed)

    def __call__(self, block: "tuple[int, list[Passage]]") -> bool:
        number, passages = block
        if self._write:
            (self._notes / f"{number}.json").write(json.dumps(self._write(passages)).encode())
        return self._write is not None


def _always_answering(reader: "SavedModel") -> "SavedModel":
    options = reader.task.options.model_copy(update={"unanswerable": False})
    return dataclasses.replace(reader, task=dataclasses.replace(reader.task, options=options))


def _key_of(model: "SavedModel") -> str:
    return digest([model.weights_digest(), model.config.to_json_string(), model.metadata.onnx, model.task.signature()])


def _collect(blocks: "list[list[Passage]]", notes: Location, context: StageContext) -> Counter[str]:
    """Write the output and the file of doubtful pairs from the stored blocks, and count the pairs."""
    from raytrain.questions.pairs import Pair

    run = context.run_spec.run
    counts: Counter[str] = Counter()
    doubtful = []
    for first in range(0, len(blocks), _BLOCKS_IN_A_FILE):
        paragraphs = []
        for number, passages in enumerate(blocks[first : first + _BLOCKS_IN_A_FILE], first):
            context.progress("collecting the pairs")
            pairs = [Pair(*each) for each in (notes / f"{number}.json").read_json()]
            counts.update(pair.verdict for pair in pairs)
            counts["kept, from titles"] += sum(pair.verdict == "kept" and pair.origin == "title" for pair in pairs)
            paragraphs += _paragraphs(passages, pairs, "kept", number)
            for paragraph in _paragraphs(passages, pairs, "doubtful", number):
                doubtful += [qa | {key: paragraph[key] for key in ("title", "context")} for qa in paragraph["qas"]]
        _write_squad(run / context.draft, first // _BLOCKS_IN_A_FILE, paragraphs)
    (run / DOUBTFUL).write("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in doubtful).encode())
    return counts


def _paragraphs(passages: "Sequence[Passage]", pairs: "list[Pair]", verdict: str, block: int) -> list[dict[str, Any]]:
    """Return SQuAD's paragraphs for a block's pairs that have this verdict. Each also has its article's title."""
    paragraphs: dict[int, dict[str, Any]] = {}
    for number, pair in enumerate(pairs):
        if pair.verdict == verdict:
            passage = passages[pair.passage]
            answer = {"text": passage.text[pair.start : pair.end], "answer_start": pair.start}
            qa = {"id": f"{block}-{number}", "question": pair.question, "answers": [answer], "origin": pair.origin}
            empty = {"title": passage.citation, "context": passage.text, "qas": []}
            paragraphs.setdefault(pair.passage, empty)["qas"].append(qa)
    return [paragraphs[number] for number in sorted(paragraphs)]


def _write_squad(folder: Location, part: int, paragraphs: list[dict[str, Any]]) -> None:
    articles = [
        {"title": title, "paragraphs": [{"context": each["context"], "qas": each["qas"]} for each in own]}
        for title, own in itertools.groupby(paragraphs, lambda paragraph: paragraph["title"])
    ]
    if articles:
        tree = {"version": "1.1", "note": "Model-labelled: no person has checked these pairs.", "data": articles}
        (folder / f"part-{part:05d}{STAGE_SQUAD_SUFFIX}").write(json.dumps(tree, ensure_ascii=False).encode())
