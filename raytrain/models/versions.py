"""Named versions. A name is a folder such as `STORAGE/models/clauses/production`, which stands for one model at a time.

    NAME/versions/000001.json   one change of the name; the highest number is the present one
    NAME/copies/HASH/           a copy of each model, so that the way back outlasts the run that made it

No file is ever changed, and a change is one new file, so a reader finds either the old model or the new.
"""

import dataclasses
import json
import re
from dataclasses import dataclass

from raytrain.config.paths import split_version
from raytrain.errors import InputError
from raytrain.models import pins
from raytrain.storage import Location, locate
from raytrain.storage.location import parse_json

FORMAT_VERSION = 1
VERSIONS = "versions"
COPIES = "copies"

_FILE = re.compile(r"(\d{6})\.json")


@dataclass(frozen=True)
class Version:
    """One entry in the history of a name."""

    number: int
    source: str
    """The model that was copied, as it was named."""
    copy: str
    """The folder of the copy, within the name's."""
    task: str
    metrics: dict[str, dict[str, float | None]]
    """The scores of the run that made the model, by split."""
    owner: str
    time: float
    note: str = ""
    restores: int | None = None
    """The earlier version that this one went back to."""


def read_history(name: Location) -> list[Version]:
    """Return the versions of a name, oldest first. A folder that is no name has none."""
    return [_read(name, number) for number in _numbers(name)]


def append_version(name: Location, version: Version) -> Version:
    """Make this the name's present version, under the next free number, and return it with that number."""
    taken = [int(found[1]) for file in (name / VERSIONS).files() if (found := _FILE.fullmatch(file))]
    version = dataclasses.replace(version, number=max(taken, default=0) + 1)
    content = json.dumps({"format_version": FORMAT_VERSION} | dataclasses.asdict(version), indent=2)
    return version if _file(name, version.number).create(content.encode()) else append_version(name, version)


def model_of(address: str) -> Location | None:
    """Return the folder of the model that `NAME` or `NAME@NUMBER` stands for, or None if the address is no name."""
    path, asked = split_version(address)
    name = locate(path)
    numbers = _numbers(name)
    if not numbers:
        return None
    number = int(asked or pins.revision_of(address) or numbers[-1])
    if number not in numbers:
        raise InputError(f"{name} has no version {number}. `raytrain versions {name}` lists those that it has.")
    pins.note(address, str(number))
    return name / _read(name, number).copy


def _numbers(name: Location) -> list[int]:
    """An empty file is a change that is being written, or whose writer was killed."""
    files = (name / VERSIONS).versions()
    return sorted(int(found[1]) for file in files if files[file].size and (found := _FILE.fullmatch(file)))


def _file(name: Location, number: int) -> Location:
    return name / VERSIONS / f"{number:06d}.json"


def _read(name: Location, number: int) -> Version:
    file = _file(name, number)
    stored = parse_json(file.read())
    if isinstance(stored, dict) and stored.get("format_version", 0) > FORMAT_VERSION:
        raise InputError(f"{file} was written by a newer raytrain. Upgrade to read it.")
    try:
        return Version(**{field.name: stored[field.name] for field in dataclasses.fields(Version)})
    except (TypeError, KeyError):
        raise InputError(f"{file} is damaged. Put it back, or delete it and promote the model again.") from None
