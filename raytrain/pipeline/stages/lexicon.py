"""The lexicon stage, which finds a bilingual word list in texts of two languages, with no parallel text."""

import itertools
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import Field

from raytrain.config.data import ReadOptions
from raytrain.config.stage_kinds import StageSection
from raytrain.data.io.reading import PlainText, ReadReport, read_records
from raytrain.data.io.sources import STAGE_OUTPUT_SUFFIX, find_sources
from raytrain.data.languages import TwoLanguages, is_plain_text, language_columns, language_of
from raytrain.data.records import Column, Record
from raytrain.errors import InputError
from raytrain.pipeline.data_warnings import reading_warnings
from raytrain.pipeline.stages.base import Plan, Stage, StageContext, StageResult
from raytrain.wording import counted

MAX_CHARACTERS = 50_000_000
"""This much of each language is read."""
_FEWEST_WORDS = 10


class LexiconInduction(StageSection):
    """The `lexicon` section: the two languages, and how many words of each to translate."""

    output = "lexicon"
    job_keys = ("data",)

    languages: TwoLanguages = ("en", "de")
    words: int = Field(default=8000, ge=_FEWEST_WORDS, le=20_000)


@dataclass(frozen=True)
class _Sentences(PlainText):
    """Parses a text, with its language as its `extra`."""

    languages: Sequence[str]

    def default_format(self, suffix: str) -> str | None:
        return "text" if is_plain_text(suffix, self.languages) else super().default_format(suffix)

    def columns(self, reading: ReadOptions, labelled: bool) -> dict[str, Column]:
        return super().columns(reading, labelled) | language_columns(reading)

    def parse(self, cells: Mapping[str, Any], labelled: bool) -> Record:
        return Record(super().parse(cells, labelled).text, extra=language_of(cells, self.languages, labelled))


class LexiconStage(Stage[LexiconInduction]):
    """Works on the driver, and starts again if it is stopped."""

    Options = LexiconInduction

    def check(self) -> str:
        if self.job.data.mix:
            raise InputError("The lexicon stage reads data.train, which may be a list. Leave data.mix out.")
        report = ReadReport()
        list(itertools.islice(self._records(report), 200))
        report.refuse_bad_rows(self.job.data)
        return f"It will pair the words of {' and '.join(self.options.languages)} in data.train."

    def write_stand_in(self, plan: Plan, folder: Path) -> None:
        folder.mkdir(parents=True)
        self._write(folder, [(".", ".")])

    def run(self, context: StageContext) -> StageResult:
        from raytrain.data.knowledge.induction import Contexts, induce

        context.progress("counting words")
        sides = []
        for language, texts in self._texts(context).items():
            if not texts or len((contexts := Contexts(texts, self.options.words)).words) < _FEWEST_WORDS:
                raise InputError(f"data.train has too little text in {language} to find a word list in.")
            sides.append(contexts)
            context.progress()
        context.progress("pairing words")
        pairs = induce(sides[0], sides[1], context.progress)
        with context.writing_output() as folder:
            self._write(folder, pairs)
        return StageResult(f"{counted(len(pairs), 'pair')} of words")

    def _records(self, report: ReadReport) -> Iterator[Record]:
        data = self.job.data
        found = read_records(find_sources(data.train, data.root), _Sentences(self.options.languages), data, report)
        return (record for record, _ in found)

    def _texts(self, context: StageContext) -> dict[str, list[str]]:
        report = ReadReport()
        texts: dict[str, list[str]] = {language: [] for language in self.options.languages}
        room = dict.fromkeys(texts, MAX_CHARACTERS)
        for number, record in enumerate(self._records(report)):
            if number % 1000 == 0:
                context.progress()
            if room[record.extra] > 0:
                texts[record.extra].append(record.text)
                room[record.extra] -= len(record.text)
            elif max(room.values()) <= 0:
                break
        report.refuse_bad_rows(self.job.data)
        for warning in reading_warnings(report):
            context.warn(warning)
        return texts

    def _write(self, folder: Path, pairs: Iterable[tuple[str, str]]) -> None:
        rows = (dict(zip(self.options.languages, pair, strict=True)) for pair in pairs)
        lines = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
        (folder / f"words{STAGE_OUTPUT_SUFFIX}").write_text(lines, encoding="utf-8")
