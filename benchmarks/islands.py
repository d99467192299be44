"""The time to one held-out loss on a slow link: DDP, DDP with larger batches, and islands."""

import itertools
import statistics
import uuid
from pathlib import Path
from typing import Any

import typer

import raytrain
from benchmarks.exchange import ddp_ends
from benchmarks.network import Host, start_again_in_isolation, two_hosts
from benchmarks.rig import lines, scratch
from benchmarks.time_to_loss import Outcome, Study
from raytrain.config.loading import dump_job, job_from
from raytrain.pipeline.plan import make_plan

BATCH, STEPS = 32, 500
LARGER = {128: 240, 256: 180}
"""For each larger batch, the steps at which its rate is tuned."""
ROUND = 30
SLOWER = 10
"""The link is slowed until an exchange takes this many times a step's compute."""


def batch_of(size: int, lr: float) -> dict[str, Any]:
    return {"batch_size": size, "micro_batch": size // 2, "lr": lr, "optimizer": "adamw"}


def islands_of(count: int, momentum: float) -> dict[str, Any]:
    return batch_of(BATCH, 5e-3) | {"islands": {"count": count, "steps": ROUND, "outer_momentum": momentum}}


def steps_needed(study: Study) -> dict[str, Outcome]:
    """Return the shortest run of each method that reaches the loss of a tuned DDP. No link is involved."""
    usual = study.run(STEPS, study.best(STEPS, [batch_of(BATCH, lr) for lr in (2.5e-3, 5e-3, 1e-2)]))
    found = {f"DDP, batches of {BATCH}": usual}
    for size, steps in LARGER.items():
        tuned = study.best(steps, [batch_of(size, lr) for lr in (5e-3, 1e-2)])
        found[f"DDP, batches of {size}"] = study.reaching(usual.loss, steps, tuned)
    for count, steps in {2: 600, 8: 900}.items():
        tuned = study.best(steps, [islands_of(count, momentum) for momentum in (0, 0.5)])
        found[f"{count} islands"] = study.reaching(usual.loss, steps, tuned)
    return found


def ddp_seconds(job: raytrain.Job, hosts: list[Host], *variants: str) -> list[float]:
    """Return the median seconds of a step, over a few."""
    job = job_from(job, {"name": uuid.uuid4().hex, "train.steps": 16})
    Path(job.storage, job.name).mkdir()
    Path(job.storage, job.name, "job.yaml").write_text(dump_job(job))
    runs = ddp_ends(job, hosts, list(variants))
    return [statistics.median(b - a for a, b in itertools.pairwise(ends)) for ends in runs]


def island_seconds(needed: Outcome, hosts: list[Host], exchange: str) -> float:
    """Return the mean seconds of a step after the first round. With an island for each host, the whole run is made."""
    count = round(needed.steps) if needed.job.train.islands.count == len(hosts) else 5 * ROUND
    keys = {"name": uuid.uuid4().hex, "train.steps": count, "train.exchange": exchange, "cluster.workers": len(hosts)}
    loss = raytrain.run(job := job_from(needed.job, keys)).metrics["dev"]["loss"]
    steps = lines(job)
    print(f"  on the link, in {exchange}, {count} steps end at a loss of {loss:.3f}")
    return (steps[-1]["time"] - steps[ROUND - 1]["time"]) / (count - ROUND)


def main(
    text: Path, storage: str | None = None, link: bool = True, isolated: bool = typer.Option(False, hidden=True)
) -> None:
    """TEXT has a document on each line. The link needs Linux, `ip`, `tc`, and BERT-Tiny in the hub's cache."""
    if link and not isolated:
        start_again_in_isolation()
    with scratch() as temporary:
        needed = steps_needed(Study(text, storage or temporary, "gpt2"))
        for name, each in needed.items():
            tokens = each.steps * each.job.train.batch_size / (STEPS * BATCH)
            print(f"{name}: {each.steps:.0f} steps, {tokens:.2f} times the tokens", flush=True)
        if not link:
            return
        with two_hosts() as hosts:
            usual = next(iter(needed.values())).job
            (compute,) = ddp_seconds(usual, hosts, "kernels")
            bits = 32 * make_plan(usual).model_spec.parameters
            for host in hosts:
                host.limit(f"{bits / (SLOWER * compute):.0f}bit", burst="16kb")
            (bare,) = ddp_seconds(usual, hosts, "bare")
            print(f"With no limit a step takes {compute * 1e3:.0f} ms. An exchange now takes {bare * 1e3:.0f} ms.")
            for name, each in needed.items():
                if each.job.train.islands:
                    seconds = [island_seconds(each, hosts, exchange) for exchange in ("fp32", "bf16")]
                else:
                    seconds = ddp_seconds(each.job, hosts, "kernels", "kernels+16")
                whole, half = (each.steps * step for step in seconds)
                print(f"{name}: {whole:.1f} s to the loss, or {half:.1f} s in 16 bits", flush=True)


if __name__ == "__main__":
    typer.run(main)
