"""SQuAD's nested JSON: articles that have paragraphs, and paragraphs that have questions."""

import re
from collections.abc import Iterator, Sequence

from raytrain.config.data import ReadOptions
from raytrain.data.io.formats.json_files import read_json
from raytrain.data.io.formats.registry import Format
from raytrain.data.io.sources import Source
from raytrain.data.records import Column, Row, TaskSchema, fold


def read_squad(source: Source, reading: ReadOptions, wanted: Sequence[Column], schema: TaskSchema) -> Iterator[Row]:
    """Yield a row for each question, with the cells of its paragraph and its article. Flat records pass as they are."""
    for row in read_json(source, reading, wanted, schema):
        yield from _flatten(row, ["paragraphs", "qas"])


def _flatten(row: Row, levels: list[str]) -> Iterator[Row]:
    key = next((key for key in row.cells if fold(key) in levels), None)
    if key is None or not isinstance(row.cells[key], list):
        yield row
        return
    shared = {name: value for name, value in row.cells.items() if name != key}
    deeper = levels[levels.index(fold(key)) + 1 :]
    for number, item in enumerate(row.cells[key], 1):
        where = f"{row.where}.{number}"
        if not isinstance(item, dict):
            yield Row(where, problem="expected an object with named values")
            continue
        if isinstance(item.get("id"), str) and re.fullmatch(r"[\w.-]{1,64}", item["id"]):
            where += f" (id {item['id']})"
        yield from _flatten(Row(where, shared | item), deeper)


SQUAD = Format("squad", read_squad)
