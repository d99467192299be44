"""The interface of a strategy."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from raytrain.distributed.heartbeat import HeartbeatSender
from raytrain.distributed.messages import Heartbeat
from raytrain.distributed.protocols import StateMachine, Worker, WorkerContext
from raytrain.errors import InputError

if TYPE_CHECKING:
    import torch

    from raytrain.config.job import Cluster, Job
    from raytrain.runs.writer import RunWriter
    from raytrain.training.engines.base import Engine
    from raytrain.training.loop import Trainer
    from raytrain.training.run_spec import RunSpec

FAULTS = ("kill", "freeze", "hang", "slow", "corrupt")
"""The faults that `raytrain drill` can cause."""


@dataclass(frozen=True)
class Scaling:
    """How a job's workers are divided among Ray Train runs. Ray Train places, and restarts, each run as a whole."""

    runs: int
    """The number of Ray Train runs. Each has a controller process on the driver's node."""
    workers: tuple[int, int]
    """The fewest and the most workers of each run. If the two differ, Ray Train resizes a run by restarting it."""
    on_one_node: bool
    """Whether the workers of a run must share a node."""
    placement_seconds: int
    """How long Ray Train waits for a run's workers to be placed before it decides on their number again."""
    broadcasts: bool = True
    """Whether the workers use `WorkerContext.broadcast`, which takes one more process on the driver's node."""

    @classmethod
    def run_per_replica(cls, cluster: "Cluster", broadcasts: bool = True) -> "Scaling":
        """Give each replica a run of its own, so that losing one replica does not restart the others."""
        replicas = cluster.workers[1] // cluster.replica
        return cls(
            replicas, (cluster.replica, cluster.replica), on_one_node=True, placement_seconds=600, broadcasts=broadcasts
        )

    @classmethod
    def single_run(cls, cluster: "Cluster") -> "Scaling":
        """Put all workers into one run."""
        # After a loss, Ray Train first tries a group of the old size, so the wait for it is kept short.
        return cls(1, cluster.workers, on_one_node=False, placement_seconds=5)


class Strategy(ABC):
    """A way for the workers of a run to train together: its engine, its worker, its state machine and its scaling.

    A strategy never changes, and the driver sends it to the coordinator and to each worker. The coordinator and
    `raytrain check` must stay light, so a strategy's module imports torch and DeepSpeed only inside `engine` and
    `make_worker`. It never imports Ray.
    """

    lost_worker_costs_steps: bool
    """Whether the loss of one worker sends the run back to its last checkpoint."""
    uses_idle_workers: bool
    """Whether a worker with no micro-batch is still of use. If not, a job gets only as many workers as have work."""
    can_train_in_process: bool
    """Whether a job of one worker can train with no coordinator, as the trials of a sweep prefer to."""
    drill_faults: tuple[str, ...]
    """Those of `FAULTS` after which a run under `train.exact` ends with the same weights."""

    @abstractmethod
    def applies_to(self, job: "Job") -> bool:
        """Return whether the job asks for this strategy."""

    def for_job(self, job: "Job") -> "Strategy":
        """Return the strategy with whatever it must know of a job that it applies to."""
        return self

    @abstractmethod
    def scaling(self, cluster: "Cluster") -> Scaling:
        """Return how the workers are launched. `raytrain doctor` counts the driver's memory from this too."""

    @abstractmethod
    def make_state_machine(self, min_workers: int, max_workers: int, now: float) -> StateMachine:
        """Return the state machine for a coordinator that has just started or restarted."""

    @abstractmethod
    def engine(self) -> "type[Engine]":
        """Return the class that holds the model and its optimizer on each worker."""

    @abstractmethod
    def make_worker(self, run_spec: "RunSpec", heartbeat: HeartbeatSender, context: WorkerContext) -> Worker:
        """Load the model and the data, and return a worker that is ready to serve. Heartbeats are already going out."""

    def make_trainer(self, run_spec: "RunSpec", device: "torch.device") -> "Trainer":
        """Load the model and the data into the training loop."""
        from raytrain.training.loop import Trainer

        return Trainer(run_spec, device, self.engine())

    def first_heartbeat(self, heartbeat: Heartbeat, context: WorkerContext) -> Heartbeat:
        """Add to a new worker's heartbeat whatever the state machine must know from the start."""
        return heartbeat

    def train_in_process(self, run_spec: "RunSpec", run_writer: "RunWriter", stopping: Callable[[], bool]) -> None:
        """Train with this strategy's engine in the calling process, if `can_train_in_process` allows it."""
        from raytrain.training.local import train_locally

        train_locally(run_spec, run_writer, stopping, self.make_trainer)

    def check_task(self, job: "Job", generates_text: bool, reads_windows: bool) -> None:  # noqa: B027 - optional
        """Raise `InputError` if this strategy cannot train a task whose number of passes depends on the batch.

        That is so if the task generates text at each step, or if it reads long texts in windows.
        """

    def check_drill(self, faults: Sequence[str]) -> None:
        """Raise `InputError` unless a drill can cause all of these faults."""
        for fault in faults:
            if fault not in self.drill_faults:
                allowed = ",".join(self.drill_faults) or "none"
                raise InputError(f"--faults: {fault!r} cannot be drilled on this job. Those that can are: {allowed}.")
