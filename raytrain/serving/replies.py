"""The body of a reply, and the status for an exception."""

import json
import traceback
from collections.abc import Iterator
from typing import Any

import torch

from raytrain.data.records import BadRow
from raytrain.errors import InputError
from raytrain.serving.reloader import log
from raytrain.serving.requests import HttpError
from raytrain.storage.location import without_nan

_ITEMS_AT_A_TIME = 256
# On a CPU, PyTorch and ONNX Runtime have no class of exception for it.
_NO_MEMORY = ("can't allocate memory", "not enough memory", "out of memory", "Failed to allocate memory", "bad_alloc")


def as_json(content: Any) -> bytes:
    """Encode a reply, with null for any number that is not finite."""
    try:
        return json.dumps(content, allow_nan=False).encode()
    except ValueError:
        return json.dumps(without_nan(content)).encode()


def json_chunks(content: Any) -> Iterator[bytes]:
    """Yield the same JSON as `as_json` in chunks, since no other thread runs during one call of the encoder."""
    if not isinstance(content, list) or not content:
        yield as_json(content)
        return
    nested = isinstance(content[0], list)
    for start in range(0, len(content), 1 if nested else _ITEMS_AT_A_TIME):
        yield b", " if start else b"["
        if nested:
            yield from json_chunks(content[start])
        else:
            yield as_json(content[start : start + _ITEMS_AT_A_TIME])[1:-1]
    yield b"]"


def http_error_for(error: BaseException, model: str) -> HttpError:
    """Return the HTTP error for an exception. Its status tells a client whether to try again.

    The message of an unforeseen exception may quote a text, so only its class and its traceback are logged.
    """
    if isinstance(error, HttpError):
        return error
    if isinstance(error, InputError | BadRow):
        return HttpError(422, f"The model cannot take these inputs: {error}")
    kind = type(error).__name__
    log.error("%s raised %s at:\n%s", model, kind, "".join(traceback.format_tb(error.__traceback__)))
    if isinstance(error, MemoryError | torch.OutOfMemoryError) or any(words in str(error) for words in _NO_MEMORY):
        return HttpError(503, "The server ran out of memory. Try again shortly, or with fewer or shorter inputs.")
    return HttpError(500, f"The server failed on this request ({kind}).")
