"""SIGKILL for one of two Ray nodes at random instants: raytrain beside Ray Train's own elastic mode."""

import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import typer

from benchmarks import ray_train_elastic
from benchmarks.rig import ENDLESS, Observed, apart, clauses_job, same_as_undisturbed, scratch, wait_until
from raytrain.cluster.connection import attached
from raytrain.cluster.local.cluster import LocalCluster
from raytrain.cluster.local.fault_injector import FaultInjector
from raytrain.commands.drill import stalls_after


def kill_nodes(cluster: LocalCluster, run: Any, kills: int, every: float, then_for_good: bool) -> list[float]:
    """A new node starts at each kill, except at a last one `then_for_good`. Returns the instants."""
    preemptor = FaultInjector(cluster, 2, kills, every)
    with preemptor.injecting(run.workers):
        wait_until(run.workers)
        end = time.monotonic() + kills * every
        wait_until(lambda: len(preemptor.faults) == kills, seconds=600 * kills)
        wait_until(lambda: run.workers() < 2)
        run.wait_for_steps(2)
        time.sleep(max(end - time.monotonic(), 0))
    killed_at = [fault.time for fault in preemptor.faults]
    if then_for_good:
        killed_at.append(time.time())
        cluster.nodes[-1].kill()
        run.wait_for_steps(1)
    return killed_at


def ours(data: Path, kills: int, every: float, exact: bool) -> str:
    keys = {"train.exact": exact, "data.dev": "dev.jsonl", "cluster.workers": [1, 2], "checkpoint.every": "10s"}
    with scratch() as storage:
        run = Observed(clauses_job(data, storage, "preempted", ENDLESS | keys))
        with LocalCluster(cpus=0) as cluster, attached(cluster.address):
            killed_at = run.run_through(lambda: kill_nodes(cluster, run, kills, every, then_for_good=not every))
        stalls, status = stalls_after(killed_at, f"{storage}/preempted"), run.latest
        said = _stalls(stalls) if not every else f"{len(stalls)} kills, goodput {status.goodput:.1%}"
        said += f"; {status.steps_redone} of {status.step:,} steps redone; {status.preemptions} workers seen lost"
        return said + (f"; the same bytes as undisturbed: {same_as_undisturbed(run)}" if exact else "")


def theirs(data: Path, kills: int, tuned: bool) -> str:
    with scratch() as storage:
        run = ray_train_elastic.Run(data, Path(storage), tuned)
        with LocalCluster(cpus=0) as cluster, attached(cluster.address):
            run.start()
            killed_at = kill_nodes(cluster, run, kills, 0, then_for_good=True)
        return f"{_stalls(run.stalls_after(killed_at))}; {run.steps_redone()} steps redone"


def _stalls(stalls: list[float]) -> str:
    *replaced, for_good = stalls
    return (
        f"{len(replaced)} kills with a new node: median stall {statistics.median(replaced):.2f} s "
        f"({min(replaced):.2f} to {max(replaced):.2f}); 1 with none: {for_good:.2f} s"
    )


def _report(title: str, measure: Callable[..., str], *arguments: object) -> None:
    print(f"{title}: {apart(measure, *arguments)}", flush=True)


def main(data: Path, kills: int = 20, peer_kills: int = 3, minutes: int = 6) -> None:
    """DATA is the folder that benchmarks.cuad_clauses wrote. An option of 0 leaves its part out."""
    if kills:
        _report("raytrain, train.exact", ours, data, kills, 0, True)
    if peer_kills:
        _report("Ray Train elastic, defaults", theirs, data, peer_kills, False)
        _report("Ray Train elastic, tuned", theirs, data, peer_kills, True)
    if minutes:
        _report("raytrain, a kill every 60 s", ours, data, minutes, 60, False)


if __name__ == "__main__":
    typer.run(main)
