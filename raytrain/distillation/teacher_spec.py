"""What a worker is told about its teacher. This module is apart from the others because it needs no torch."""

from dataclasses import dataclass

from raytrain.storage import Location


@dataclass(frozen=True)
class Teacher:
    """A teacher that has been checked against its student and copied to the storage."""

    model: Location
    weights: str
    """The hash of its weights."""
    columns: list[int]
    """For each of its outputs, the student's output that it teaches, or -1. It is empty for a language model."""
    labelled: Location | None
    """Where the training examples go once it has labelled them. It is None if the teacher runs at each step."""
