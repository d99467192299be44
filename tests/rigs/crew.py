"""What the driver needs of a cluster, with the real coordinator in this process instead of in an actor."""

import threading
import time

from raytrain.cluster import driver
from raytrain.cluster.coordinator import Coordinator
from raytrain.errors import Stopped


class LocalCrew:
    def __init__(self):
        self.stopping, self.over, self.lock = False, False, threading.RLock()
        self.avoided = frozenset()

    def launch(self):
        raise NotImplementedError

    def train(self, run_spec, run_writer, stopping):
        self.run_spec, self.run_writer = run_spec, run_writer
        self.restart_coordinator()
        self.launch()
        deadline = time.monotonic() + 60

        def asked_to_stop():
            assert time.monotonic() < deadline, f"the run hangs: {run_writer.status}"
            return self.stopping

        driver.follow(self, run_spec.job.cluster.workers[0], run_writer, asked_to_stop)
        if not run_writer.finished:
            raise Stopped

    def restart_coordinator(self):
        with self.lock:
            self._coordinator = Coordinator(*self.run_spec.job.cluster.workers, gang=self.run_spec.job.train.zero > 0)

    def ask(self, method, message):
        with self.lock:
            return None if self.over else getattr(self._coordinator, method)(message)

    def poll(self, poll):
        return self.ask("poll", poll)

    def avoid(self, nodes):
        self.avoided = nodes

    def draining_nodes(self):
        return frozenset()

    def another_run_is_starved(self):
        return False
