"""Reading a log of JSON lines from either end, a block at a time, and skipping whatever is damaged in it."""

import json
import re
from collections.abc import Callable, Iterator
from typing import Any

from raytrain.storage import Location
from raytrain.storage.growing import GrowingFile
from raytrain.storage.notices import warn
from raytrain.storage.retries import in_parallel

Line = dict[str, Any]

_FIRST_BLOCK_BYTES = 1 << 16
_BLOCK_BYTES = 4 << 20
_SAMPLE_BYTES = 6 << 10
_LINE = re.compile(rb"(?<![^\0\n])[^\0\n]++\n")  # a run of NULs may have swallowed the end of the line before
_BREAK = re.compile(rb"[\0\n]")


def each_line(file: Location, start: int = 0, quietly: bool = False) -> Iterator[Line]:
    """Yield each whole line from the offset `start` on. The log may be growing, so half a last line is not damage."""
    log = GrowingFile(file)
    on_damage = _damage_warning(file, quietly)
    length = _FIRST_BLOCK_BYTES
    rest = b""
    while start < log.size:
        block = rest + log.read_part(start, min(start + length, log.size))
        start += length
        length = min(4 * length, _BLOCK_BYTES)
        end = max(block.rfind(b"\n"), block.rfind(b"\0")) + 1
        yield from (line for _, line in _whole_lines(block[:end], on_damage))
        rest = block[end:]


def sample_lines(file: Location, places: int) -> Iterator[Line]:
    """Yield the whole lines in short, evenly spaced blocks, of which the first and the last are at the log's ends."""
    log = GrowingFile(file)
    length = min(_SAMPLE_BYTES, log.size // places)
    starts = [(log.size - length) * place // (places - 1) for place in range(places)]
    blocks = in_parallel(lambda start: log.read_part(start, start + length), starts, threads=1 if file.path else 32)
    for start, block in zip(starts, blocks, strict=True):
        whole = block.partition(b"\n")[2] if start else block
        yield from (line for _, line in _whole_lines(whole, on_damage=lambda: None))


def backwards(log: GrowingFile, quietly: bool = False) -> Iterator[tuple[int, Line]]:
    """Yield each whole line from the last to the first, with the offset at which it ends."""
    on_damage = _damage_warning(log.file, quietly)
    end = log.size
    length = _FIRST_BLOCK_BYTES
    while end:
        start = max(end - length, 0)
        block = log.read_part(start, end)
        length = min(4 * length, _BLOCK_BYTES)
        # Up to its first break, a block may hold only part of a line. That is read again with the block before.
        first_break = _BREAK.search(block[:-1]) if start else None
        skipped = first_break.end() if first_break else 0
        lines = list(_whole_lines(block[skipped:], on_damage))
        yield from ((start + skipped + offset, line) for offset, line in reversed(lines))
        end = start + skipped


def offset_after(log: GrowingFile, step: int) -> int:
    """Return where the lines after `step` begin, in a log that is in the order of its steps."""
    return next((end for end, line in backwards(log, quietly=True) if line["step"] <= step), 0)


def _whole_lines(block: bytes, on_damage: Callable[[], None]) -> Iterator[tuple[int, Line]]:
    if b"\0" in block:
        on_damage()
    for found in _LINE.finditer(block):
        try:
            line = json.loads(found[0].decode())
        except ValueError:
            line = None
        if isinstance(line, dict) and isinstance(line.get("step"), int):
            yield found.end(), line
        else:
            on_damage()


def _damage_warning(file: Location, quietly: bool) -> Callable[[], None]:
    """Return a function that warns of damage to the file, but only the first time that it is called."""
    warned = quietly

    def warn_once() -> None:
        nonlocal warned
        if not warned:
            warn(f"Some lines of {file} are damaged, and count as absent.")
        warned = True

    return warn_once
