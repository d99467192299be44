"""Lists and mappings inside a cell of text, as JSON, Python, NumPy, pandas and `datasets` write them to CSV."""

import re
from typing import Any

from raytrain.data.records import BadRow

MAX_LIST_CHARACTERS = 5_000_000
_DEEPEST = 16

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
_MARK = re.compile(r"\s*+([,:\]})]?)")
_CALL_END = re.compile(r"(?:,\s*+(?:dtype=(?:'[^']*+'|\w++)|shape=\([\d, ]*+\)))*+\s*+\)")
_ESCAPE = re.compile(r"\\(?:x([0-9a-fA-F]{2})|u([0-9a-fA-F]{4})|U(00(?:0[0-9a-fA-F]|10)[0-9a-fA-F]{4})|(.))", re.DOTALL)
_ESCAPED = dict(zip("ntrbf/\\'\"", "\n\t\r\b\f/\\'\"", strict=True))
_CLOSING = {"[": "]", "{": "}", "(": ")"}


class _PlainText(Exception):
    """The cell only starts like a list."""


def structured(cell: Any) -> Any:
    """The list or the mapping that a cell of text spells, or else the cell itself.

    Numbers and booleans come out as text and NaN as None, as they do from a JSON file. Tuples, sets and arrays come
    out as lists. An array that NumPy shortened with "..." is a `BadRow`, since most of it is lost, and so is a list
    that is over the limit.
    """
    if not isinstance(cell, str) or not _OPENING.match(cell):
        return cell
    try:
        value, end = _value(cell, 0, 0)
    except _PlainText:
        return cell
    return value if isinstance(value, list | dict) and not cell[end:].strip() else cell


def _value(cell: str, start: int, depth: int) -> tuple[Any, int]:
    """The value that starts here, and where it ends."""
    token = _TOKEN.match(cell, start)
    if token is None or depth > _DEEPEST:
        raise _PlainText
    if len(cell) > MAX_LIST_CHARACTERS and start > MAX_LIST_CHARACTERS // 100:  # by now it is plainly a list
        raise BadRow(f"a list in a cell is over the limit of {MAX_LIST_CHARACTERS:,} characters")
    match token.lastgroup:
        case "text":
            return _unescaped(token["text"].removeprefix("u")[1:-1]), token.end()
        case "number":
            return token["number"], token.end()
        case "word":
            word = token["word"].removeprefix("np.").removesuffix("_").lower()
            return word if word in ("true", "false") else None, token.end()
        case "open":
            return _items(cell, token.end(), _CLOSING[token["open"]], depth + 1)
        case "call" if token["call"] == "set(":
            return _items(cell, token.end(), ")", depth + 1)
        case "call":
            value, end = _value(cell, token.end(), depth + 1)
            if closing := _CALL_END.match(cell, end):
                return value, closing.end()
    raise _PlainText


def _items(cell: str, at: int, closing: str, depth: int) -> tuple[Any, int]:
    """What stands between two brackets. NumPy puts only spaces between its items."""
    items: list[Any] = []
    pairs: dict[str, Any] = {}
    shortened = False
    mark, after = _mark(cell, at)
    while mark != closing:
        if len(items) == 3 and cell.startswith("...", after):  # NumPy keeps three items at each end
            shortened, end = True, after + 3
        else:
            item, end = _value(cell, at, depth)
            mark, after = _mark(cell, end)
            if mark == ":" and closing == "}" and isinstance(item, str):
                pairs[item], end = _value(cell, after, depth)
            else:
                items.append(item)
        mark, after = _mark(cell, end)
        if mark == "," or (not mark and after > end and closing == "]"):
            at = after
            mark, after = _mark(cell, at)
        elif mark != closing:
            raise _PlainText
    if shortened and len(items) == 6:
        raise BadRow("a list was cut short with '...' when the file was written; save it as JSON Lines or Parquet")
    if shortened or (pairs and items):
        raise _PlainText
    return pairs if closing == "}" and not items else items, after


def _mark(cell: str, at: int) -> tuple[str, int]:
    """The punctuation that comes next, if any, and where it ends."""
    found = _MARK.match(cell, at)
    assert found
    return found[1], found.end()


def _unescaped(text: str) -> str:
    def character(escape: re.Match[str]) -> str:
        code = escape[1] or escape[2] or escape[3]
        return chr(int(code, 16)) if code else _ESCAPED.get(escape[4], escape[0])

    if "\\" not in text:
        return text
    # JSON writes a character beyond the first 65,536 as a pair of surrogates.
    return _ESCAPE.sub(character, text).encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")
