"""A local cluster that behaves like a spot market: its nodes are killed without notice, and replaced."""

import random
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from raytrain.cluster.local import LocalCluster


class Preemptor:
    def __init__(self, cluster: LocalCluster, nodes: int, kills: int, every: float, seed: int = 0) -> None:
        """Adds `nodes` nodes of one CPU. Each period of `every` seconds will have one kill, at a random instant."""
        self._cluster, self._kills, self._every, self._random = cluster, kills, every, random.Random(seed)
        self._nodes = [cluster.add_node() for _ in range(nodes)]
        for node in self._nodes:
            node.wait_until_up()
        self._over = threading.Event()
        self.killed_at: list[float] = []
        """Unix seconds."""

    @contextmanager
    def preempting(self, workers: Callable[[], int]) -> Iterator[None]:
        """`workers` says how many are training. A kill that falls due waits until the last one's replacement is in."""
        thread = threading.Thread(target=self._run, args=[workers], daemon=True, name="preemptor")
        thread.start()
        try:
            yield
        finally:
            self._over.set()
            thread.join()

    def _run(self, workers: Callable[[], int]) -> None:
        def all_in() -> bool:
            return workers() == len(self._nodes)

        self._wait_until(all_in)
        began = time.monotonic()
        for number in range(self._kills):
            due = began + (number + self._random.uniform(0.25, 0.75)) * self._every
            self._wait_until(all_in)
            if self._over.wait(max(due - time.monotonic(), self._random.uniform(1, 2))):
                return
            victim = self._nodes.pop(self._random.randrange(len(self._nodes)))
            self.killed_at.append(time.time())
            victim.kill()
            self._nodes.append(self._cluster.add_node())
            self._wait_until(lambda: not all_in())

    def _wait_until(self, condition: Callable[[], bool]) -> None:
        while not condition() and not self._over.wait(0.05):
            pass
