"""Every stage of a job file over several seeds, with the interval of each score and of its gain over another stage."""

import time
from collections import defaultdict
from pathlib import Path
from typing import Annotated

import numpy as np
import torch
import typer
from scipy import stats

from raytrain.config.stages import jobs_from, with_models
from raytrain.pipeline.launchers import in_this_process
from raytrain.pipeline.multi_stage import run_jobs
from raytrain.runs.callbacks import Callback


class Warnings(Callback):
    def warn(self, text: str) -> None:
        print(f"warning: {text}", flush=True)


def main(
    file: Path,
    overrides: Annotated[list[str] | None, typer.Argument()] = None,
    seeds: int = 3,
    against: Annotated[str | None, typer.Option(help="The stage to take differences from.")] = None,
    metric: Annotated[list[str] | None, typer.Option(help="By default each task's first.")] = None,
    once: Annotated[list[str] | None, typer.Option(help="A stage whose first seed serves all.")] = None,
    name: str | None = None,
    split: str = "test",
) -> None:
    """Runs in this process, and resumes. A stage that lacks the split is scored on dev."""
    scores: dict[tuple[str, str], list[float]] = defaultdict(list)
    shared: dict[str, str] = {}
    for seed in range(seeds):
        own = [f"name={name or file.stem}-{seed}", f"train.seed={seed}", f"cluster.threads={torch.get_num_threads()}"]
        began = time.monotonic()
        jobs = jobs_from(file, [*own, *(overrides or ())])
        if shared:
            outputs = {job.stage: f"@{job.stage}" for job in jobs} | shared
            jobs = [with_models(job, outputs) for job in jobs if job.stage not in shared]
        result = run_jobs(jobs, Warnings(), in_this_process)
        shared = shared or {stage: result.stages[stage].output for stage in once or ()}
        for stage, found in (result.stages or {file.stem: result}).items():
            metrics = found.metrics.get(split) or found.metrics.get("dev") or {}
            for key in [each for each in metric or () if each in metrics] or list(metrics)[:1]:
                scores[stage, key].append(metrics[key])
            for number, source in enumerate(found.sources, 1):
                scores[stage, f"{source['metric']} on the data of model {number}"].append(source["after"])
        latest = ", ".join(f"{stage} {values[-1]:.4f}" for (stage, _), values in scores.items())
        print(f"seed {seed}, {time.monotonic() - began:.0f} s: {latest}", flush=True)
    for (stage, key), values in scores.items():
        line = f"{stage}, {key}: {interval(values)}"
        if stage != against and (against, key) in scores:
            line += f"; less {against}: {interval(np.subtract(values, scores[against, key]).tolist(), '+')}"
        print(line)


def interval(values: list[float], sign: str = "") -> str:
    """Return the mean, with its 95% interval by Student's t."""
    if len(values) == 1:
        return f"{values[0]:{sign}.3f}"
    return f"{np.mean(values):{sign}.3f} ± {stats.t.ppf(0.975, len(values) - 1) * stats.sem(values):.3f}"


if __name__ == "__main__":
    typer.run(main)
