"""The workers of one Ray Train run as real processes, with the real coordinator and strategy and no Ray.

They are forked, so that DeepSpeed and the models are imported only once.
"""

import multiprocessing
import os
import tempfile
import threading
from contextlib import contextmanager, suppress

import torch

from raytrain.distributed.heartbeat import HeartbeatSender
from raytrain.distributed.messages import Heartbeat
from raytrain.distributed.protocols import WorkerContext
from raytrain.distributed.strategies import strategy_for
from tests.rigs.worker_group import LocalWorkerGroup


class PipeContext(WorkerContext):
    """A CPU worker on loopback. Rank 0 has a pipe to each of its peers, and they have one to rank 0."""

    host, rank, size = "127.0.0.1", 0, 1

    def __init__(self, rank=0, size=1, pipes=()):
        self.rank, self.size, self._pipes = rank, size, pipes

    def device(self):
        return torch.device("cpu")

    def broadcast(self, value):
        if self.rank > 0:
            return self._pipes[0].recv()
        for pipe in self._pipes:
            pipe.send(value)
        return value


def serve(run_spec, context, send, replica=""):
    """Do what `cluster.worker.run_worker` does under Ray."""
    strategy = strategy_for(run_spec.job)
    heartbeat = HeartbeatSender(
        strategy.first_heartbeat(Heartbeat(f"w{context.rank}{replica}", f"node{replica}", replica), context), send
    )
    with heartbeat.reporting_failure():
        strategy.make_worker(run_spec, heartbeat, context).serve()


def _work(run_spec, context, pipe, scratch, replica):
    def send(heartbeat):
        pipe.send(heartbeat)
        return pipe.recv()

    os.environ["RAY_TMPDIR"] = scratch  # for its rendezvous store, which a killed process would leave behind
    serve(run_spec, context, send, replica)


class Gang(LocalWorkerGroup):
    """A launcher for `run_job`."""

    def __init__(self, size, stop_at=None):
        super().__init__()
        self._size, self._stop_at, self._processes = size, stop_at, []

    @contextmanager
    def __call__(self, job, show_worker_output):
        with tempfile.TemporaryDirectory() as self._scratch:
            try:
                yield job.with_values("cluster", threads=1, backend="gloo"), self.train
            finally:
                for process in self._processes:
                    process.kill()
                    process.join()

    def launch(self, replica=""):
        forks = multiprocessing.get_context("forkserver")
        ours = ["raytrain.distributed.gang_worker", "raytrain.training.engines.zero", "raytrain.training.engines.fsdp"]
        models = [f"transformers.models.{kind}.modeling_{kind}" for kind in ("bert", "gpt2", "llama")]
        late = "deepspeed.runtime.zero.muon.muon_optimizer"  # `initialize` imports it, and with it torch's compiler
        forks.set_forkserver_preload([__name__, *ours, "deepspeed", late, *models])
        pipes = [forks.Pipe() for _ in range(1, self._size)]
        self._start(forks, PipeContext(0, self._size, [sender for sender, _ in pipes]), replica)
        for rank, (_, receiver) in enumerate(pipes, 1):
            self._start(forks, PipeContext(rank, self._size, [receiver]), replica)

    def _start(self, forks, context, replica):
        ours, theirs = forks.Pipe()
        self._processes.append(
            forks.Process(target=_work, args=[self.run_spec, context, theirs, self._scratch, replica])
        )
        self._processes[-1].start()
        theirs.close()
        threading.Thread(target=self._answer, args=[ours], daemon=True).start()

    def _answer(self, pipe):
        with suppress(EOFError, OSError):
            while heartbeat := pipe.recv():
                self.hear(heartbeat)
                pipe.send(self.ask("heartbeat", heartbeat))

    def hear(self, heartbeat):
        if self._stop_at is not None and heartbeat.step >= self._stop_at:
            self.stopping = True


class Replicas(Gang):
    """Replicas of several processes. `script(cluster, heartbeat)` is called for each heartbeat."""

    def __init__(self, count, size=2, stop_at=None, script=lambda cluster, heartbeat: None):
        super().__init__(size, stop_at)
        self._count, self._script = count, script
        self.started = 0

    def launch(self):
        for _ in range(self._count):
            self.add()

    def add(self):
        self.started += 1
        super().launch(f"-{self.started}")

    def processes_of(self, replica):
        return self._processes[(replica - 1) * self._size : replica * self._size]

    def hear(self, heartbeat):
        super().hear(heartbeat)
        with self.lock:
            self._script(self, heartbeat)
