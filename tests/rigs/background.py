"""Runs that go on while a test does things to them: in a thread on Ray, or as the command in a process."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import psutil

from raytrain.pipeline.launchers import on_ray
from raytrain.runs.callbacks import Callback
from tests.rigs.project import run
from tests.rigs.servers import wait_for


class RayRun(Callback):
    """On the cluster that this process has joined."""

    def __init__(self, job):
        self.job, self.latest, self.stopping = job, None, False
        self._pool = ThreadPoolExecutor(1)
        self.future = self._pool.submit(run, job, self, self._launcher)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stopping = True
        self._pool.shutdown()

    def on_status(self, status):
        self.latest = status

    def until(self, condition):
        def met():
            assert not self.future.done(), self.future.result()
            return self.latest and condition(self.latest)

        wait_for(met)

    def steps_on(self, workers):
        """Wait until that many workers have made a step together."""
        self.until(lambda status: (status.state, status.workers) == ("training", workers))
        step = self.latest.step
        self.until(lambda status: status.step > step + 1 and status.workers == workers)

    @contextmanager
    def _launcher(self, job, show_worker_output):
        with on_ray(job, show_worker_output) as (fitted, train):
            yield fitted, lambda run_spec, run_writer, _: train(run_spec, run_writer, lambda: self.stopping)


class Command:
    """A process in a session of its own, like a terminal's job, whose descendants can be found after it has gone."""

    def __init__(self, *command, folder, **environment):
        self._mark, self._log = f"{folder}:{id(self)}", folder / f"output-{id(self)}.txt"
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)} | environment | {"MARK": self._mark}
        environment["SPT_NOENV"] = "1"  # or Ray writes its process titles over the mark
        with self._log.open("wb") as log:
            self.process = subprocess.Popen(
                list(map(str, command)), cwd=folder, env=environment, stdout=log, stderr=log, start_new_session=True
            )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.survivors():
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self.process.wait()

    @property
    def output(self):
        return self._log.read_text()

    def until(self, condition):
        def met():
            assert self.process.poll() is None, self.output
            return condition()

        return wait_for(met)

    def ends_with(self, status):
        assert self.process.wait(300) == status, self.output
        return self.output

    def survivors(self):
        everyone = psutil.process_iter(["environ"])
        return [process for process in everyone if (process.info["environ"] or {}).get("MARK") == self._mark]
