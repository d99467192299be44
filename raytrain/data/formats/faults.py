"""Messages for a file that cannot be read at all."""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager

from raytrain.config.data import Reading
from raytrain.data.sources import Source
from raytrain.errors import InputError


@contextmanager
def naming_faults(source: Source, reading: Reading) -> Iterator[None]:
    name = " or ".join(each.name for each in (source, *source.partners))
    try:
        yield
    except UnicodeError:
        raise InputError(
            f"{name} is not {reading.encoding} text. Set data.encoding to what it was saved in: "
            "often latin-1 or cp1252, or utf-16 for Excel's Unicode text."
        ) from None
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"Cannot read {name}: {getattr(error, 'strerror', None) or error}.") from None
