"""Messages for a file that cannot be read at all."""

import codecs
import io
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from raytrain.config.data import ReadOptions
from raytrain.data.io.sources import Source
from raytrain.errors import InputError


@contextmanager
def explaining_read_errors(source: Source, reading: ReadOptions) -> Iterator[None]:
    name = " or ".join(each.name for each in (source, *source.partners))
    try:
        yield
    except UnicodeError:
        for each in (source, *source.partners):
            if line := _first_faulty_line(each, reading.encoding):
                name = f"{each.name}:{line}: a byte on this line is no character, so {each.location.name}"
                break
        raise InputError(
            f"{name} is not {reading.encoding} text. Set data.encoding to what it was saved in: "
            "often latin-1 or cp1252, or utf-16 for Excel's Unicode text."
        ) from None
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"Cannot read {name}: {getattr(error, 'strerror', None) or error}.") from None


def _first_faulty_line(source: Source, encoding: str) -> int | None:
    """A reader decodes ahead of the line that it is on, so the file is read again to find the place."""
    decoder, line = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)(), translate=True), 1
    with suppress(OSError, EOFError, zlib.error), source.open(encoding) as stream:
        while True:
            block, before = stream.buffer.read(1 << 16), decoder.getstate()
            try:
                line += decoder.decode(block, final=not block).count("\n")
            except UnicodeError:
                decoder.setstate(before)
                with suppress(UnicodeError):
                    for at in range(len(block)):
                        line += decoder.decode(block[at : at + 1]).count("\n")
                return line + (decoder.getstate()[1] & 1)  # the decoder holds back a carriage return
            if not block:
                break
    return None
