"""What a finished run says of itself."""

from dataclasses import dataclass, field
from typing import Any

from raytrain.errors import InputError
from raytrain.runs.layout import RESULT
from raytrain.runs.writer import RESULT_FORMAT
from raytrain.storage import Location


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
    """Steps that changed nothing, because their gradient was not finite or `train.skip_spikes` passed them over."""
    preemptions: int
    goodput: float | None
    metrics: dict[str, dict[str, float | None]]
    """By split, then by name. None stands for NaN."""
    per_label: dict[str, dict[str, dict[str, float]]]
    scoring: str | None
    provenance: dict[str, Any]
    confusions: dict[str, list[list[Any]]] = field(default_factory=dict)
    """By split: a gold label, the label that was given, and how often. None stands for no entity."""
    lower_is_better: list[str] = field(default_factory=list)
    """Those of the metrics that should fall."""
    scale: str | None = None
    """A language model's scores can be ranked only against those with the same value here."""
    comparison: dict[str, dict[str, Any]] = field(default_factory=dict)
    """An export beside the models that it came from: `metric`, `split`, `score`, `megabytes`, `latency_ms` and
    `per_second` of each."""
    sources: list[dict[str, Any]] = field(default_factory=list)
    """Of a merge: each `model`, with the `metric` on its dev data `before` and `after`. None if that was not there."""
    vocabulary: dict[str, Any] = field(default_factory=dict)
    """The new one's `overlap` with the `general`, and the `tokens`, `pieces_per_word` and share `unknown` of both."""
    corpus: dict[str, Any] = field(default_factory=dict)
    """`documents` by what became of them, and `topics` with their `words`, `share` and `kept`."""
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
        """The model or, of a corpus stage, the folder of its documents."""
        if self.output_name:
            return f"{self.folder}/{self.output_name}"
        return f"{self.folder}/corpus" if self.corpus else self.model


def read_result(run: Location) -> Result | None:
    stored = (run / RESULT).read_json()
    if stored is None:
        return None
    if stored["format_version"] != RESULT_FORMAT:
        raise InputError(f"{run} was written by a newer raytrain. Upgrade to read it.")
    return Result(folder=str(run), **{key: stored[key] for key in Result.__dataclass_fields__ if key in stored})
