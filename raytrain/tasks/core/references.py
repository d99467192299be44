"""A record's references: one target, or a list of them, which a CSV file can hold only as text."""

import json
import re
from typing import Any, Literal

from raytrain.data.cells import parse_cell
from raytrain.data.records import BadRow, as_text

Lists = Literal["references", "text"] | None
"""What a text that spells a list of texts is. With None it is references, unless it is also valid JSON."""

READ_AS_REFERENCES = "the target spells a list, and was read as several references"

_LIST_OF_TEXTS = re.compile(r"""\s*+(?:array\()?\[\s*+(?:['"\]]|u['"]|np\.str_\()""")


def unpacked(cell: Any, lists: Lists, rules: int) -> Any:
    """Return the list of texts that a cell spells, if it is to be read as one, and otherwise the cell itself."""
    if rules == 1 or lists == "text" or not isinstance(cell, str) or not _LIST_OF_TEXTS.match(cell):
        return cell
    found = parse_cell(cell)
    if not isinstance(found, list) or not all(isinstance(each, str | None) for each in found):
        return cell
    return found if lists == "references" or not _is_json(cell) else cell


def references_in(cell: Any) -> list[str]:
    """Return the references in a cell that holds a text or a list of texts."""
    texts = [as_text(each, "target", required=False) for each in (cell if isinstance(cell, list) else [cell])]
    references = [text.rstrip() for text in texts if text.strip()]
    if not references:
        raise BadRow("the target is empty")
    return references


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except ValueError:
        return False
    return True
