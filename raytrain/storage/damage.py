"""Recognising a file that was cut short, or that a power cut left full of NULs, by looking at its two ends."""

import json
from contextlib import suppress

from raytrain.storage.location import Location, parse_json

_END_BYTES = 4096
_ARROW_MAGIC = b"ARROW1"
_LONGEST_HEADER_BYTES = 100_000_000  # safetensors' own limit


def looks_intact(file: Location, size: int, ending: str | None = None) -> bool:
    """Return whether a file that has no checksum seems undamaged. `ending`, or else its name, tells its format."""
    ending = ending or file.name.rpartition(".")[2]
    if ending == "json":
        return parse_json(file.read()) is not None
    if not size:
        return ending not in ("safetensors", "arrow", "onnx", "yaml")
    head, tail = ends_of(file, size)
    if ending in ("jsonl", "yaml"):
        return tail.endswith(b"\n") and b"\0" not in head + tail
    if ending == "arrow":
        return head.startswith(_ARROW_MAGIC) and tail.endswith(_ARROW_MAGIC)
    if ending == "safetensors":
        return size == _size_in_header(file, 8 + int.from_bytes(head[:8], "little"))
    return any(head)


def ends_of(file: Location, size: int) -> tuple[bytes, bytes]:
    """Return the first and the last 4 kB of a file."""
    return file.read_part(0, min(size, _END_BYTES)), file.read_part(max(size - _END_BYTES, 0), size)


def _size_in_header(file: Location, header_end: int) -> int | None:
    """Return the size that a safetensors file should have, or None if its header cannot be read."""
    if 8 < header_end <= _LONGEST_HEADER_BYTES:
        with suppress(ValueError):
            tensors = json.loads(file.read_part(8, header_end))
            ends = [int(each["data_offsets"][1]) for name, each in tensors.items() if name != "__metadata__"]
            return header_end + max(ends, default=0)
    return None
