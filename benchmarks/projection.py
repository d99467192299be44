"""Time to quality, goodput and the head's load for 32 nodes of 8 GPUs. All but the coordinator's is worked out."""

import time
from dataclasses import dataclass
from pathlib import Path

import psutil
import ray
import typer

from raytrain.cluster.connection import attached
from raytrain.cluster.coordinator import Coordinator
from raytrain.cluster.local.cluster import LocalCluster
from raytrain.config.loading import job_from
from raytrain.config.train import Islands
from raytrain.distributed.failure_detector import FailureDetector
from raytrain.distributed.messages import Heartbeat, PollRequest, Report, StateVersion
from raytrain.distributed.strategies.elastic import ElasticStrategy
from raytrain.models.hf import meta_model
from raytrain.runs.events import StepMetrics
from raytrain.tasks.core.loading import resolve_model
from raytrain.training.flops import FlopCounter, peak_flops

NODES, WORKERS = 32, 256
JOBS = Path(__file__).parents[1] / "jobs"


@dataclass(frozen=True)
class Step:
    title: str
    parameters: int
    flops: float
    micro_batches: int
    """Of each worker."""
    count: int
    """How many such steps the recipe makes."""


def steps_of(name: str, targets_per_token: float) -> list[Step]:
    job = job_from(JOBS / f"{name}.yaml")
    model_spec, found = resolve_model(job), []
    arithmetic = FlopCounter.of(meta_model(model_spec.task.head, model_spec.config))
    for each in job.train.phases or [job.train]:
        length, batch = getattr(each, "max_length", job.data.max_length), each.batch_size
        flops = arithmetic.flops(batch, batch * length, batch * length * targets_per_token)
        passes = max(batch // each.micro_batch // WORKERS, 1)
        count = round(job.train.steps * getattr(each, "share", 1))
        found.append(Step(f"{name}, {batch:,} x {length}", model_spec.parameters, flops, passes, count))
    return found


def coordinators_load(rounds: int = 10) -> float:
    """The share of a core that the real actor needs, with all in one view and a step reported in each beat."""
    with LocalCluster(cpus=0) as cluster, attached(cluster.address):
        actor = ray.remote(num_cpus=0)(Coordinator).remote(ElasticStrategy(), WORKERS, WORKERS)
        process = psutil.Process(ray.get(actor.__ray_call__.remote(lambda _: psutil.Process().pid)))
        view = None
        while view is None:
            actor.poll.remote(PollRequest())
            view = ray.get([actor.heartbeat.remote(Heartbeat(f"w{n}", phase="ready")) for n in range(WORKERS)])[0].view
        began, interval = sum(process.cpu_times()[:2]), FailureDetector(WORKERS).interval
        for step in range(1, rounds + 1):
            version = StateVersion(view.generation, step)
            reports = (Report(version, StepMetrics(step=step)),)
            state = {"phase": "working", "generation": view.generation, "version": version, "reports": reports}
            for number in range(WORKERS):
                assert ray.get(actor.heartbeat.remote(Heartbeat(f"w{number}", **state))).view == view
                time.sleep(interval / WORKERS / 2)
        return (sum(process.cpu_times()[:2]) - began) / (rounds * interval)


def main(
    gigabits: float = 10,
    link_share: float = typer.Option(0.95, help="Of the link's rate that an all-reduce gets; see benchmarks.exchange."),
    mfu: float = 0.43,
    node_hours: float = typer.Option(8, help="How long a node lasts."),
    regroup_seconds: float = typer.Option(10, help="For NCCL to connect a new group."),
    token_cost: float = typer.Option(3, help="Of islands, against DDP; see benchmarks.islands."),
    head_megabytes: tuple[int, int] = typer.Option(
        (703, 136), help="Idle, and for each replica; see benchmarks.overheads."
    ),
) -> None:
    bytes_per_second = gigabits * 1e9 / 8 * link_share
    for step in steps_of("bert-large", 0.15) + steps_of("roberta-base", 0.15) + steps_of("gpt2-small", 1):
        for card in ("T4", "A100"):
            compute = step.flops / (WORKERS * peak_flops(card) * mfu)
            hidden = compute / step.micro_batches * 2 / 3  # the last backward pass
            ring = {bits: 2 * (NODES - 1) / NODES * step.parameters * bits / 8 / bytes_per_second for bits in (32, 16)}
            seconds = {bits: compute + max(each - hidden, 0) for bits, each in ring.items()}
            enough = gigabits * ring[16] / (compute / 0.9 - compute + hidden)
            # A loss is noticed by silence and wastes a step. The newcomer then takes weights and both moments.
            noticing = FailureDetector(WORKERS, seconds[16]).silence_limit(corroborated=False) + seconds[16]
            pause = noticing + 2 * regroup_seconds + 12 * step.parameters / bytes_per_second
            # A round sends the weights and the second moments, and hides nothing.
            on_islands = compute + 2 * ring[16] / Islands().steps
            hours = step.count / 3600
            print(
                f"{step.title}, {card}: {seconds[16] * hours:.1f} h, or {token_cost * on_islands * hours:.1f} h on "
                f"islands, which break even at {seconds[16] / on_islands:.1f} times the tokens"
            )
            print(
                f"{step.title}, {card}: compute {compute:.2f} s; scaling {compute / seconds[32]:.0%}, or "
                f"{compute / seconds[16]:.0%} in 16 bits; 90% needs {enough:.0f} Gb/s; "
                f"goodput {1 - pause * NODES / node_hours / 3600:.1%}"
            )
    print(f"The head holds {(head_megabytes[0] + NODES * head_megabytes[1]) / 1000:.1f} GB")
    print(f"The coordinator needs {coordinators_load():.0%} of a core")


if __name__ == "__main__":
    typer.run(main)
