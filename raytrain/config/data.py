"""The `data` section of a job file."""

import codecs
from collections.abc import Callable, Iterator
from typing import Any, Literal, Self

from pydantic import (
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from raytrain.config.section import Fraction, Section, Strings
from raytrain.config.stage_kinds import MODEL_LABELLED

RULES = 2
"""The present value of `data.rules`."""

KNOWLEDGE_KEYS = ("dictionary", "graph", "descriptions")
"""The keys whose files only some tasks read, beside their records."""

_PATH_KEYS = ("train", "dev", "test", "terms", *KNOWLEDGE_KEYS)


class Split(Section):
    """The `data.split` section: how much of the training data to hold out, and how."""

    dev: Fraction = 0
    """Share of the training records to hold out as dev."""
    test: Fraction = 0
    """Share of the training records to hold out as test."""
    group: str | None = None
    """A column whose records stay on one side, such as a patient or a contract."""
    seed: NonNegativeInt = 0
    """This is separate from `train.seed`, so that runs with different seeds share their test set."""

    @model_validator(mode="after")
    def _leaves_training_data(self) -> Self:
        if self.dev + self.test >= 1:
            raise ValueError("dev and test together must be less than 1, to leave something to train on")
        return self


class Collection(Section):
    """Passages and queries with ids. The data's own files are then judgements: a query, a passage and a grade."""

    corpus: Strings = Field(min_length=1)
    queries: Strings = Field(min_length=1)
    format: str | None = None
    by_position: bool = False
    """Whether judgements count the queries from 1, rather than give their ids."""
    gains: dict[int, float] = {}
    """What a grade is worth, if not itself."""


class ReadOptions(Section):
    """How the rows of a file are read. `evaluate` and `predict` take these keys too."""

    text: str | None = None
    """Column that holds the text."""
    text_pair: str | None = None
    """Column that holds the second text of a pair."""
    label: str | None = None
    """Column that holds the label, labels or tags."""
    target: str | None = None
    """Column that holds the number or the text to predict; `label` does the same."""
    choices: Strings = ()
    """Column that holds a list of choices, or one column for each."""
    domain: str | None = None
    """Column that holds the domain or the language."""
    collection: Collection | None = None
    format: str | None = None
    """By default, taken from the file's extension. An annotation tool's export is known by its shape."""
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
    sheet: str | None = Field(default=None, coerce_numbers_to_str=True)
    """The sheet of a workbook to read. By default the one that has the columns asked for."""
    annotators: Literal["majority", "unanimous"] = "majority"
    """Whether a text on which annotators differ takes the majority's answer, or is left out and counted."""
    unit: Literal["line", "paragraph", "file"] | None = None
    """One record of plain text. By default a file inside a folder or glob, otherwise a line."""
    bad_rows: Literal["error", "skip"] = "error"
    """Whether a row that cannot be used stops the job, or is left out and counted."""
    labels: tuple[str, ...] = ()
    """The names of labels that a file gives as numbers from 0, or as places in a vector of 0s and 1s."""
    label_columns: Strings = ()
    """For `multi_label`, columns of 0 and 1 that are each named after a label."""
    rules: Literal[1, 2] | None = None
    """With 1, data is read, encoded and scored as in the first release. By default 2, unless a run began with 1."""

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
        """Return the keys that hold for another file: column names and, if it has the same extension, the layout."""
        layout = {"format", "separator", "quoting", "columns", "records", "unit"} if same_kind else set()
        names = {"text", "text_pair", "label", "target", "choices", "domain", "labels", "label_columns"}
        return self.model_dump(include=names | layout | {"annotators"})


class MixtureSource(ReadOptions):
    """One corpus of a mixture. It takes what it does not set from `data`."""

    weight: PositiveFloat
    """Its share of each batch, relative to the others' weights."""
    root: str | None = None
    train: Strings = Field(min_length=1)


class Data(ReadOptions):
    """The `data` section: which files a job reads, and how."""

    root: str | None = None
    """Prefix of the paths below: a folder, s3://, https:// or hf://."""
    train: Strings = ()
    """A file, a glob, a folder, or a list of them."""
    mix: dict[str, MixtureSource] = {}
    """Corpora by name, in place of `train`."""
    dev: Strings = ()
    """Scored during training, to choose the best model."""
    test: Strings = ()
    """Scored once, with the best model."""
    terms: Strings = ()
    """Phrases for masked LM to hide whole, one on each line."""
    dictionary: Strings = ()
    """The concepts that mentions are linked to, each with its ids and names."""
    graph: Strings = ()
    """Triples, or a model for `link_prediction`, which has the vectors of their entities too."""
    descriptions: Strings = ()
    """A text for each entity of a graph."""
    split: Split = Split()
    limit: PositiveInt | None = None
    """Train on a stratified sample of this many records. With one `split.seed`, a smaller one is part of a larger."""
    max_length: int | None = Field(default=None, ge=8)
    """Tokens in one example. By default 512, or the model's limit if that is lower."""

    @model_validator(mode="before")
    @classmethod
    def _mixture_sources_inherit(cls, value: Any) -> Any:
        if not (isinstance(value, dict) and isinstance(value.get("mix"), dict)):
            return value
        shared = {key: each for key, each in value.items() if key in ReadOptions.model_fields}
        mix = {name: shared | own if isinstance(own, dict) else own for name, own in value["mix"].items()}
        return value | {"mix": mix}

    @model_validator(mode="after")
    def _each_split_has_one_source(self) -> Self:
        for name in ("dev", "test"):
            if getattr(self, name) and getattr(self.split, name):
                raise ValueError(f"data.{name} and data.split.{name} are both set; keep one")
        if self.train and self.mix:
            raise ValueError("data.train and data.mix are both set; keep one")
        return self

    @property
    def corpora(self) -> dict[str, MixtureSource]:
        """The mixture, or `train` as a mixture of one."""
        if self.mix:
            return {name: each.model_copy(update={"root": each.root or self.root}) for name, each in self.mix.items()}
        reading = self.model_dump(include=set(ReadOptions.model_fields))
        return {"train": MixtureSource(weight=1, root=self.root, train=self.train, **reading)}

    def is_model_labelled(self, split: str) -> bool:
        """Return whether some of a split is the output of a label stage."""
        paths = self.train if getattr(self.split, split, 0) else getattr(self, split)
        return any(MODEL_LABELLED in path.split("/") for path in paths)

    def paths(self) -> Iterator[tuple[str, str]]:
        """Yield each path to a split, after its dotted key."""
        for name in _PATH_KEYS:
            yield from ((f"data.{name}", path) for path in getattr(self, name))
        for name, each in self.mix.items():
            yield from ((f"data.mix.{name}.train", path) for path in each.train)

    def with_paths(self, change: Callable[[str, str, str | None], str]) -> Self:
        """Return a copy in which `change(key, path, root)` replaces each of `paths`."""

        def changed(key: str, paths: Strings, root: str | None) -> Strings:
            return tuple(change(f"data.{key}", path, root or self.root) for path in paths)

        update: dict[str, Any] = {}
        for name in _PATH_KEYS:
            if paths := getattr(self, name):
                update[name] = changed(name, paths, None)
        if self.mix:
            update["mix"] = {
                name: each.model_copy(update={"train": changed(f"mix.{name}.train", each.train, each.root)})
                for name, each in self.mix.items()
            }
        return self.model_copy(update=update)
