"""The step time of two workers on two hosts, beside DDP's: on a link with no limit, and then on a slow one."""

import json
import os
import statistics
import subprocess
import sys
import uuid
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path

import typer

import raytrain
from benchmarks.network import Host, start_again_in_isolation, two_hosts
from benchmarks.rig import MINILM, clauses_job, lines, scratch
from raytrain.config.loading import job_from

WARM_UP = 2
OURS = {"raytrain": {}, "raytrain, exact": {"train.exact": True}, "raytrain, 16 bits": {"train.exchange": "bf16"}}
DDP = {"DDP": "plain", "DDP with raytrain's kernels": "kernels", "DDP with those, 16 bits": "kernels+16"}
DDP["a bare all-reduce"] = "bare"


def ddp_ends(job: raytrain.Job, hosts: list[Host], variants: list[str]) -> list[list[float]]:
    file, store = f"{job.storage}/{job.name}/job.yaml", f"{job.storage}/store-{uuid.uuid4().hex}"
    with ExitStack() as stack:
        for rank, host in enumerate(hosts):
            command = [*host.inside, sys.executable, "-m", "benchmarks.ddp", file, str(rank), store, *variants]
            environment = os.environ | {"GLOO_SOCKET_IFNAME": "eth0"}
            last = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, env=environment))
        return json.loads(last.communicate()[0])


def compare(link: str, job: raytrain.Job, hosts: list[Host], names: list[str], rounds: int) -> None:
    seconds, losses, theirs = defaultdict(list), {}, [name for name in names if name in DDP]
    for _ in range(rounds):
        ends = {}
        for name in filter(OURS.__contains__, names):
            raytrain.run(
                job := job_from(
                    job, {"train.exact": False, "train.exchange": "fp32", "name": uuid.uuid4().hex} | OURS[name]
                )
            )
            ends[name], losses[name] = [line["time"] for line in lines(job)], lines(job)[-1]["loss"]
        ends |= zip(theirs, ddp_ends(job, hosts, [DDP[name] for name in theirs]), strict=True)
        for name, times in ends.items():
            seconds[name].append((times[-1] - times[WARM_UP - 1]) / (len(times) - WARM_UP))
    for name, own in seconds.items():
        ratios = [a / b for a, b in zip(own, seconds["DDP with raytrain's kernels"], strict=True)]
        figures = (
            f"{statistics.median(own):.2f} s, {statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
        )
        print(f"{link}, {name}: {figures}" + (f"; last loss {losses[name]:.5f}" if name in losses else ""), flush=True)


def main(
    data: Path, rate: str = "1gbit", steps: int = 14, rounds: int = 3, isolated: bool = typer.Option(False, hidden=True)
) -> None:
    """DATA is the folder that benchmarks.cuad_clauses wrote. Needs Linux, `ip`, `tc`, and MiniLM in the hub's cache."""
    if not isolated:
        start_again_in_isolation()
    keys = {"model": MINILM, "data.max_length": 256, "train.steps": steps, "train.lr": 5e-5, "cluster.workers": 2}
    with scratch() as storage, two_hosts() as hosts:
        job = clauses_job(data, storage, "job", keys)
        compare(
            "no limit", job, hosts, [name for name in OURS | DDP if "16" not in name and "bare" not in name], rounds
        )
        for host in hosts:
            host.limit(rate)
        compare(rate, job, hosts, [name for name in OURS | DDP if name not in ("raytrain, exact", "DDP")], rounds)


if __name__ == "__main__":
    typer.run(main)
