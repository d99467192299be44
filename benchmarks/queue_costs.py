"""How soon a run that holds the whole cluster makes room for an urgent job, and what that costs it."""

import statistics
import subprocess
import sys
import time
from collections import defaultdict
from pathlib import Path

import ray
import typer

import raytrain
from benchmarks.rig import ENDLESS, Observed, clauses_job, lines, same_as_undisturbed, scratch, wait_until
from raytrain import Job, Status
from raytrain.cluster.connection import attached
from raytrain.cluster.local.cluster import LocalCluster
from raytrain.service.queue import Queue
from raytrain.storage import locate


def status(job: Job) -> Status:
    found = raytrain.status(Path(job.storage, job.name))
    assert isinstance(found, Status) and found.state != "failed", found
    return found


def trains_on(job: Job, workers: int) -> bool:
    found = status(job)
    return (found.state, found.workers) == ("training", workers) and found.step > 0


def interrupt(long: Job, urgent: Job, seconds: dict[str, list[float]]) -> None:
    """Submit an urgent job, and time each thing that follows until the long run has both its workers again."""
    left = 2 - urgent.cluster.least_workers
    kind = "shrink" if left else "pause"
    raytrain.submit(urgent, priority=1)
    arrival = Queue(locate(long.storage)).tickets()[urgent.name].arrival
    wait_until(lambda: ray.available_resources().get("CPU", 0) == 2 - left)
    seconds[f"{kind}: from the arrival until Ray has the CPUs free"].append(time.time() - arrival)
    wait_until(lambda: ray.available_resources().get("CPU", 0) == 0)
    placed = time.time()
    seconds[f"{kind}: until the urgent job has its workers placed"].append(placed - arrival)
    wait_until(lambda: status(urgent).state == "finished")
    finished = time.time()
    seconds[f"{kind}: until the urgent job's first step"].append(lines(urgent)[0]["time"] - arrival)
    wait_until(lambda: trains_on(long, 2))
    seconds[f"{kind}: from the urgent job's end until the run has two workers"].append(time.time() - finished)
    if left:
        shrunk = next(line for line in lines(long) if line["time"] > arrival and line["workers"] == 1)
        seconds["shrink: from the arrival until the run has made a step on one worker"].append(shrunk["time"] - arrival)
        seconds["shrink: the run's pause"].append(shrunk["paused"])


def main(data: Path, rounds: int = 5) -> None:
    seconds: dict[str, list[float]] = defaultdict(list)
    with scratch() as storage, LocalCluster(cpus=0, dashboard=True) as cluster, attached(cluster.address):
        for node in [cluster.add_node() for _ in range(2)]:
            node.wait_until_up()
        command = ["env", f"RAY_ADDRESS={cluster.dashboard}", sys.executable, "-m", "raytrain", "scheduler", storage]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as scheduler:
            try:
                long = clauses_job(data, storage, "long", ENDLESS | {"cluster.workers": [1, 2], "train.exact": True})
                raytrain.submit(long)
                wait_until(lambda: trains_on(long, 2))
                for number, workers in enumerate([1] * rounds + [2] * (rounds // 2)):
                    keys = {"train.steps": 5, "cluster.workers": workers}
                    interrupt(long, clauses_job(data, storage, f"urgent-{number}", keys), seconds)
                raytrain.stop(Path(storage, "long"))
            finally:
                scheduler.terminate()
        for name, each in seconds.items():
            print(f"{name}: median {statistics.median(each):.1f} s, longest {max(each):.1f} s, of {len(each)}")
        stopped = Observed(long)
        stopped.latest = status(long)
        print(f"{stopped.latest.step:,} steps, {stopped.latest.steps_redone} redone")
        print(f"The same as undisturbed: {same_as_undisturbed(stopped)}")


if __name__ == "__main__":
    typer.run(main)
