"""A rehearsal of preemption on this machine: one job run undisturbed, and again while its nodes are killed."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from raytrain.config.job import Job
from raytrain.config.loading import job_from
from raytrain.errors import InputError
from raytrain.pipeline.results import Result
from raytrain.pipeline.running import Train, in_this_process, run_job
from raytrain.storage import locate
from raytrain.storage.location import file_digest
from raytrain.training.journal import Journal, Watcher
from raytrain.training.logs import METRICS, read_lines
from raytrain.training.workload import Workload


@dataclass(frozen=True)
class Drill:
    undisturbed: Result
    preempted: Result
    stalls: list[float]
    """Seconds from each kill to the first step that the survivors committed."""
    digests: tuple[str, str]
    """The SHA-256 of each run's weights."""

    @property
    def same_weights(self) -> bool:
        return self.digests[0] == self.digests[1]


@dataclass
class Preempting:
    """A venue: a head node with no workers, and `nodes` nodes that are killed on a schedule."""

    nodes: int
    kills: int
    every: float
    killed_at: list[float] = field(default_factory=list)

    @contextmanager
    def __call__(self, job: Job, show_worker_output: bool) -> Iterator[tuple[Job, Train]]:
        from raytrain.cluster.connection import attached
        from raytrain.cluster.driver import drive
        from raytrain.cluster.local import LocalCluster
        from raytrain.cluster.preemptor import Preemptor

        def train(workload: Workload, journal: Journal, stopping: Callable[[], bool]) -> None:
            def between_polls() -> bool:  # only the driver's thread may write to the journal
                for instant in preemptor.killed_at[len(self.killed_at) :]:
                    self.killed_at.append(instant)
                    journal.record({"event": "killed", "time": instant})
                return stopping()

            def workers() -> int:
                status = journal.status
                return status.workers * (status.state == "training" and 0 < status.step < status.total_steps)

            with preemptor.preempting(workers):
                drive(workload, journal, between_polls)

        with LocalCluster(cpus=0) as cluster:
            preemptor = Preemptor(cluster, self.nodes, self.kills, self.every, job.train.seed)
            with attached(cluster.address, show_worker_output):
                yield job.with_values("cluster", gpus=0, threads=1, backend="gloo"), train


def run_drill(job: Job, watcher: Watcher, nodes: int, kills: int, every: float) -> Drill:
    if not job.trains:
        raise InputError(f"This job only makes its {job.chore}, and has no workers to kill. Drill one that trains.")
    if job.train.zero:
        raise InputError("A drill needs train.exact, which cannot hold under train.zero. Add train.zero=0.")
    cluster = {"workers": [1, nodes], "gpus": 0, "threads": 1}
    job = job_from(job, {"train.exact": True, "cluster": cluster})
    watcher.note("Reading the model and the data")
    from raytrain.pipeline.plan import make_plan  # this brings torch in, which takes seconds

    if (most := make_plan(job).job.cluster.workers[1]) < nodes:
        raise InputError(f"A step has work for only {most} of the {nodes} nodes. Lower train.micro_batch.")
    names = (f"{job.name[:100]}-drill-{number}" for number in itertools.count(1))
    name = next(name for name in names if not (locate(job.storage) / name).files())
    venue = Preempting(nodes, kills, every)
    preempted = run_job(job_from(job, {"name": name}), watcher, venue)
    stalls = stalls_after(venue.killed_at, preempted.folder)
    if not stalls:
        raise InputError("The run ended before a node was killed. Give it more steps, or lower --every.")
    alone = job_from(job, {"name": f"{name}-undisturbed", "cluster.workers": 1})
    undisturbed = run_job(alone, watcher, in_this_process)
    return Drill(undisturbed, preempted, stalls, (weights_digest(undisturbed), weights_digest(preempted)))


def stalls_after(kills: list[float], run: str) -> list[float]:
    """A step that the old group finished just after a kill does not end the stall; the new group's first does."""
    lines = read_lines(locate(run) / METRICS)
    restarts = [line["time"] for line in lines if "paused" in line]
    return [min(later) - kill for kill in kills if (later := [time for time in restarts if time > kill])]


def weights_digest(result: Result) -> str:
    return file_digest((locate(result.model) / "model.safetensors").fetch())
