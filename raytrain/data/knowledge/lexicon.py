"""A bilingual word list, and the word-by-word translation that it gives."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import regex

from raytrain.config.data import Data, ReadOptions
from raytrain.data.io.reading import PlainText, ReadReport, read_records
from raytrain.data.io.sources import find_sources
from raytrain.data.knowledge.base import Knowledge
from raytrain.data.records import Column, Record, as_text, fold
from raytrain.errors import InputError

MAX_PAIRS = 1_000_000
WORD = regex.compile(r"\w+|\S")
"""A word, or one mark of punctuation."""


@dataclass(frozen=True)
class _Pairs(PlainText):
    """Parses a table that has a column for each language."""

    languages: Sequence[str]

    def columns(self, reading: ReadOptions, labelled: bool) -> dict[str, Column]:
        return {language: Column("options.languages", (language,)) for language in self.languages}

    def parse(self, cells: Mapping[str, Any], labelled: bool) -> Record:
        first, second = (as_text(cells[language], f"word in {language}").strip() for language in self.languages)
        return Record(first, second)


@dataclass(frozen=True, eq=False)
class Lexicon(Knowledge):
    """Each pair has a word in each of `languages`. A word's first pair gives its translation."""

    FILE = "lexicon.json"

    languages: list[str]
    pairs: list[list[str]]

    @classmethod
    def read(cls, data: Data, languages: Sequence[str]) -> Self:
        """Read `data.dictionary`."""
        reading = ReadOptions(encoding=data.encoding)
        report = ReadReport()
        pairs = []
        for record, _ in read_records(find_sources(data.dictionary, data.root), _Pairs(languages), reading, report):
            pairs.append([record.text, record.pair or ""])
            if len(pairs) > MAX_PAIRS:
                raise InputError(f"data.dictionary has over {MAX_PAIRS:,} pairs of words, which is the limit.")
        report.refuse_bad_rows(reading, can_skip=False)
        if not pairs:
            raise InputError(f"data.dictionary has no words. It is a table with the columns {' and '.join(languages)}.")
        return cls(list(languages), pairs)

    def translate(self, text: str, language: str) -> str:
        """Replace each word of a text in this language. One that the list lacks stays as it is."""
        known = self._translations[language]
        return str(WORD.sub(lambda word: known.get(fold(word[0]), word[0]), text))

    @functools.cached_property
    def _translations(self) -> dict[str, dict[str, str]]:
        return {
            language: {fold(pair[side]): pair[1 - side] for pair in reversed(self.pairs)}
            for side, language in enumerate(self.languages)
        }
