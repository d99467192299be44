"""A rehearsal on this machine: one job run undisturbed, and again while its nodes are killed and its workers fail."""

import dataclasses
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
from raytrain.pipeline.launchers import TrainFunction, in_this_process
from raytrain.pipeline.runner import run_job
from raytrain.runs.callbacks import Callback
from raytrain.runs.events import FaultInjected, NodeKilled
from raytrain.runs.logs import read_steps
from raytrain.runs.result import Result
from raytrain.runs.writer import RunWriter
from raytrain.storage import locate
from raytrain.storage.location import file_digest
from raytrain.training.run_spec import RunSpec

_SAVES_UNDER_CORRUPTION = "10s"


@dataclass(frozen=True)
class Drill:
    """The results of a drill's two runs, and what its faults cost."""

    undisturbed: Result
    preempted: Result
    stalls: dict[str, list[float | None]]
    """For each kind of fault, the seconds from each one to the next group's first step. None if the group went on."""
    digests: tuple[str, str]
    """The SHA-256 of each run's weights."""

    @property
    def same_weights(self) -> bool:
        return self.digests[0] == self.digests[1]


@dataclass
class FaultyLauncher:
    """A launcher with a head node that has no workers, and `nodes` nodes that meet `count` faults on a schedule."""

    nodes: int
    count: int
    every: float
    kinds: Sequence[str]
    stalls: dict[str, list[float | None]] = field(default_factory=dict)

    @contextmanager
    def __call__(self, job: Job, show_worker_output: bool) -> Iterator[tuple[Job, TrainFunction]]:
        from raytrain.cluster.connection import attached
        from raytrain.cluster.driver import drive
        from raytrain.cluster.local.fault_injector import Fault, FaultInjector, drill_cluster

        def train(run_spec: RunSpec, run_writer: RunWriter, stop_requested: Callable[[], bool]) -> None:
            recorded: list[Fault] = []

            def measure_last_stall() -> None:
                """A stall is measured before the next fault, which could have its steps redone."""
                if recorded:
                    fault = recorded[-1]
                    found = stalls_after([fault.time], str(run_spec.run))
                    self.stalls.setdefault(fault.kind, []).append(found[0] if found else None)

            def between_polls() -> bool:  # only the driver's thread may write to the run's logs
                for fault in injector.faults[len(recorded) :]:
                    measure_last_stall()
                    recorded.append(fault)
                    event = NodeKilled() if fault.kind == "kill" else FaultInjected(fault=fault.kind)
                    run_writer.record(dataclasses.replace(event, time=fault.time))
                return stop_requested()

            def training_workers() -> int:
                status = run_writer.status
                under_way = status.state == "training" and 0 < status.step < status.total_steps
                return status.workers if under_way else 0

            with injector.injecting(training_workers):
                drive(run_spec, run_writer, between_polls)
            measure_last_stall()

        with drill_cluster() as cluster:
            injector = FaultInjector(cluster, self.nodes, self.count, self.every, job.train.seed, self.kinds)
            with attached(cluster.address, show_worker_output):
                yield job.with_values("cluster", gpus=0, threads=1, backend="gloo"), train


def kinds_from(text: str) -> list[str]:
    """Parse the value of `--faults`."""
    kinds = FAULTS if text.strip().lower() == "all" else text.lower().replace(",", " ").split()
    for kind in kinds or [""]:
        if kind not in FAULTS:
            raise InputError(f"--faults: there is no {kind!r}.{suggest(kind, FAULTS)} Use all, or {','.join(FAULTS)}.")
    return list(dict.fromkeys(kinds))


def run_drill(
    job: Job, callback: Callback, nodes: int, kills: int, every: float, kinds: Sequence[str] = ("kill",)
) -> Drill:
    """Run a job under at most `kills` faults, of all `kinds` together, and again undisturbed in this process."""
    if not job.trains:
        raise InputError(f"This job only makes its {job.kind}, and has no workers to kill. Drill one that trains.")
    strategy_for(job).check_drill(kinds)
    cluster = {"workers": [1, nodes], "gpus": 0, "threads": 1}
    job = job_from(job, {"train.exact": True, "cluster": cluster})
    if "corrupt" in kinds and "every" not in job.checkpoint.model_fields_set:  # a drill may be over in five minutes
        job = job_from(job, {"checkpoint.every": _SAVES_UNDER_CORRUPTION})
    callback.note("Reading the model and the data")
    from raytrain.pipeline.plan import make_plan  # this brings torch in, which takes seconds

    most = make_plan(job).job.cluster.most_workers
    if most < nodes:
        advice = "Raise train.islands.count" if job.train.islands else "Lower train.micro_batch"
        raise InputError(f"A step has work for only {most} of the {nodes} nodes. {advice}.")
    names = (f"{job.name[:100]}-drill-{number}" for number in itertools.count(1))
    name = next(name for name in names if not (locate(job.storage) / name).files())
    launcher = FaultyLauncher(nodes, kills, every, kinds)
    preempted = run_job(job_from(job, {"name": name}), callback, launcher)
    if not launcher.stalls:
        raise InputError("The run ended before its first fault. Give it more steps, or lower --every.")
    alone = job_from(job, {"name": f"{name}-undisturbed", "cluster.workers": 1})
    undisturbed = run_job(alone, callback, in_this_process)
    return Drill(undisturbed, preempted, launcher.stalls, (weights_digest(undisturbed), weights_digest(preempted)))


def stalls_after(kills: list[float], run: str) -> list[float]:
    """Return the seconds from each of these times to the end of the run's next stall, if one came.

    A step that the old group finished just after a kill does not end the stall; the new group's first does.
    """
    restarts = [metrics.time for metrics in read_steps(locate(run)) if metrics.paused is not None]
    stalls = []
    for kill in kills:
        later = [time for time in restarts if time > kill]
        if later:
            stalls.append(min(later) - kill)
    return stalls


def weights_digest(result: Result) -> str:
    return file_digest((locate(result.model) / "model.safetensors").fetch())
