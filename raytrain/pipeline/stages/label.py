"""The label stage, in which an instruction model labels a pool of texts for a small model to learn from."""

import itertools
import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import BeforeValidator, Field, JsonValue, PositiveFloat, field_validator, model_validator

from raytrain.config.section import Section
from raytrain.config.stage_kinds import MODEL_LABELLED, StageSection
from raytrain.data.io.reading import PlainText, ReadReport, read_records
from raytrain.data.io.sources import STAGE_OUTPUT_SUFFIX, find_sources
from raytrain.data.records import fold
from raytrain.errors import InputError
from raytrain.pipeline.data_warnings import reading_warnings
from raytrain.pipeline.stages.base import Plan, Stage, StageContext, StageResult
from raytrain.prompting.answerers import Answerer, LocalModel, RemoteModel
from raytrain.prompting.prompts import ClassPrompt, EntityPrompt, Prompt, Refused, Unusable
from raytrain.runs.layout import DRAFTS
from raytrain.storage import Location
from raytrain.storage.location import digest, parse_json
from raytrain.wording import counted

MAX_TEXTS = 1_000_000
_BLOCK = 64
_ONLY_THE_PACE = ("label.requests_at_once", "label.requests_per_minute", "label.url")

Note = dict[str, Any]
"""What came of one text: the cells of its row, or the `problem` with its answer."""


def _as_a_mapping(value: Any) -> Any:
    return dict.fromkeys(map(str, value), "") if isinstance(value, list | tuple) else value


class Example(Section):
    """A text with the answer that the model should give for it."""

    text: str
    answer: str


class Labelling(StageSection):
    """The `label` section: which instruction model labels the job's texts, and with what."""

    output = MODEL_LABELLED
    model_keys = ("model",)
    job_keys = ("data",)
    may_be_bare = False

    model: str | None = None
    url: str | None = None
    served_model: str | None = None
    """What the server at `url` calls the model."""
    kind: Literal["classification", "ner"] = "classification"
    labels: Annotated[dict[str, str], BeforeValidator(_as_a_mapping)] = Field(min_length=1, max_length=1000)
    instruction: str = ""
    shots: tuple[Example, ...] = Field(default=(), max_length=100)
    max_new_tokens: int = Field(default=128, ge=1, le=32_768)
    requests_at_once: int = Field(default=8, ge=1, le=256)
    requests_per_minute: PositiveFloat | None = None
    request: dict[str, JsonValue] = Field(default_factory=dict)
    """More keys for the body of each request. One that is null is left out."""

    @field_validator("url")
    @classmethod
    def _holds_no_secret(cls, url: str | None) -> str | None:
        parts = urlsplit(url or "http://a")
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.username or parts.query:
            raise ValueError("expected an address such as https://host/v1, with no password and no query")
        return url

    @model_validator(mode="after")
    def _keys_agree(self) -> Self:
        if bool(self.model) == bool(self.url) or bool(self.url) != bool(self.served_model):
            raise ValueError("set either model, or url with served_model")
        if len(set(map(fold, self.labels)) - {""}) < len(self.labels):
            raise ValueError("labels: each must have a name, which differs from the others in more than letter case")
        if self.kind == "ner" and any(":" in label for label in self.labels):
            raise ValueError("labels: a type of entity cannot have a colon")
        return self

    def prompt(self) -> Prompt:
        kind = ClassPrompt if self.kind == "classification" else EntityPrompt
        return kind(self.labels, self.instruction, [(shot.text, shot.answer) for shot in self.shots])


class LabelStage(Stage[Labelling]):
    """Works on the driver. Answers are stored a block at a time, and when it is stopped, so the stage resumes."""

    Options = Labelling
    state = "labelling"

    def check(self) -> str:
        """Nothing is sent to a URL until the stage runs."""
        options = self.options
        if self.job.data.mix:
            raise InputError("The label stage reads data.train, which may be a list. Leave data.mix out.")
        prompt = options.prompt()
        for number, shot in enumerate(options.shots):
            try:
                prompt.cells(shot.text, shot.answer)
            except Unusable as reason:
                raise InputError(f"label.shots.{number}: its answer would be refused, since {reason}.") from None
        self._answerer(prompt)
        texts = counted(len(self._texts(ReadReport())), "distinct text")
        return f"It will send {texts} to {options.url}." if options.url else f"It will label {texts}."

    def fingerprint_keys(self) -> dict[str, Any]:
        keys = {key: value for key, value in super().fingerprint_keys().items() if key not in _ONLY_THE_PACE}
        return keys | {"data.limit": self.job.data.limit}

    def write_stand_in(self, plan: Plan, folder: Path) -> None:
        folder.mkdir(parents=True)
        texts = self._texts(ReadReport())
        rows = []
        for number, label in zip(range(max(len(texts), 200)), itertools.cycle(self.options.labels), strict=False):
            text = texts[number % len(texts)] + (f" {number}" if number >= len(texts) else "")
            entities = [{"start": len(text) - len(text.lstrip()), "end": len(text.rstrip()), "label": label}]
            rows.append({"text": text} | ({"entities": entities} if self.options.kind == "ner" else {"label": label}))
        self._write(folder, rows[: max(200, len(self.options.labels))])

    def run(self, context: StageContext) -> StageResult:
        context.progress("reading the texts")
        report = ReadReport()
        texts = self._texts(report)
        for warning in reading_warnings(report):
            context.warn(warning)
        prompt = self.options.prompt()
        answerer = self._answerer(prompt)
        notes: list[Note] = []
        for start in range(0, len(texts), _BLOCK):
            block = texts[start : start + _BLOCK]
            file = context.run_spec.run / DRAFTS / "answers" / f"{digest(block)}.json"
            context.progress(f"{start:,} of {len(texts):,} texts")
            notes += _notes_for(block, prompt, answerer, file, context.progress)
            if not start and all("problem" in note for note in notes):
                file.delete()
                raise InputError(
                    f"None of the first {len(notes)} answers can be used: {notes[0]['problem']}. Try another "
                    "label.instruction, some label.shots, a larger label.max_new_tokens, or another model."
                )
        rows = [{"text": text} | note for text, note in zip(texts, notes, strict=True) if "problem" not in note]
        with context.writing_output() as folder:
            self._write(folder, rows)
        counts = sum(map(prompt.counted, rows), Counter())
        if unused := [label for label in self.options.labels if not counts[label]]:
            context.warn(f"The model never gave {counted(len(unused), 'label')}, such as {unused[0]!r}.")
        if len(rows) < 0.9 * len(texts):
            context.warn(f"{len(texts) - len(rows):,} of the {len(texts):,} texts were left out. The result says why.")
        problems = Counter(f"left out, since {note['problem']}" for note in notes if "problem" in note)
        summary = f"{len(rows):,} of {counted(len(texts), 'text')} are model-labelled"
        return StageResult(summary, report={label: counts[label] for label in self.options.labels} | problems)

    def _answerer(self, prompt: Prompt) -> Answerer:
        options = self.options
        if options.model:
            return LocalModel(options.model, options.max_new_tokens, prompt.choices)
        keys = {"model": options.served_model, "temperature": 0, "max_tokens": options.max_new_tokens}
        body = {key: value for key, value in (keys | options.request).items() if value is not None}
        return RemoteModel(str(options.url), body, options.requests_at_once, options.requests_per_minute)

    def _texts(self, report: ReadReport) -> list[str]:
        """Return the distinct texts. A `data.limit` takes the same ones from any order of the rows."""
        data = self.job.data
        texts: dict[str, None] = {}
        for record, _ in read_records(find_sources(data.train, data.root), PlainText(), data, report, labelled=False):
            if record.text.strip():
                texts[record.text] = None
            if len(texts) > MAX_TEXTS:
                raise InputError(f"data.train has over {MAX_TEXTS:,} texts, which is the limit for one label stage.")
        report.refuse_bad_rows(data)
        if not texts:
            raise InputError("data.train has no text to label.")
        return sorted(texts, key=digest)[: data.limit]

    def _write(self, folder: Path, rows: Iterable[dict[str, Any]]) -> None:
        mark = {"model_labelled": True, "labelled_by": self.options.served_model or Path(str(self.options.model)).name}
        lines = (json.dumps(row | mark, ensure_ascii=False) + "\n" for row in rows)
        with (folder / f"texts{STAGE_OUTPUT_SUFFIX}").open("w", encoding="utf-8") as file:
            file.writelines(lines)


def _notes_for(
    texts: list[str], prompt: Prompt, answerer: Answerer, file: Location, progress: Callable[[], None]
) -> Iterator[Note]:
    """Ask about the texts of a block that its file has no answer for. A refusal is not stored."""
    refusals = {}
    notes: list[Note | None] = parse_json(file.read()) or [None] * len(texts)
    left = [number for number, note in enumerate(notes) if note is None]
    if left:
        try:
            for place, answer in answerer.answers([prompt.messages(texts[number]) for number in left], progress):
                if isinstance(answer, Refused):
                    refusals[left[place]] = reason = str(answer)
                    if len(refusals) > _BLOCK // 2:
                        raise InputError(
                            f"For most of a block of texts, {reason}. Look at the server's limits and at "
                            "label.request. The same command goes on from here."
                        )
                else:
                    notes[left[place]] = _note(prompt, texts[left[place]], answer)
        finally:
            file.write_json(notes)
    return (note or {"problem": refusals[number]} for number, note in enumerate(notes))


def _note(prompt: Prompt, text: str, answer: str | Unusable) -> Note:
    try:
        if isinstance(answer, Unusable):
            raise answer
        return prompt.cells(text, answer)
    except Unusable as reason:
        return {"problem": str(reason)}
