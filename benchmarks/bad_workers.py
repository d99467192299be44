"""What a hung worker and a slow one cost a run on two Ray nodes."""

import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import typer

from benchmarks.rig import (
    ENDLESS,
    MINILM,
    Observed,
    apart,
    clauses_job,
    lines,
    same_as_undisturbed,
    scratch,
    wait_until,
)
from raytrain.cluster.connection import attached
from raytrain.cluster.local.fault_injector import FaultInjector, drill_cluster, throttle, worker_on
from raytrain.commands.drill import stalls_after

SETTLING_STEPS = 5
"""Shares follow the median of five timings, which are each a step old."""


def hung(data: Path, count: int) -> str:
    keys = {"train.exact": True, "data.dev": "dev.jsonl", "cluster.workers": [1, 2]}
    with scratch() as storage:
        run = Observed(clauses_job(data, storage, "hung", ENDLESS | keys))
        with drill_cluster() as cluster, attached(cluster.address):
            preemptor = FaultInjector(cluster, 2, count, every=0, kinds=["hang"])

            def scenario() -> None:
                with preemptor.injecting(run.workers):
                    wait_until(lambda: run.latest.preemptions == count, seconds=600 * count)
                    run.wait_for_steps(1)

            run.run_through(scenario)
        stalls = stalls_after([fault.time for fault in preemptor.faults], f"{storage}/hung")
        return (
            f"{len(stalls)} hangs: median stall {statistics.median(stalls):.1f} s, longest {max(stalls):.1f} s; "
            f"{run.latest.steps_redone} steps redone; the same bytes as undisturbed: {same_as_undisturbed(run)}"
        )


def slow(data: Path, steps: int, exact: bool) -> str:
    """One run goes through all three conditions, and is compared by its time for a token."""
    keys = {"model": MINILM, "train.exact": exact, "cluster.workers": [1, 2], "cluster.threads": 1}
    with scratch() as storage:
        run = Observed(clauses_job(data, storage, "slow", ENDLESS | keys))

        def timed(workers: int) -> float:
            wait_until(lambda: run.workers() == workers)
            first = run.latest.step + SETTLING_STEPS
            wait_until(lambda: run.latest.step >= first + steps, seconds=3600)
            start, *rest = lines(run.job)[first - 1 : first + steps]
            assert {line["workers"] for line in rest} == {workers}
            return float((rest[-1]["time"] - start["time"]) / sum(line["tokens"] for line in rest))

        def scenario() -> list[float]:
            both = timed(2)
            straggler, over = worker_on(nodes[0]), []
            began, used = time.monotonic(), sum(straggler.cpu_times()[:2])
            with ThreadPoolExecutor(1) as pool:
                pool.submit(throttle, straggler, lambda: bool(over))
                try:
                    uneven = timed(2)
                finally:
                    over.append(True)
            share = (sum(straggler.cpu_times()[:2]) - used) / (time.monotonic() - began)
            nodes[0].kill()
            return [both, uneven, timed(1), share]

        with drill_cluster() as cluster, attached(cluster.address):
            nodes = [cluster.add_node(), cluster.add_node()]
            both, uneven, alone, share = run.run_through(scenario)
    return (
        f"the fast worker alone takes {1000 * alone:.2f} ms a token; with an equal one {both / alone:.2f} times that; "
        f"with one at a fifth of the speed {uneven / alone:.2f} times (it used {share:.0%} of a core)"
    )


def main(data: Path, hangs: int = 5, steps: int = 20, exact: bool = False) -> None:
    """DATA is the folder that benchmarks.cuad_clauses wrote. An option of 0 leaves its part out."""
    if hangs:
        print(f"BERT-Tiny: {apart(hung, data, hangs)}", flush=True)
    if steps:
        print(f"MiniLM: {apart(slow, data, steps, exact)}", flush=True)


if __name__ == "__main__":
    typer.run(main)
