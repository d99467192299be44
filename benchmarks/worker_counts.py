"""One job on 1, 2 and 3 Ray workers, with dropout on: how far apart the losses and the weights end up."""

from pathlib import Path

import typer

import raytrain
from benchmarks.rig import clauses_job, lines, scratch
from raytrain.cluster.connection import attached
from raytrain.cluster.local.cluster import LocalCluster
from raytrain.commands.drill import weights_digest


def main(data: Path, steps: int = 102) -> None:
    """DATA is the folder that benchmarks.cuad_clauses wrote."""
    with scratch() as storage, LocalCluster(cpus=3) as cluster, attached(cluster.address):
        for exact in (False, True):
            keys = {"train.steps": steps, "train.exact": exact}
            jobs = [clauses_job(data, storage, f"{exact}-{n}", keys | {"cluster.workers": n}) for n in (1, 2, 3)]
            digests = {weights_digest(raytrain.run(job)) for job in jobs}
            losses = zip(*([line["loss"] for line in lines(job)] for job in jobs), strict=True)
            gap = max(max(step) - min(step) for step in losses)
            print(f"exact={exact}: losses differ by at most {gap:.1e}; same bytes: {len(digests) == 1}", flush=True)


if __name__ == "__main__":
    typer.run(main)
