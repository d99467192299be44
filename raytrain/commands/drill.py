"""A rehearsal on this machine: one job run undisturbed, and again while its nodes are killed and its workers fail."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from raytrain.config.job import Job
from raytrain.config.loading import job_from
from raytrain.config.validation import suggest
from raytrain.distributed.strategies import strategy_for
from raytrain.distributed.strategies.base import FAULTS
from raytrain.errors import InputError
from raytrain.pipeline.runner import Train, in_this_process, run_job
from raytrain.runs.jsonl import each_line
from raytrain.runs.logs import METRICS
from raytrain.runs.result import Result
from raytrain.runs.writer import Callback, RunWriter
from raytrain.storage import locate
from raytrain.storage.location import file_digest
from raytrain.training.run_spec import RunSpec

_SAVES_UNDER_CORRUPTION = "10s"


@dataclass(frozen=True)
class Drill:
    undisturbed: Result
    preempted: Result
    stalls: dict[str, list[float | None]]
    """By kind, the seconds from each fault to the first step of the next group. None if the group went on."""
    digests: tuple[str, str]
    """The SHA-256 of each run's weights."""

    @property
    def same_weights(self) -> bool:
        return self.digests[0] == self.digests[1]


@dataclass
class Preempting:
    """A venue: a head node with no workers, and `nodes` nodes that meet `count` faults on a schedule."""

    nodes: int
    count: int
    every: float
    kinds: Sequence[str]
    stalls: dict[str, list[float | None]] = field(default_factory=dict)

    @contextmanager
    def __call__(self, job: Job, show_worker_output: bool) -> Iterator[tuple[Job, Train]]:
        from raytrain.cluster.connection import attached
        from raytrain.cluster.driver import drive
        from raytrain.cluster.local.fault_injector import Fault, FaultInjector, drill_cluster

        def train(run_spec: RunSpec, run_writer: RunWriter, stopping: Callable[[], bool]) -> None:
            recorded: list[Fault] = []

            def measure_the_last() -> None:
                """It is measured before the next fault, which could have its steps redone."""
                for fault in recorded[-1:]:
                    found = stalls_after([fault.time], str(run_spec.run))
                    self.stalls.setdefault(fault.kind, []).append(found[0] if found else None)

            def between_polls() -> bool:  # only the driver's thread may write to the journal
                for fault in preemptor.faults[len(recorded) :]:
                    measure_the_last()
                    recorded.append(fault)
                    event = {"event": "killed"} if fault.kind == "kill" else {"event": "injected", "fault": fault.kind}
                    run_writer.record(event | {"time": fault.time})
                return stopping()

            def workers() -> int:
                status = run_writer.status
                return status.workers * (status.state == "training" and 0 < status.step < status.total_steps)

            with preemptor.injecting(workers):
                drive(run_spec, run_writer, between_polls)
            measure_the_last()

        with drill_cluster() as cluster:
            preemptor = FaultInjector(cluster, self.nodes, self.count, self.every, job.train.seed, self.kinds)
            with attached(cluster.address, show_worker_output):
                yield job.with_values("cluster", gpus=0, threads=1, backend="gloo"), train


def kinds_from(text: str) -> list[str]:
    kinds = FAULTS if text.strip().lower() == "all" else text.lower().replace(",", " ").split()
    for kind in kinds or [""]:
        if kind not in FAULTS:
            raise InputError(f"--faults: there is no {kind!r}.{suggest(kind, FAULTS)} Use all, or {','.join(FAULTS)}.")
    return list(dict.fromkeys(kinds))


def run_drill(
    job: Job, callback: Callback, nodes: int, kills: int, every: float, kinds: Sequence[str] = ("kill",)
) -> Drill:
    """`kills` is the most faults of all `kinds` together."""
    if not job.trains:
        raise InputError(f"This job only makes its {job.chore}, and has no workers to kill. Drill one that trains.")
    strategy_for(job).check_drill(kinds)
    cluster = {"workers": [1, nodes], "gpus": 0, "threads": 1}
    job = job_from(job, {"train.exact": True, "cluster": cluster})
    if "corrupt" in kinds and "every" not in job.checkpoint.model_fields_set:  # a drill may be over in five minutes
        job = job_from(job, {"checkpoint.every": _SAVES_UNDER_CORRUPTION})
    callback.note("Reading the model and the data")
    from raytrain.pipeline.plan import make_plan  # this brings torch in, which takes seconds

    if (most := make_plan(job).job.cluster.workers[1]) < nodes:
        raise InputError(f"A step has work for only {most} of the {nodes} nodes. Lower train.micro_batch.")
    names = (f"{job.name[:100]}-drill-{number}" for number in itertools.count(1))
    name = next(name for name in names if not (locate(job.storage) / name).files())
    launcher = Preempting(nodes, kills, every, kinds)
    preempted = run_job(job_from(job, {"name": name}), callback, launcher)
    if not launcher.stalls:
        raise InputError("The run ended before its first fault. Give it more steps, or lower --every.")
    alone = job_from(job, {"name": f"{name}-undisturbed", "cluster.workers": 1})
    undisturbed = run_job(alone, callback, in_this_process)
    return Drill(undisturbed, preempted, launcher.stalls, (weights_digest(undisturbed), weights_digest(preempted)))


def stalls_after(kills: list[float], run: str) -> list[float]:
    """A step that the old group finished just after a kill does not end the stall; the new group's first does."""
    restarts = [line["time"] for line in each_line(locate(run) / METRICS) if "paused" in line]
    return [min(later) - kill for kill in kills if (later := [time for time in restarts if time > kill])]


def weights_digest(result: Result) -> str:
    return file_digest((locate(result.model) / "model.safetensors").fetch())
