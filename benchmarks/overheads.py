"""What fault tolerance costs while nothing fails: memory on the head node, and the time that a save takes away."""

import statistics
from pathlib import Path

import typer

import raytrain
from benchmarks.rig import ENDLESS, Observed, clauses_job, lines, scratch
from raytrain.cluster.connection import attached
from raytrain.cluster.local.cluster import LocalCluster
from raytrain.cluster.local.node_supervisor import FORK_WORKERS, processes_of

SYNCHRONOUS = "benchmarks.synchronous_saves:MaskedLanguageModel"
REPLICAS = 4
WINDOW = 4
"""Steps within which a save is over. Each save is charged with all that they lose, beside as many without one."""


def head_megabytes(data: Path, storage: str, replicas: int, forking: str) -> float:
    """Private memory, since shared libraries are paid for once."""
    run = Observed(clauses_job(data, storage, f"head-{replicas}-{forking}", ENDLESS | {"cluster.workers": replicas}))

    def measure() -> float:
        run.wait_for_steps(replicas)
        return sum(process.memory_full_info().uss for process in processes_of(cluster.nodes[0].process.pid)) / 1e6

    with LocalCluster(cpus=0, settings=lambda _: {FORK_WORKERS: forking}) as cluster, attached(cluster.address):
        cluster.add_node(cpus=replicas)
        return float(run.run_through(measure))


def seconds_lost_to_a_save(data: Path, storage: str, name: str, task: str) -> tuple[float, float]:
    """How long training stands still for the copy, and all the time that it loses, to shared cores too.

    Masked LM has blocks of one size, so its steps all cost the same. One core is left free for the writing.
    """
    keys = {"task": task, "train.batch_size": 8, "train.steps": 2 * WINDOW * 50, "checkpoint.every": 2 * WINDOW}
    job = clauses_job(data, storage, name, keys | {"cluster.threads": 1})
    raytrain.run(job)
    ended = {line["step"]: line["time"] for line in lines(job)}
    saves = range(4 * WINDOW, len(ended) - WINDOW, 2 * WINDOW)
    held = statistics.median(line["held_seconds"] for line in lines(job, "events") if line["event"] == "saved")
    return held, statistics.median(ended[step + WINDOW] - 2 * ended[step] + ended[step - WINDOW] for step in saves)


def main(data: Path, head: bool = True) -> None:
    """DATA is the folder that benchmarks.cuad_clauses wrote."""
    with scratch() as storage:
        held, lost = seconds_lost_to_a_save(data, storage, "background", "mlm")
        _, synchronous = seconds_lost_to_a_save(data, storage, "synchronous", SYNCHRONOUS)
        print(f"A synchronous save costs {synchronous * 1e3:.0f} ms")
        for what, seconds in {"holds training up for": held, "costs, in all,": lost}.items():
            print(f"One in the background {what} {seconds * 1e3:.0f} ms: {seconds / synchronous:.2f}", flush=True)
        for forking in ("off", "on") if head else ():
            one, several = (head_megabytes(data, storage, replicas, forking) for replicas in (1, REPLICAS))
            print(
                f"With forking {forking}, the head holds {one:.0f} MB with 1 replica and {several:.0f} MB with "
                f"{REPLICAS}: {(several - one) / (REPLICAS - 1):.0f} MB each"
            )


if __name__ == "__main__":
    typer.run(main)
