"""What a finished run says of itself."""

import importlib.metadata
import platform
from dataclasses import dataclass
from typing import Any

from raytrain.errors import InputError
from raytrain.storage import Location
from raytrain.training.journal import RESULT_FORMAT

_LIBRARIES = ("raytrain", "torch", "transformers", "tokenizers", "ray", "deepspeed")


@dataclass(frozen=True)
class Result:
    """`result.json`, and where the run is."""

    name: str
    folder: str
    steps: int
    best_step: int
    """The step whose weights were exported."""
    stopped_early: bool
    steps_redone: int
    steps_skipped: int
    """Steps whose gradient was not finite, and which changed nothing."""
    preemptions: int
    goodput: float | None
    metrics: dict[str, dict[str, float | None]]
    """By split, then by name. None stands for NaN."""
    per_label: dict[str, dict[str, dict[str, float]]]
    scoring: str | None
    provenance: dict[str, Any]

    @property
    def model(self) -> str:
        """The Hugging Face folder, which `raytrain.load` takes."""
        return f"{self.folder}/model"


def read_result(run: Location) -> Result | None:
    stored = (run / "result.json").read_json()
    if stored is None:
        return None
    if stored["format_version"] != RESULT_FORMAT:
        raise InputError(f"{run} was written by a newer raytrain. Upgrade to read it.")
    return Result(folder=str(run), **{key: stored[key] for key in Result.__dataclass_fields__ if key != "folder"})


def library_versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for name in _LIBRARIES:
        for installed in importlib.metadata.distributions(name=name):
            versions.setdefault(name, installed.version)
    return versions
