"""A local cluster that behaves like a bad spot market: its nodes are killed without notice, and its workers fail."""

import math
import random
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from raytrain.cluster.local import node_supervisor
from raytrain.cluster.local.cluster import LocalCluster, Node
from raytrain.process import DRILL_FOLDER
from raytrain.storage import locate

SLOW_SECONDS = 10.0

_LONGEST_FREEZE_SECONDS = 30.0
_AVOIDED_SECONDS = 90.0
_SLICE_SECONDS = 0.005


@dataclass(frozen=True)
class Fault:
    """A fault that has been caused."""

    kind: str
    time: float
    """When it was caused, in Unix seconds."""


def drill_cluster() -> LocalCluster:
    """Return a head with no CPUs. Workers on the nodes that are added to it can be made to hang or be corrupted."""
    return LocalCluster(cpus=0, settings=lambda scratch: {DRILL_FOLDER: str(scratch)})


class FaultInjector:
    """Worker nodes for a local cluster, and a thread that causes faults on them on a seeded schedule."""

    def __init__(
        self,
        cluster: LocalCluster,
        nodes: int,
        count: int,
        every: float,
        seed: int = 0,
        kinds: Sequence[str] = ("kill",),
    ) -> None:
        """Add `nodes` nodes of one CPU, and plan `count` faults: one at a random instant in every `every` seconds."""
        self._cluster = cluster
        self._every = every
        self._random = random.Random(seed)
        rounds = (self._random.sample(kinds, len(kinds)) for _ in range(count))
        self._schedule = [kind for each in rounds for kind in each][:count]
        self._nodes = [cluster.add_node() for _ in range(nodes)]
        for node in self._nodes:
            node.wait_until_up()
        self._suspect: set[Node] = set()
        self._stopped = threading.Event()
        self.faults: list[Fault] = []

    @contextmanager
    def injecting(self, workers: Callable[[], int]) -> Iterator[None]:
        """Cause faults for the length of the block. Each waits until the run has recovered from the last.

        `workers` returns the number of workers that are training.
        """
        thread = threading.Thread(target=self._run, args=[workers], daemon=True, name="fault-injector")
        thread.start()
        try:
            yield
        finally:
            self._stopped.set()
            thread.join()

    def _run(self, workers: Callable[[], int]) -> None:
        def all_training() -> bool:
            return workers() == len(self._nodes)

        self._wait_until(all_training)
        began = time.monotonic()
        for number, kind in enumerate(self._schedule):
            due = began + (number + self._random.uniform(0.25, 0.75)) * self._every
            self._wait_for_all_nodes(all_training)
            if self._stopped.wait(max(due - time.monotonic(), self._random.uniform(1, 2))):
                return
            self._wait_for_all_nodes(all_training)
            with suppress(psutil.NoSuchProcess):  # the run has just ended
                self._cause(kind, self._random.choice(self._nodes), noticed=lambda: not all_training())

    def _wait_for_all_nodes(self, all_training: Callable[[], bool]) -> None:
        """Wait for every node to train. One that the run goes on avoiding is replaced, as an autoscaler would."""
        while not (all_training() or self._stopped.is_set()):
            self._wait_until(all_training, _AVOIDED_SECONDS)
            if all_training() or self._stopped.is_set():
                continue
            for node in list(self._nodes):
                try:
                    worker_on(node)
                except psutil.NoSuchProcess:
                    self._replace(node)

    def _cause(self, kind: str, node: Node, noticed: Callable[[], bool]) -> None:
        worker = worker_on(node)
        self.faults.append(Fault(kind, time.time()))
        if kind == "kill":
            self._replace(node)
            self._wait_until(noticed)
        elif kind == "freeze":
            worker.suspend()
            self._wait_until(noticed, _LONGEST_FREEZE_SECONDS)
            self._stopped.wait(self._random.uniform(1, 3))
            worker.resume()
        elif kind == "slow":
            deadline = time.monotonic() + SLOW_SECONDS
            throttle(worker, until=lambda: self._stopped.is_set() or time.monotonic() > deadline)
        else:  # the worker causes these itself, as `worker_faults.py` describes
            locate(Path(node.folder.parent, str(worker.pid))).write(kind.encode())
            self._wait_until(noticed)
            if node in self._suspect:  # the run now avoids it, as it should, so it needs another
                self._replace(node)
            self._suspect.add(node)

    def _replace(self, node: Node) -> None:
        node.kill()
        self._nodes[self._nodes.index(node)] = self._cluster.add_node()

    def _wait_until(self, condition: Callable[[], bool], seconds: float = math.inf) -> None:
        deadline = time.monotonic() + seconds
        while not condition() and time.monotonic() < deadline and not self._stopped.wait(0.05):
            pass


def worker_on(node: Node) -> psutil.Process:
    """Return the process of a Ray Train worker on this node, or raise `psutil.NoSuchProcess`."""
    for process in node_supervisor.processes_of(node.process.pid):
        with suppress(psutil.NoSuchProcess):
            if "RayTrainWorker" in "".join(process.cmdline()[:1]):
                return process
    raise psutil.NoSuchProcess(node.process.pid)


def throttle(process: psutil.Process, until: Callable[[], bool], share: float = 0.2) -> None:
    """Let a process run for only a share of the time, in slices too short to count as silence."""
    while not until():
        began = time.monotonic()
        time.sleep(_SLICE_SECONDS)
        process.suspend()
        time.sleep((time.monotonic() - began) * (1 / share - 1))
        process.resume()
