"""The base class of the queue's JSON files."""

from typing import Self

from pydantic import BaseModel, ConfigDict, ValidationError

from raytrain.errors import InputError
from raytrain.storage import Location
from raytrain.storage.location import parse_json
from raytrain.storage.notices import warn

FORMAT_VERSION = 1


class Record(BaseModel):
    """The content of one file. Keys that only a later version knows are ignored."""

    model_config = ConfigDict(frozen=True, ser_json_inf_nan="strings")

    format_version: int = FORMAT_VERSION

    @classmethod
    def read(cls, file: Location) -> Self | None:
        """Return the record in a file, or None if the file is absent or, with a warning, damaged."""
        content = file.read()
        if content is None:
            return None
        stored = parse_json(content)
        if isinstance(stored, dict) and stored.get("format_version", FORMAT_VERSION) != FORMAT_VERSION:
            raise InputError(f"{file} was written by a newer raytrain. Upgrade to read it.")
        try:
            return cls.model_validate_json(content)
        except ValidationError:
            warn(f"{file} is damaged, and counts as absent.")
            return None

    def write(self, file: Location) -> None:
        file.write(self._content())

    def create(self, file: Location) -> bool:
        """Write the file only if it does not exist, and return whether that was done."""
        return file.create(self._content())

    def _content(self) -> bytes:
        return self.model_dump_json(indent=1).encode() + b"\n"

    def changed(self, **values: object) -> Self:
        return self.model_copy(update=values)
