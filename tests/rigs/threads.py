"""A cluster of threads: the real coordinator, workers, loop and gloo groups, with no Ray and no start-up to wait for.

A test's *script* says what happens to which worker at which point, and the worker runs it in the middle of its code.
"""

import threading
import time
from contextlib import contextmanager

import torch

from raytrain.distributed.elastic_worker import ElasticWorker
from raytrain.distributed.heartbeat import HeartbeatSender
from raytrain.distributed.messages import Heartbeat, HeartbeatReply
from raytrain.distributed.process_group import CollectiveAborted
from raytrain.distributed.strategies import strategy_for
from raytrain.training import loop
from raytrain.training.engines.base import Engine
from raytrain.training.load_balancing import Stopwatch
from tests.rigs.worker_group import LocalWorkerGroup

_GENERATOR = threading.RLock()
"""Threads share torch's random generator, which each process has to itself."""
_dropout_seeded = Engine.dropout_seeded


class _Death(BaseException):
    pass


@contextmanager
def _taking_turns(engine, seed):
    with _GENERATOR, _dropout_seeded(engine, seed):
        yield


class _Stopwatch:
    """Threads that take turns cannot be timed, so a worker is as slow as the test says."""

    def __init__(self, device):
        self.slowness, self.tokens = 1.0, []

    @contextmanager
    def timing(self, tokens):
        yield
        self.tokens.append(tokens)

    def seconds_per_token(self):
        return 1e-4 * self.slowness if self.tokens[-1] else 0.0


class Worker(ElasticWorker):
    """`cluster.script(worker, point)` is called at each point at which a worker can be lost."""

    def __init__(self, cluster, run_spec):
        self.name, self.cluster = f"w{len(cluster.workers)}", cluster
        self.connected, self.dead = True, False
        self.heartbeat = HeartbeatSender(
            Heartbeat(self.name, f"node-{self.name}", self.name), self._send, self._be_killed
        )
        self.thread = threading.Thread(target=self._live, args=[run_spec], daemon=True)

    @property
    def step(self):
        return self._state.progress.step

    def die(self):
        self.dead, self.connected = True, False
        if threading.current_thread() is self.thread:
            raise _Death

    def hang(self):
        """Get no further, while the heartbeats go on."""
        held = _GENERATOR._release_save() if _GENERATOR._is_owned() else None
        while not self.dead:
            time.sleep(0.01)
        if held:
            _GENERATOR._acquire_restore(held)
        raise _Death

    def corrupt(self, kind="weights"):
        """Flip one bit of one value."""
        tensor = max(dict(self._state.tensors()[kind]).values(), key=lambda each: each.abs().max()).view(-1)
        tensor.view(torch.int32)[tensor.abs().argmax()] ^= 1 << 12

    @property
    def model(self):
        return self._state.engine.model

    @property
    def stopwatch(self):
        return self._trainer._stopwatch

    def abort(self):
        raise CollectiveAborted("scripted")

    def freeze_until(self, condition):
        self.connected = False
        while not condition():
            time.sleep(0.01)
        self.connected = True

    def give_notice(self):
        with self.heartbeat.updating(urgent=True) as worker_state:
            worker_state.set(leaving=True)

    def reach(self, point):
        if self.dead:
            raise _Death
        self.cluster.script(self, point)

    def all_reduce_async(self, tensor, wire=None):
        self.reach("backward" if _GENERATOR._is_owned() else "before exchange")
        return super().all_reduce_async(tensor, wire)

    def wait_for(self, futures):
        super().wait_for(futures)
        self.reach("after exchange")

    def wants_change(self):
        time.sleep(self.cluster.pace)
        return super().wants_change()

    def check(self, urgent_only=True):
        self.reach("work" if urgent_only else "evaluation")
        super().check(urgent_only)

    def submit(self, checkpoint):
        self.cluster.script(self, "save")
        if not self.dead:
            super().submit(checkpoint)

    def _raise_if_ended(self):
        if self.dead and threading.current_thread() is self.thread:
            raise _Death
        super()._raise_if_ended()

    def _be_killed(self):
        self.die()
        self.heartbeat.close()
        self.cluster.add()

    def _transfer_tensors(self, process_group, *arguments, **more):
        broadcast, sent = process_group.broadcast, []

        def interrupted(tensor):
            sent.append(tensor)
            if len(sent) == 20:
                self.reach("transfer")
            return broadcast(tensor)

        process_group.broadcast = interrupted
        return super()._transfer_tensors(process_group, *arguments, **more)

    def _send(self, heartbeat):
        if self.cluster.over:
            return HeartbeatReply(release=True)
        return self.cluster.ask("heartbeat", heartbeat) if self.connected else None

    def _live(self, run_spec):
        try:
            with self.heartbeat.reporting_failure():
                self.cluster.loading(self)
                with _GENERATOR:
                    trainer = strategy_for(run_spec.job).make_trainer(run_spec, self.cluster.device)
                backend = "nccl" if self.cluster.device.type == "cuda" else "gloo"
                ElasticWorker.__init__(self, trainer, self.heartbeat, "127.0.0.1", backend)
                self.serve()
        except _Death:
            pass
        except Exception:  # noqa: BLE001 - it has been reported, and Ray Train would start another
            self.cluster.add()


class ThreadCluster(LocalWorkerGroup):
    """A launcher for `run_job`."""

    def __init__(self, workers, script=lambda worker, point: None, pace=0.0, stop_at=None, device="cpu"):
        """`pace` is added to each step, so that a run lasts long enough for workers to come and go."""
        super().__init__()
        self.script, self.pace, self._first, self.workers = script, pace, workers, []
        self.device, self.loading = torch.device(device), lambda worker: None
        if stop_at is not None:
            self.script = together(script, once("work", self._stop, step=stop_at))

    def _stop(self, worker):
        self.stopping = True
        worker.heartbeat.wait_until(lambda worker_state: worker_state.reply.end, 30)

    @contextmanager
    def __call__(self, job, show_worker_output):
        Engine.dropout_seeded, loop.Stopwatch = _taking_turns, _Stopwatch
        try:
            yield job.with_values("cluster", threads=1), self.train
        finally:
            self.over = True
            for worker in self.workers:
                worker.dead = True
            for worker in self.workers:
                worker.thread.join(30)
            Engine.dropout_seeded, loop.Stopwatch = _dropout_seeded, Stopwatch

    def add(self):
        with self.lock:
            if not self.over:
                self.workers.append(Worker(self, self.run_spec))
                self.workers[-1].thread.start()

    def launch(self):
        for _ in range(self._first):
            self.add()


def once(point, action, rank=None, step=0, size=None):
    """Return a script that calls `action` on the first such worker to reach `point` with `step` steps done."""
    spent = threading.Lock()

    def script(worker, reached):
        fits = reached == point and worker.step >= step and rank in (None, worker.rank) and size in (None, worker.size)
        if fits and spent.acquire(blocking=False):
            action(worker)

    return script


def until_someone_joins(step):
    """Return a script that adds a worker after `step` and holds the others there until it is ready."""

    def add(worker):
        worker.cluster.add()
        worker.heartbeat.wait_until(lambda worker_state: worker_state.reply.end, 30)

    return once("work", add, step=step)


def together(*scripts):
    return lambda worker, point: [script(worker, point) for script in scripts]
