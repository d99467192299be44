"""Small language models from a random start, and the steps that they need to reach a given loss on held-out text."""

import math
import statistics
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.rig import BERT_TINY, lines, scratch
from raytrain import Job
from raytrain.config.loading import job_from
from raytrain.pipeline.launchers import in_this_process
from raytrain.pipeline.runner import run_job
from raytrain.runs.callbacks import Callback
from raytrain.storage.location import digest

_SIZE = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
MODELS = {
    "gpt2": ("clm", _SIZE | {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0, "n_positions": 64}),
    "modernbert": ("mlm", _SIZE | {"intermediate_size": 96}),
    "bert": (
        "mlm",
        _SIZE | {"intermediate_size": 256, "hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0},
    ),
}
_LONGER = 1.25


@dataclass(frozen=True)
class Outcome:
    job: Job
    steps: float
    loss: float


class Study:
    """Runs of one model on one thread. Those that the storage already holds are not made again."""

    def __init__(self, text: Path, storage: str, model: str, seeds: int = 1) -> None:
        self._seeds = seeds
        data = {"train": str(text.absolute()), "split": {"dev": 0.05}, "max_length": 64}
        tree = {"name": "words", "storage": storage, "weights": "random", "data": data, "model": BERT_TINY}
        words = job_from(tree | {"vocabulary": {"kind": "wordpiece", "size": 1000}})
        task, config = MODELS[model]
        train = {"schedule": "wsd", "steps": 1, "eval_every": 10**6, "keep_best": False, "betas": [0.9, 0.98]}
        self._tree = tree | {"task": task, "model": model, "config": config, "train": train, "cluster": {"gpus": 0}}
        self._tree |= {"tokenizer": run_job(words, Callback(), in_this_process).model}
        self._tree |= {"options": {"mask_rate": 0.3} if task == "mlm" else {}}

    def job(self, steps: int, train: dict[str, Any]) -> Job:
        keys = {f"train.{key}": value for key, value in (train | {"steps": steps}).items()}
        return job_from(self._tree, keys | {"name": f"{self._tree['model']}-{digest(keys)[:12]}"})

    def run(self, steps: int, train: dict[str, Any]) -> Outcome:
        """Return the first seed's job, with the mean loss of all seeds."""
        jobs = [self.job(steps, train | {"seed": seed} if seed else train) for seed in range(self._seeds)]
        losses = [run_job(job, Callback(), in_this_process).metrics["dev"]["loss"] for job in jobs]
        print(f"  {steps} steps, {train}: {', '.join(f'{loss:.3f}' for loss in losses)}", flush=True)
        return Outcome(jobs[0], steps, statistics.fmean(losses))

    def step_seconds(self, *trains: dict[str, Any]) -> list[float]:
        """Return the median seconds of a step under each of these settings, which take turns."""
        seconds: list[list[float]] = [[] for _ in trains]
        for _ in range(5):
            for train, own in zip(trains, seconds, strict=True):
                with scratch() as storage:
                    run_job(
                        job := job_from(self.job(20, train | {"warmup": 0}), {"storage": storage}),
                        Callback(),
                        in_this_process,
                    )
                    own += [sum(line["seconds"].values()) for line in lines(job)]
        return [statistics.median(own) for own in seconds]

    def best(self, steps: int, choices: list[dict[str, Any]]) -> dict[str, Any]:
        return min(choices, key=lambda train: self.run(steps, train).loss)

    def reaching(self, loss: float, steps: int, train: dict[str, Any]) -> Outcome:
        """Return the shortest run that reaches the loss, with the steps interpolated from the one before it.

        Each length is a run of its own, with its own cool-down.
        """
        first = self.run(steps, train)
        factor = _LONGER if first.loss > loss else 1 / _LONGER
        second = self.run(round(first.steps * factor), train)
        while (first.loss > loss) == (second.loss > loss):
            first, second = second, self.run(round(second.steps * factor), train)
        short, long = sorted([first, second], key=lambda each: each.steps)
        share = (short.loss - loss) / (short.loss - long.loss)
        return Outcome(long.job, short.steps * math.pow(long.steps / short.steps, share), long.loss)
