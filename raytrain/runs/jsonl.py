"""Reading a log of JSON lines from either end, a block at a time, past whatever is damaged in it."""

import json
import re
from collections.abc import Callable, Iterator
from typing import Any

from raytrain.storage import Location
from raytrain.storage.growing import GrowingFile
from raytrain.storage.notices import warn

Line = dict[str, Any]

_FIRST_BLOCK_BYTES, _BLOCK_BYTES = 1 << 16, 4 << 20
_LINE = re.compile(rb"(?<![^\0\n])[^\0\n]++\n")  # a run of NULs may have swallowed the end of the line before


def each_line(file: Location) -> Iterator[Line]:
    """The log may still be growing, so half a line at its end is not damage."""
    log, warning = GrowingFile(file), _once(file)
    start, length, rest = 0, _FIRST_BLOCK_BYTES, b""
    while start < log.size:
        block = rest + log.read_part(start, min(start + length, log.size))
        start, length = start + length, min(4 * length, _BLOCK_BYTES)
        end = max(block.rfind(b"\n"), block.rfind(b"\0")) + 1
        yield from (line for _, line in _whole_lines(block[:end], warning))
        rest = block[end:]


def backwards(log: GrowingFile, quietly: bool = False) -> Iterator[tuple[int, Line]]:
    """Each whole line from the last to the first, with the offset at which it ends."""
    end, length, warning = log.size, _FIRST_BLOCK_BYTES, (lambda: None) if quietly else _once(log.file)
    while end:
        start = max(end - length, 0)
        block, length = log.read_part(start, end), min(4 * length, _BLOCK_BYTES)
        # Up to its first break, a block may hold only part of a line. That is read again with the block before.
        skipped = found.end() if start and (found := re.search(rb"[\0\n]", block[:-1])) else 0
        lines = list(_whole_lines(block[skipped:], warning))
        yield from ((start + skipped + offset, line) for offset, line in reversed(lines))
        end = start + skipped


def last_line(file: Location) -> Line | None:
    return next((line for _, line in backwards(GrowingFile(file), quietly=True)), None)


def _whole_lines(block: bytes, warning: Callable[[], None]) -> Iterator[tuple[int, Line]]:
    if b"\0" in block:
        warning()
    for found in _LINE.finditer(block):
        try:
            line = json.loads(found[0].decode())
        except ValueError:
            line = None
        if isinstance(line, dict) and "step" in line:
            yield found.end(), line
        else:
            warning()


def _once(file: Location) -> Callable[[], None]:
    warned = False

    def warning() -> None:
        nonlocal warned
        if not warned:
            warn(f"Some lines of {file} are damaged, and count as absent.")
        warned = True

    return warning
