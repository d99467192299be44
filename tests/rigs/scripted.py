"""A user's own task, whose options script what goes wrong."""

import itertools
import json
import os
import shutil
import time
from collections import defaultdict
from pathlib import Path

from raytrain.tasks.classification import Classification, ClassificationOptions
from raytrain.tasks.core.task import Scores

calls = defaultdict(itertools.count)
"""By `options.key` and method, in this process."""


class ScriptedOptions(ClassificationOptions):
    key: str = ""
    scores: list[float | None] = []  # noqa: RUF012
    """The accuracy of each evaluation in turn. None is NaN."""
    nan_at: list[int] = []  # noqa: RUF012
    """Calls of `loss`, from 0."""
    poison: int | None = None
    """A token that makes `loss` raise."""
    slow_while: str | None = None
    """A file. While it exists, a run crawls, and so lasts for as long as a test needs it to."""


class Scripted(Classification):
    Options = ScriptedOptions

    def loss(self, model, batch):
        if self.options.poison is not None and (batch.inputs["input_ids"] == self.options.poison).any():
            raise ArithmeticError("this row cannot be learnt")
        if self.options.slow_while and Path(self.options.slow_while).exists():
            time.sleep(0.25)
        spoilt = next(calls[self.options.key, "loss"]) in self.options.nan_at
        return super().loss(model, batch) * (float("nan") if spoilt else 1)

    def score(self, outcomes):
        if not self.options.scores:
            return super().score(outcomes)
        value = self.options.scores[next(calls[self.options.key, "score"])]
        return Scores({"accuracy": float("nan") if value is None else value})


def scripted(job, **options):
    return job.model_copy(update={"task": f"{__name__}:Scripted", "options": {"key": job.storage + job.name} | options})


class Gated(Classification):
    """Its answers wait while the file `slow_while` exists, and fail on the token `poison`."""

    Options = ScriptedOptions

    def infer(self, model, examples):
        while Path(self.options.slow_while).exists():
            Path(f"{self.options.slow_while}-{os.getpid()}").touch()
            time.sleep(0.01)
        if any(self.options.poison in example["input_ids"] for example in examples):
            raise ArithmeticError(self.tokenizer.pretrained.batch_decode([each["input_ids"] for each in examples]))
        return super().infer(model, examples)


def gated(model, folder, **options):
    """A copy of a classifier as a `Gated` one."""
    shutil.copytree(model, folder)
    description = json.loads((folder / "raytrain.json").read_text()) | {"task": f"{__name__}:Gated", "options": options}
    (folder / "raytrain.json").write_text(json.dumps(description))
    return folder


class CountingErrors(Classification):
    metrics = ("errors",)
    lower_is_better = frozenset(metrics)

    def score(self, outcomes):
        return Scores({"errors": super().score(outcomes).metrics["loss"]})
