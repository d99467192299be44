"""BioASQ's JSON: questions of four types, each with snippets from papers and with its answers."""

from collections.abc import Iterator, Sequence
from typing import Any

from raytrain.config.data import ReadOptions
from raytrain.data.io.formats.json_files import read_json
from raytrain.data.io.formats.registry import Format
from raytrain.data.io.sources import Source
from raytrain.data.records import Column, Row, TaskSchema, fold


def read_bioasq(source: Source, reading: ReadOptions, wanted: Sequence[Column], schema: TaskSchema) -> Iterator[Row]:
    """Yield the questions of the type that the task answers: factoid for a span, yes-no for a label, or else all."""
    names = {name for column in wanted for name in column.names}
    kind = "factoid" if "context" in names and "question" in names else None if "target" in names else "yesno"
    others = 0
    for row in read_json(source, reading, wanted, schema):
        if "body" not in row.cells:
            yield row
        elif kind and fold(str(row.cells.get("type"))) != kind:
            others += 1
        else:
            yield Row(row.where, {**row.cells, **_cells(row)})
    if others:
        yield Row(source.name, note=f"{others:,} questions were passed over, as their type is not {kind}")


def _cells(row: Row) -> dict[str, Any]:
    snippets = (each.get("text") for each in row.cells.get("snippets") or () if isinstance(each, dict))
    context = "\n".join(dict.fromkeys(text.strip() for text in snippets if isinstance(text, str)))
    cells = {"question": row.cells["body"], "text": row.cells["body"], "context": context}
    exact = row.cells.get("exact_answer")
    if isinstance(exact, list):  # since 2019 each answer is a list of its synonyms
        cells["answers"] = [name for each in exact for name in (each if isinstance(each, list) else [each])]
    elif isinstance(exact, str):
        cells |= {"answers": [exact], "label": exact.strip().lower()}
    return cells | ({"target": row.cells["ideal_answer"]} if "ideal_answer" in row.cells else {})


BIOASQ = Format("bioasq", read_bioasq)
