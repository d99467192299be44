"""The `data` section of a job file."""

import codecs
from typing import Any, Literal, Self

from pydantic import (
    Field,
    NonNegativeInt,
    field_validator,
    model_validator,
)

from raytrain.config.section import Fraction, Paths, Section

Format = Literal["csv", "tsv", "jsonl", "json", "parquet", "text", "conll", "squad", "smart"]


class Split(Section):
    dev: Fraction = 0
    """Share of the training records to hold out as dev."""
    test: Fraction = 0
    """Share of the training records to hold out as test."""
    group: str | None = None
    """A column whose records stay on one side, such as a patient or a contract."""
    seed: NonNegativeInt = 0
    """Apart from `train.seed`, so that runs with different seeds share their test set."""

    @model_validator(mode="after")
    def _leaves_training_data(self) -> Self:
        if self.dev + self.test >= 1:
            raise ValueError("dev and test together must be less than 1, to leave something to train on")
        return self


class Collection(Section):
    """Passages and queries with ids. The data's own files are then judgements: a query, a passage and a grade."""

    corpus: Paths = Field(min_length=1)
    queries: Paths = Field(min_length=1)
    format: Format | None = None
    by_position: bool = False
    """Whether judgements count the queries from 1, rather than give their ids."""
    gains: dict[int, float] = {}
    """What a grade is worth, if not itself."""


class Reading(Section):
    """How the rows of a file are read. `evaluate` and `predict` take these keys too."""

    text: str | None = None
    """Column that holds the text."""
    text_pair: str | None = None
    """Column that holds the second text of a pair."""
    label: str | None = None
    """Column that holds the label, labels or tags."""
    target: str | None = None
    """Column that holds the number or the text to predict; `label` does the same."""
    choices: Paths = ()
    """Column that holds a list of choices, or one column for each."""
    domain: str | None = None
    """Column that holds the domain or the language."""
    collection: Collection | None = None
    format: Format | None = None
    """By default, taken from the file's extension."""
    encoding: str = "utf-8"
    """Any encoding that Python knows."""
    separator: str | None = Field(default=None, min_length=1, max_length=1)
    """By default, whichever of comma, semicolon, tab and bar gives the columns asked for."""
    quoting: bool | None = None
    """Whether double quotes enclose cells. By default yes in CSV, and in TSV only if the file shows it."""
    columns: tuple[str, ...] | None = None
    """Column names for a file with no header."""
    records: str | None = None
    """Key under which a JSON file keeps its records."""
    unit: Literal["line", "paragraph", "file"] | None = None
    """One record of plain text. By default a file inside a folder or glob, otherwise a line."""
    bad_rows: Literal["error", "skip"] = "error"
    """Whether a row that cannot be used stops the job, or is left out and counted."""

    @field_validator("separator", mode="before")
    @classmethod
    def _tab_by_name(cls, value: Any) -> Any:
        return "\t" if value in ("tab", "\\t") else value

    @field_validator("format", mode="before")
    @classmethod
    def _any_case(cls, value: Any) -> Any:
        return value.lower() if isinstance(value, str) else value

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, value: str) -> str:
        try:
            return codecs.lookup(value).name
        except LookupError:
            raise ValueError(f"{value!r} is not an encoding; try utf-8, latin-1, cp1252 or utf-16") from None

    def carried_over(self, same_kind: bool) -> dict[str, Any]:
        """The keys that hold for another file: column names and, if it has the same extension, the layout."""
        layout = {"format", "separator", "columns", "records", "unit"} if same_kind else set()
        return self.model_dump(include={"text", "text_pair", "label", "target", "choices", "domain"} | layout)


class Data(Reading):
    root: str | None = None
    """Prefix of the paths below: a folder, s3://, https:// or hf://."""
    train: Paths = ()
    """A file, a glob, a folder, or a list of them."""
    dev: Paths = ()
    """Scored during training, to choose the best model."""
    test: Paths = ()
    """Scored once, with the best model."""
    split: Split = Split()
    max_length: int | None = Field(default=None, ge=8)
    """Tokens in one example. By default 512, or the model's limit if that is lower."""

    @model_validator(mode="after")
    def _each_split_has_one_source(self) -> Self:
        for name in ("dev", "test"):
            if getattr(self, name) and getattr(self.split, name):
                raise ValueError(f"data.{name} and data.split.{name} are both set; keep one")
        return self
