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
    """Turn an error of the disk, of gzip or of the encoding into an `InputError` that names the file."""
    files = (source, *source.partners)
    name = " or ".join(file.name for file in files)
    try:
        yield
    except UnicodeError:
        for file in files:
            if line := _first_undecodable_line(file, reading.encoding):
                name = f"{file.name}:{line}: a byte on this line is no character, so {file.location.name}"
                break
        raise InputError(
            f"{name} is not {reading.encoding} text. Set data.encoding to what it was saved in: "
            "often latin-1 or cp1252, or utf-16 for Excel's Unicode text."
        ) from None
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"Cannot read {name}: {getattr(error, 'strerror', None) or error}.") from None


def _first_undecodable_line(source: Source, encoding: str) -> int | None:
    """A reader decodes ahead of the line that it is on, so the file is read again to find the place."""
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)(), translate=True)
    line = 1
    with suppress(OSError, EOFError, zlib.error), source.open(encoding) as stream:
        while True:
            block = stream.buffer.read(1 << 16)
            state = decoder.getstate()
            try:
                line += decoder.decode(block, final=not block).count("\n")
            except UnicodeError:
                decoder.setstate(state)
                with suppress(UnicodeError):
                    for offset in range(len(block)):
                        line += decoder.decode(block[offset : offset + 1]).count("\n")
                return line + (decoder.getstate()[1] & 1)  # the decoder holds back a carriage return
            if not block:
                break
    return None
