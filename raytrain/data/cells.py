"""Lists and mappings inside a cell of text, as JSON, Python, NumPy, pandas and `datasets` write them to CSV."""

import re
from typing import Any

from raytrain.data.records import BadRow

MAX_LIST_CHARACTERS = 5_000_000
_MAX_DEPTH = 16

_OPENING = re.compile(r"\s*+(?:[\[{]|(?:array|list|set)\(|\((?=.*,[ )]))", re.DOTALL)
_TOKEN = re.compile(
    r"""\s*+(?:
        (?P<text>u?(?:'(?:[^'\\]++|\\.)*+'|"(?:[^"\\]++|\\.)*+"))
        | (?P<number>[-+]?(?:\d++\.?+\d*+|\.\d++)(?:[eE][-+]?\d++)?)
        | (?P<call>(?:array|list|set|(?:np|numpy)\.\w++)\()
        | (?P<word>(?:np\.)?(?:True|False)_?|true|false|None|null|nan|NaN|<NA>)
        | (?P<open>[\[{(])
    )""",
    re.DOTALL | re.VERBOSE,
)
_PUNCTUATION = re.compile(r"\s*+([,:\]})]?)")
_CALL_END = re.compile(r"(?:,\s*+(?:dtype=(?:'[^']*+'|\w++)|shape=\([\d, ]*+\)))*+\s*+\)")
_ESCAPE = re.compile(r"\\(?:x([0-9a-fA-F]{2})|u([0-9a-fA-F]{4})|U(00(?:0[0-9a-fA-F]|10)[0-9a-fA-F]{4})|(.))", re.DOTALL)
_ESCAPED = dict(zip("ntrbf/\\'\"", "\n\t\r\b\f/\\'\"", strict=True))
_CLOSING = {"[": "]", "{": "}", "(": ")"}


class Unquoted(str):
    """A number, `true` or `false`. It is text like any other cell, unless a task asks for `with_json_types`."""

    __slots__ = ()


def with_json_types(cell: Any, keep_nulls: bool) -> Any:
    """Return a cell with its numbers and booleans as such. Parquet gives each row a null for any other row's keys."""
    if isinstance(cell, dict):
        kept = {key: value for key, value in cell.items() if keep_nulls or value is not None}
        return {key: with_json_types(value, keep_nulls) for key, value in kept.items()}
    if isinstance(cell, list):
        return [with_json_types(each, keep_nulls) for each in cell]
    if not isinstance(cell, Unquoted):
        return cell
    if cell in ("true", "false"):
        return cell == "true"
    return int(cell) if cell.lstrip("+-").isdecimal() and len(cell) < 100 else float(cell)


class _PlainText(Exception):
    """The cell only starts like a list."""


def parse_cell(cell: Any) -> Any:
    """Return the list or the mapping that is printed in a cell of text, or else the cell itself.

    Numbers and booleans come out as text and NaN as None, as they do from a JSON file. Tuples, sets and arrays come
    out as lists. An array that NumPy shortened with "..." is a `BadRow`, since most of it is lost, and so is a list
    that is over the limit.
    """
    if not isinstance(cell, str) or not _OPENING.match(cell):
        return cell
    try:
        value, end = _parse_value(cell, 0, 0)
    except _PlainText:
        return cell
    return value if isinstance(value, list | dict) and not cell[end:].strip() else cell


def _parse_value(cell: str, start: int, depth: int) -> tuple[Any, int]:
    """Return the value that starts at `start`, and the position where it ends."""
    token = _TOKEN.match(cell, start)
    if token is None or depth > _MAX_DEPTH:
        raise _PlainText
    if len(cell) > MAX_LIST_CHARACTERS and start > MAX_LIST_CHARACTERS // 100:  # by now it is plainly a list
        raise BadRow(f"a list in a cell is over the limit of {MAX_LIST_CHARACTERS:,} characters")
    match token.lastgroup:
        case "text":
            return _unescape(token["text"].removeprefix("u")[1:-1]), token.end()
        case "number":
            return Unquoted(token["number"]), token.end()
        case "word":
            word = token["word"].removeprefix("np.").removesuffix("_").lower()
            return (Unquoted(word) if word in ("true", "false") else None), token.end()
        case "open":
            return _parse_items(cell, token.end(), _CLOSING[token["open"]], depth + 1)
        case "call" if token["call"] == "set(":
            return _parse_items(cell, token.end(), ")", depth + 1)
        case "call":
            value, end = _parse_value(cell, token.end(), depth + 1)
            if closing := _CALL_END.match(cell, end):
                return value, closing.end()
    raise _PlainText


def _parse_items(cell: str, position: int, closing: str, depth: int) -> tuple[Any, int]:
    """Parse what stands between two brackets. NumPy puts only spaces between its items."""
    items: list[Any] = []
    pairs: dict[str, Any] = {}
    shortened = False
    punctuation, after = _next_punctuation(cell, position)
    while punctuation != closing:
        if len(items) == 3 and cell.startswith("...", after):  # NumPy keeps three items at each end
            shortened = True
            end = after + 3
        else:
            item, end = _parse_value(cell, position, depth)
            punctuation, after = _next_punctuation(cell, end)
            if punctuation == ":" and closing == "}" and isinstance(item, str):
                pairs[item], end = _parse_value(cell, after, depth)
            else:
                items.append(item)
        punctuation, after = _next_punctuation(cell, end)
        if punctuation == "," or (not punctuation and after > end and closing == "]"):
            position = after
            punctuation, after = _next_punctuation(cell, position)
        elif punctuation != closing:
            raise _PlainText
    if shortened and len(items) == 6:
        raise BadRow("a list was cut short with '...' when the file was written; save it as JSON Lines or Parquet")
    if shortened or (pairs and items):
        raise _PlainText
    is_mapping = closing == "}" and not items
    return (pairs if is_mapping else items), after


def _next_punctuation(cell: str, position: int) -> tuple[str, int]:
    """Return the punctuation that comes next, if any, and the position where it ends."""
    found = _PUNCTUATION.match(cell, position)
    assert found
    return found[1], found.end()


def _unescape(text: str) -> str:
    def character(escape: re.Match[str]) -> str:
        code = escape[1] or escape[2] or escape[3]
        return chr(int(code, 16)) if code else _ESCAPED.get(escape[4], escape[0])

    if "\\" not in text:
        return text
    # JSON writes a character beyond the first 65,536 as a pair of surrogates.
    return _ESCAPE.sub(character, text).encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")
