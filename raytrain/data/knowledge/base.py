"""Knowledge as a file. It is read from the job's sources once, and then travels in every folder of the model."""

import dataclasses
import functools
import hashlib
import json
from pathlib import Path
from typing import Any, ClassVar, Self

from raytrain.errors import InputError

FORMAT_VERSION = 1


class Knowledge:
    """A subclass is a dataclass whose fields are JSON values."""

    FILE: ClassVar[str]
    __dataclass_fields__: ClassVar[dict[str, Any]]

    @classmethod
    def in_folder(cls, folder: Path) -> Self | None:
        """Return the knowledge that a model's folder holds, or None if it has none."""
        file = folder / cls.FILE
        if not file.is_file():
            return None
        try:
            stored = json.loads(file.read_bytes())
            if stored.pop("format_version") != FORMAT_VERSION:
                raise InputError(f"{file} was written by a newer raytrain. Upgrade to load it.")
            return cls(**stored)
        except (ValueError, KeyError, TypeError, AttributeError):
            raise InputError(f"{file} is damaged, or is not raytrain's.") from None

    def save(self, folder: Path) -> None:
        (folder / self.FILE).write_bytes(self._content())

    @functools.cached_property
    def digest(self) -> str:
        return hashlib.sha256(self._content()).hexdigest()[:24]

    def _content(self) -> bytes:
        fields = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        return json.dumps({"format_version": FORMAT_VERSION} | fields, ensure_ascii=False).encode()
