"""Texts in several languages, for a model that is told by a tag before its input which one to write."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any

from pydantic import AfterValidator, StringConstraints

from raytrain.config.data import ReadOptions
from raytrain.data.records import BadRow, Column, as_text

Language = Annotated[str, StringConstraints(pattern=r"^\w[\w-]{0,31}$", to_lower=True)]


def _differ(languages: tuple[str, str]) -> tuple[str, str]:
    if languages[0] == languages[1]:
        raise ValueError("name two different languages")
    return languages


TwoLanguages = Annotated[tuple[Language, Language], AfterValidator(_differ)]


def language_columns(reading: ReadOptions) -> dict[str, Column]:
    """Return the columns that `language_of` reads."""
    return {
        "language": Column.named("data.domain", reading.domain, "language", "lang", required=False),
        **{name: Column("data.domain", (name,), required=False) for name in ("file", "folder")},
    }


def language_of(cells: Mapping[str, Any], languages: Sequence[str], labelled: bool) -> str:
    """Return a row's language: from its column, or else from the name of its file (`train.de.gz`) or folder."""
    given, file, folder = (
        as_text(cells.get(role), role, required=False).strip().lower() for role in ("language", "file", "folder")
    )
    candidates = [given] if given else [*reversed(file.split(".")), folder]
    for name in candidates:
        if name in languages:
            return name
    if given or labelled:
        raise BadRow(f"neither a language column nor the name of the file or its folder says {' or '.join(languages)}")
    return languages[0]


def tag(language: str) -> str:
    """Return the text before an input that asks for this language."""
    return f"{language}:"


def is_plain_text(suffix: str, languages: Sequence[str]) -> bool:
    """Return whether a file's extension is a language, as in `train.de`."""
    return suffix.removeprefix(".") in languages
