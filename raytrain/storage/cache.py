"""Folders that are built once, named by what they were built from, and shared by every run in a storage."""

import uuid
from collections.abc import Callable
from pathlib import Path

from raytrain.storage.location import Location


def cached(storage: Location, kind: str, key: str, build: Callable[[Path], None]) -> Location:
    """The folder for `key`, filled by `build` unless it is already there.

    Each builder fills a folder of its own and then races to point the key at it, so neither a kill nor a second
    builder can leave a reader with half a folder.
    """
    shelf = storage / ".cache" / kind
    pointer = shelf / f"{key}.txt"
    if name := pointer.read():
        if (shelf / name.decode()).files():
            return shelf / name.decode()
        pointer.delete()  # someone cleared the folder to free space
    draft = shelf / f"{key}-{uuid.uuid4().hex[:8]}"
    with draft.writing() as folder:
        build(folder)
    if not pointer.create(draft.name.encode()):
        if winner := pointer.read():
            draft.delete()
            return shelf / winner.decode()
        pointer.write(draft.name.encode())  # its maker died before filling it
    return draft
