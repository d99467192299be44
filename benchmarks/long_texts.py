"""Whole documents in windows, against their first window alone."""

from pathlib import Path

import typer

from benchmarks.rig import BERT_TINY, scratch
from raytrain.config.loading import job_from
from raytrain.pipeline.launchers import in_this_process
from raytrain.pipeline.runner import run_job
from raytrain.runs.callbacks import Callback


def main(file: Path, group: str = "family", seeds: int = 3, max_length: int = 128, model: str = BERT_TINY) -> None:
    """FILE has `text`, `label` and the column `group`, whose records stay on one side. Each seed has its own split."""
    for seed in range(seeds):
        data = {"train": file, "max_length": max_length, "split": {"test": 0.3, "group": group, "seed": seed}}
        train = {"epochs": 10, "batch_size": 8, "micro_batch": 8, "lr": 5e-4, "seed": seed}
        for options in ({"long_texts": "cut"}, {"long_texts": "windows", "max_windows": 12}):
            with scratch() as storage:
                keys = {"name": "documents", "storage": storage, "task": "classification", "model": model}
                job = job_from(keys | {"data": data, "train": train, "options": options})
                scores = run_job(job, Callback(), in_this_process).metrics["test"]
            print(f"seed {seed}, {options['long_texts']}: accuracy {scores['accuracy']:.3f}, ", end="")
            print(f"macro F1 {scores['macro_f1']:.3f}", flush=True)


if __name__ == "__main__":
    typer.run(main)
