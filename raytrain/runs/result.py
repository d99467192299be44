"""The result of a finished run, and the summary that it is written from."""

from dataclasses import dataclass, field
from typing import Any, Self

from raytrain.errors import InputError
from raytrain.runs.layout import RESULT
from raytrain.storage import Location

RESULT_FORMAT = 1


@dataclass(frozen=True, kw_only=True)
class FinalScores:
    """The scores of a finished model. Each field has the meaning that it has in `Result`."""

    confusions: dict[str, list[list[Any]]]
    scale: str | None
    lower_is_better: list[str]
    metrics: dict[str, dict[str, Any]]
    per_label: dict[str, dict[str, dict[str, float]]]
    scoring: str | None


@dataclass(frozen=True, kw_only=True)
class RunSummary:
    """What the training loop or a stage knows of its result. The run's writer adds the rest of `result.json`."""

    steps: int = 0
    best_step: int = 0
    stopped_early: bool = False
    steps_skipped: int = 0
    scores: FinalScores | None = None
    details: dict[str, Any] = field(default_factory=dict)
    """The keys of `result.json` that belong to one kind of stage, such as `comparison` or `corpus`."""

    def result_keys(self) -> dict[str, Any]:
        """Return these values as `result.json` holds them."""
        keys = dict(vars(self))
        del keys["scores"], keys["details"]
        if self.scores:
            return keys | vars(self.scores) | self.details
        return keys | {"metrics": {}, "per_label": {}, "scoring": None} | self.details

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> Self:
        """Undo `dataclasses.asdict`."""
        if values["scores"]:
            values = values | {"scores": FinalScores(**values["scores"])}
        return cls(**values)


@dataclass(frozen=True)
class Result:
    """The result of a finished run: the content of its `result.json`, and the folder that the run is in."""

    name: str
    folder: str
    steps: int
    best_step: int
    """The step whose weights were exported."""
    stopped_early: bool
    steps_redone: int
    steps_skipped: int
    """Steps that changed nothing, because their gradient was not finite or `train.skip_spikes` passed them over."""
    preemptions: int
    goodput: float | None
    metrics: dict[str, dict[str, float | None]]
    """The scores by split, and then by name. None stands for NaN."""
    per_label: dict[str, dict[str, dict[str, float]]]
    scoring: str | None
    provenance: dict[str, Any]
    confusions: dict[str, list[list[Any]]] = field(default_factory=dict)
    """For each split, rows of a gold label, the predicted label and a count. None stands for no entity."""
    lower_is_better: list[str] = field(default_factory=list)
    """The names of the metrics for which a lower value is better."""
    scale: str | None = None
    """A language model's scores can be ranked only against those with the same value here."""
    comparison: dict[str, dict[str, Any]] = field(default_factory=dict)
    """For an export and each model that it came from, the `metric`, `split`, `score`, `megabytes`, `latency_ms` and
    `per_second`."""
    sources: list[dict[str, Any]] = field(default_factory=list)
    """For each `model` of a merge, the `metric` on its dev data `before` and `after`, or None without that data."""
    vocabulary: dict[str, Any] = field(default_factory=dict)
    """For a vocabulary stage, the `overlap` of the `new` vocabulary with the `general` one, and for each of the two its
    `tokens`, its `pieces_per_word` and the share of `unknown` tokens."""
    corpus: dict[str, Any] = field(default_factory=dict)
    """For a corpus stage, the `documents` by what became of them, and `topics` with `words`, `share` and `kept`."""
    stages: dict[str, "Result"] = field(default_factory=dict)
    """Each stage's result, if the job has stages. The steps are then totals, and the rest is the last stage's."""
    summary: str = ""
    """A few words on what the stage did, from a kind of stage that has no field of its own above."""
    report: dict[str, Any] = field(default_factory=dict)
    """Whatever else such a stage found."""
    output_name: str = ""
    """The name of its output's folder, if that is not `model`."""

    @property
    def model(self) -> str:
        """The Hugging Face folder, which `raytrain.load` takes."""
        return f"{self.folder}/model"

    @property
    def output(self) -> str:
        """The model's folder or, for a corpus stage, the folder of its documents."""
        if self.output_name:
            return f"{self.folder}/{self.output_name}"
        return f"{self.folder}/corpus" if self.corpus else self.model


def read_result(run: Location) -> Result | None:
    """Return the result of the run in this folder, or None if it has not finished."""
    stored = (run / RESULT).read_json()
    if stored is None:
        return None
    if stored["format_version"] != RESULT_FORMAT:
        raise InputError(f"{run} was written by a newer raytrain. Upgrade to read it.")
    return Result(folder=str(run), **{key: stored[key] for key in Result.__dataclass_fields__ if key in stored})
