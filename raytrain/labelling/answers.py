"""A project's answers. Each annotator has files of their own, which are replaced whole and durably at each answer.

So a kill leaves no half of a line, two servers can share a project, and the files can be trained on at any moment.
"""

import itertools
import json
import re
import unicodedata
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from raytrain.data.io.formats.label_page import ITEM
from raytrain.errors import InputError, StorageError
from raytrain.labelling.project import ANSWER, Item, Kind, Project, Value
from raytrain.storage.location import FileVersion, digest
from raytrain.storage.retries import in_parallel

GIVEN = "train/given.jsonl"
"""In a review, this file has every record as it was. An expert's answer overrules it."""

_ANSWERS_IN_A_FILE = 200
_LONGEST_NAME = 60
_FILE = re.compile(r"[0-9a-f]{12}-\d{5}\.jsonl")


@dataclass(frozen=True)
class Answer:
    """What one annotator said of one item."""

    item: int
    annotator: str
    value: Value
    """This is None if the item was skipped."""
    time: str


class AnswerLog:
    """The answers in a project's folder. The caller holds a lock around its methods."""

    def __init__(self, project: Project) -> None:
        self._project = project
        self._files: dict[str, list[Answer]] = {}
        self._versions: dict[str, FileVersion | None] = {}

    def all(self) -> list[Answer]:
        """Return the answers as they were last read, oldest first."""
        return sorted((each for own in self._files.values() for each in own), key=lambda answer: answer.time)

    def refresh(self) -> None:
        """Read the files that are new or have changed."""
        folder = self._project.folder
        found = {
            f"{split}/{name}": version
            for split in ("train", "test")
            for name, version in (folder / split).versions().items()
            if _FILE.fullmatch(name)
        }
        changed = [name for name, version in found.items() if self._versions.get(name) != version]
        read = dict(zip(changed, in_parallel(self._read, changed, threads=1 if folder.path else 16), strict=True))
        self._files = {name: read[name] if name in read else self._files[name] for name in found}
        self._versions = dict(found)

    def put(self, item: int, annotator: str, value: Value) -> None:
        """Store an answer in place of any that the annotator gave before. It is durable when this returns."""
        answer = Answer(item, annotator, value, datetime.now(UTC).isoformat(timespec="microseconds"))
        prefix = f"{self._project.split_of(item)}/{digest(annotator)[:12]}-"
        name = self._file_with(item, annotator)
        if name is None:
            name = max((name for name in self._files if name.startswith(prefix)), default=f"{prefix}00001.jsonl")
            if len(self._files.get(name, ())) >= _ANSWERS_IN_A_FILE:
                name = f"{prefix}{int(name.removeprefix(prefix)[:5]) + 1:05d}.jsonl"
        self._write(name, [*(each for each in self._read(name) if each.item != item), answer])

    def remove(self, item: int, annotator: str) -> None:
        if name := self._file_with(item, annotator):
            self._write(name, [each for each in self._read(name) if each.item != item])

    def _file_with(self, item: int, annotator: str) -> str | None:
        for name, answers in self._files.items():
            if answers and answers[0].annotator == annotator and any(each.item == item for each in answers):
                return name
        return None

    def _read(self, name: str) -> list[Answer]:
        file = self._project.folder / name
        try:
            return [_parse(json.loads(line), self._project) for line in (file.read() or b"").splitlines()]
        except (ValueError, KeyError, TypeError, IndexError):
            raise StorageError(f"{file} is damaged. Mend or move it, since a new answer would overwrite it.") from None

    def _write(self, name: str, answers: list[Answer]) -> None:
        project = self._project
        lines = (
            line_for(project.settings.task, project.items[each.item], each, project.settings.is_review)
            for each in answers
        )
        if answers:
            (project.folder / name).write("".join(lines).encode())
        else:
            (project.folder / name).delete()
        self._files[name] = answers
        self._versions[name] = None


def line_for(task: Kind, item: Item, answer: Answer, is_review: bool = False) -> str:
    """Return the line that stores an answer, under the names by which a job for this task reads its columns."""
    value = answer.value
    status = "reviewed" if is_review else "done"
    cells: dict[str, Any] = {"text": item.text} if item.pair is None else {"text": item.text, "text_pair": item.pair}
    if value is None:
        status = "skipped"
    if task == "question_answering":
        spans = value or item.given
        answers = [{"text": (item.pair or "")[start:end], "answer_start": start} for start, end, _ in spans]
        cells = {"question": item.text, "context": item.pair, "answers": answers}
        status = "rejected" if value == [] else status
    elif value is not None and task in ("ner", "spans"):
        cells["entities"] = [{"start": a, "end": b, "label": label, "text": item.text[a:b]} for a, b, label in value]
    elif value is not None:
        cells["label" if task == "classification" else "labels"] = value
    line = cells | {"annotator": answer.annotator, "status": status, "time": answer.time, ITEM: answer.item}
    text = json.dumps(line | item.cells, ensure_ascii=False)
    return text.encode(errors="backslashreplace").decode() + "\n"  # a kept cell may hold half a surrogate pair


def _parse(line: dict[str, Any], project: Project) -> Answer:
    value: Value
    if line["status"] == "skipped":
        value = None
    elif line["status"] == "rejected":
        value = []
    elif project.settings.task == "question_answering":
        value = [[each["answer_start"], each["answer_start"] + len(each["text"]), ANSWER] for each in line["answers"]]
    elif project.settings.has_spans:
        value = [[each["start"], each["end"], each["label"]] for each in line["entities"]]
    else:
        value = line["label" if project.settings.task == "classification" else "labels"]
    return Answer(range(len(project.items))[line[ITEM]], line["annotator"], value, line["time"])


def checked_name(annotator: str) -> str:
    """Return the form of a name that does not depend on its letter case or spacing."""
    name = " ".join(unicodedata.normalize("NFC", annotator).lower().split())
    if not (0 < len(name) <= _LONGEST_NAME and name.isprintable()):
        raise InputError(f"Give a name of 1 to {_LONGEST_NAME} characters.")
    return name


def checked_value(value: Any, item: int, project: Project) -> Value:
    """Return an answer from the page in its stored form, or refuse one that a job could not train on."""
    settings = project.settings
    if settings.has_spans:
        return _checked_spans(value, project.marked_text(item), project)
    labels = [value] if settings.task == "classification" else value
    if not isinstance(labels, list) or any(label not in settings.labels for label in labels):
        raise InputError("The answer is not made of this project's labels.")
    return value if settings.task == "classification" else sorted(set(labels))


def _checked_spans(value: Any, text: str, project: Project) -> Value:
    settings = project.settings
    if not isinstance(value, list):
        raise InputError("The answer is a list of spans.")
    spans = set()
    for span in value:
        match span:
            case [int(start), int(end), str(label)] if 0 <= start < end <= len(text) and label in settings.labels:
                part = text[start:end]
                if not part.strip():
                    raise InputError("A span has nothing but spaces.")
                spans.add((end - len(part.lstrip()), start + len(part.rstrip()), label))
            case _:
                raise InputError("A span is a start, an end and one of this project's labels, within the text.")
    ordered = sorted(spans)
    if settings.task == "question_answering" and len(ordered) > 1:
        raise InputError("A question has one answer.")
    if settings.task != "spans" and any(first[1] > second[0] for first, second in itertools.pairwise(ordered)):
        raise InputError("Two entities overlap. A project allows that only with --task spans.")
    return [list(span) for span in ordered]
