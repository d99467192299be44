"""Where a command that assembles a model writes it."""

from raytrain.errors import InputError
from raytrain.storage import Location, locate


def new_folder(address: str) -> Location:
    """Return the place at this address, or raise `InputError` if anything is there."""
    target = locate(address)
    if target.files() or target.is_file():
        raise InputError(f"{target} is already there. Name a new folder.")
    return target
