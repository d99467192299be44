"""Seconds from the command to its first step: on an embedded cluster, on one that is up, and with no Ray at all."""

import os
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from pathlib import Path

import typer

from benchmarks.rig import clauses_job, lines, scratch
from raytrain.cluster.local.cluster import LocalCluster
from raytrain.config.loading import dump_job

COMMAND = ["-m", "raytrain", "run"]
WITH_NO_RAY = """
import sys
from raytrain.config.loading import job_from
from raytrain.pipeline.launchers import in_this_process
from raytrain.pipeline.runner import run_job
from raytrain.runs.callbacks import Callback
run_job(job_from(sys.argv[1]), Callback(), in_this_process)
"""


def seconds_to_start(data: Path, arguments: list[str], **environment: str) -> float:
    with scratch() as storage:
        job, file = clauses_job(data, storage, "job", {"train.steps": 1}), Path(storage, "job.yaml")
        file.write_text(dump_job(job))
        began = time.time()
        subprocess.run(
            [sys.executable, *arguments, file], env=os.environ | environment, check=True, capture_output=True
        )
        return lines(job)[0]["time"] - began


def main(data: Path, rounds: int = 3) -> None:
    """DATA is the folder that benchmarks.cuad_clauses wrote. Its tokenizing is counted."""
    seconds = defaultdict(list)
    for _ in range(rounds):
        seconds["no Ray"].append(seconds_to_start(data, ["-c", WITH_NO_RAY]))
        seconds["an embedded cluster"].append(seconds_to_start(data, COMMAND))
        with LocalCluster(cpus=1) as cluster:
            seconds["a cluster that is up"].append(seconds_to_start(data, COMMAND, RAY_ADDRESS=cluster.address))
    for name, own in seconds.items():
        print(f"{name}: {statistics.median(own):.1f} s ({min(own):.1f} to {max(own):.1f})")


if __name__ == "__main__":
    typer.run(main)
