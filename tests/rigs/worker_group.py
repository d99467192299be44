"""A stand-in for `WorkerGroup`, with the real coordinator in this process instead of in an actor."""

import threading
import time

from raytrain.cluster import driver
from raytrain.cluster.coordinator import Coordinator
from raytrain.data.executor import map_serially
from raytrain.distributed.strategies import strategy_for
from raytrain.errors import Stopped
from raytrain.training.distill import label_texts


class LocalWorkerGroup:
    """A subclass starts the workers in `launch`. They reach the coordinator through `ask`."""

    def __init__(self):
        self.stopping = False
        self.over = False
        self.lock = threading.RLock()
        self.avoided = frozenset()

    def launch(self):
        raise NotImplementedError

    def train(self, run_spec, run_writer, stopping):
        self.run_spec, self.run_writer = run_spec, run_writer
        label_texts(run_spec, run_writer, stopping, map_serially)
        self.restart_coordinator()
        self.launch()
        deadline = time.monotonic() + 150

        def asked_to_stop():
            assert time.monotonic() < deadline, f"the run hangs: {run_writer.status}"
            return self.stopping

        driver.follow(self, run_spec.job.cluster.workers[0], run_writer, asked_to_stop)
        if not run_writer.finished:
            raise Stopped

    def restart_coordinator(self):
        job = self.run_spec.job
        with self.lock:
            self._coordinator = Coordinator(strategy_for(job), *job.cluster.workers)

    def ask(self, method, message):
        with self.lock:
            return None if self.over else getattr(self._coordinator, method)(message)

    def poll(self, request):
        return self.ask("poll", request)

    def avoid(self, nodes):
        self.avoided = nodes

    def draining_nodes(self):
        return frozenset()

    def another_run_is_starved(self):
        return False
