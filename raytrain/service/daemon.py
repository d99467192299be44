"""`raytrain scheduler`: holding the storage's lease, or standing by for it, and keeping a cluster under the queue."""

import functools
import os
import time
from collections.abc import Callable
from contextlib import closing

from raytrain.cluster.connection import cores_here
from raytrain.cluster.jobs_api import JobsApi
from raytrain.cluster.local.cluster import LocalCluster
from raytrain.errors import InputError, StorageError
from raytrain.pipeline.signals import StopSignal
from raytrain.process import allotted_by_slurm, cluster_address
from raytrain.runs.lease import Lease, LeaseHeld
from raytrain.service.queue import Queue
from raytrain.service.scheduler import Policy, Scheduler
from raytrain.service.webhooks import Outbox
from raytrain.storage import Location
from raytrain.storage.notices import warnings_to

SAVE_SECONDS = 110
"""How long the runs have to save before an embedded cluster is shut down. Slurm's notice is two minutes."""

_RETRY_SECONDS = 1
_DEAD_CLUSTER_SECONDS = 60

Say = Callable[[str], None]
MakeCluster = Callable[[], LocalCluster]


def embedded_cluster(slots: int | None) -> MakeCluster | None:
    """Return what makes the scheduler's own cluster, or None if `RAY_ADDRESS` names one to use."""
    if address := cluster_address():
        if slots:
            raise InputError(f"--slots starts a cluster on this machine, but RAY_ADDRESS names {address}. Drop one.")
        return None
    if "SLURM_JOB_ID" not in os.environ:
        return lambda: LocalCluster(slots or cores_here(), gpus=None, dashboard=True)
    cpus, gpus = allotted_by_slurm()
    head = os.environ.get("RAYTRAIN_HEAD")  # the batch script sets it, and starts the other nodes
    return lambda: LocalCluster(slots or cpus, gpus, dashboard=True, address=head)


def run_scheduler(storage: Location, policy: Policy, make_cluster: MakeCluster | None, say: Say) -> None:
    """Run the queue until Ctrl-C or SIGTERM. While another scheduler has the storage, stand by."""
    queue = Queue(storage)
    stop = StopSignal()
    has_led = False
    is_standing_by = False
    with stop.handled(at_once=False), warnings_to(_once_each(say)):
        while not stop.received():
            try:
                with (
                    Lease(queue.folder) as lease,
                    lease.guarding_retries(),
                    Outbox(queue, policy.webhook, say) as outbox,
                ):
                    has_led = True
                    is_standing_by = False
                    say(f"Scheduling {storage}")
                    _Leader(queue, policy, outbox, lease, stop, say).lead(make_cluster)
            except LeaseHeld:
                if not is_standing_by:
                    say(f"Another scheduler has {storage}. Standing by to take over.")
                is_standing_by = True
                time.sleep(_RETRY_SECONDS)
            except StorageError as error:
                if not (has_led or is_standing_by):  # then the address or the credentials are likely to be wrong
                    raise
                say(f"{error} Trying again.")
                time.sleep(10 * _RETRY_SECONDS)


class _Leader:
    """The work of the scheduler that holds the lease."""

    def __init__(self, queue: Queue, policy: Policy, outbox: Outbox, lease: Lease, stop: StopSignal, say: Say) -> None:
        self._queue = queue
        self._policy = policy
        self._outbox = outbox
        self._lease = lease
        self._stop = stop
        self._say = say

    def lead(self, make_cluster: MakeCluster | None) -> None:
        if make_cluster is None:
            with closing(self._scheduler(os.environ["RAY_ADDRESS"])) as scheduler:
                self._tick_until(scheduler, self._stop.received)
            self._say("Stopped. The runs on the cluster go on, with the workers that they have.")
            return
        while not self._stop.received():
            with make_cluster() as cluster:
                self._say(f"Started a cluster. Ray's dashboard: {cluster.dashboard}")
                self._lead_on(cluster)

    def _lead_on(self, cluster: LocalCluster) -> None:
        """Run the queue on a cluster of this process's own, until that dies or until its runs have saved for a stop."""
        answered_at = time.monotonic()

        def is_lost() -> bool:
            nonlocal answered_at
            if scheduler.cluster_answers:
                answered_at = time.monotonic()
            return not cluster.is_up or time.monotonic() - answered_at > _DEAD_CLUSTER_SECONDS

        with closing(self._scheduler(str(cluster.dashboard))) as scheduler:
            self._tick_until(scheduler, lambda: is_lost() or self._stop.received())
            if not self._stop.received():
                self._say("The cluster has died, and is started again.")
                return
            self._say("Stopping. The runs save first, and go on when a scheduler is started again.")
            scheduler.closing = True
            deadline = time.monotonic() + SAVE_SECONDS
            self._tick_until(scheduler, lambda: is_lost() or not scheduler.has_drivers or time.monotonic() > deadline)

    def _scheduler(self, address: str) -> Scheduler:
        return Scheduler(self._queue, JobsApi(address), self._policy, self._outbox, self._say, self._lease.check)

    def _tick_until(self, scheduler: Scheduler, is_over: Callable[[], bool]) -> None:
        last_error = ""
        while not is_over():
            try:
                scheduler.tick(time.monotonic())
                last_error = ""
            except StorageError as error:  # the runs go on with their grants, and wait for the storage themselves
                if str(error) != last_error:
                    self._say(f"{error} Trying again.")
                last_error = str(error)
            time.sleep(self._queue.poll_seconds)


def _once_each(say: Say) -> Say:
    """A damaged file is read again in every round."""
    return functools.lru_cache(maxsize=1000)(say)
