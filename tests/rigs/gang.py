"""A gang of real processes under DeepSpeed, with the real coordinator and no Ray. They fork, to import only once."""

import functools
import multiprocessing
import threading
from contextlib import contextmanager, suppress

import torch

from raytrain.cluster.worker import reporting_failure
from raytrain.distributed.gang_worker import GangWorker, join_gang
from raytrain.distributed.heartbeat import HeartbeatSender
from raytrain.distributed.messages import Heartbeat
from raytrain.distributed.rendezvous import RendezvousStore
from tests.rigs.worker_group import LocalCrew


def _work(run_spec, pipe, address, rank, size):
    def send(beat):
        pipe.send(beat)
        return pipe.recv()

    heartbeat = HeartbeatSender(Heartbeat(f"w{rank}", view=1, size=size), send)
    with reporting_failure(heartbeat):
        store = join_gang("gloo", address, rank, size)
        GangWorker(heartbeat, torch.device("cpu"), store).serve(run_spec)


class Gang(LocalCrew):
    """A venue for `run_job`."""

    def __init__(self, size, stop_at=None):
        super().__init__()
        self._size, self._stop_at, self._processes = size, stop_at, []

    @contextmanager
    def __call__(self, job, show_worker_output):
        try:
            yield job.with_values("cluster", threads=1), self.train
        finally:
            for process in self._processes:
                process.kill()
                process.join()

    def launch(self):
        forks, self._meeting = multiprocessing.get_context("forkserver"), RendezvousStore("127.0.0.1")
        models = [f"transformers.models.{kind}.modeling_{kind}" for kind in ("bert", "gpt2")]
        late = "deepspeed.runtime.zero.muon.muon_optimizer"  # `initialize` imports it, and with it torch's compiler
        forks.set_forkserver_preload([__name__, "raytrain.training.engines.zero", "deepspeed", late, *models])
        for rank in range(self._size):
            ours, theirs = forks.Pipe()
            work = functools.partial(_work, self.run_spec, theirs, self._meeting.address, rank, self._size)
            self._processes.append(forks.Process(target=work))
            self._processes[-1].start()
            theirs.close()
            threading.Thread(target=self._answer, args=[ours], daemon=True).start()

    def _answer(self, pipe):
        with suppress(EOFError, OSError):
            while beat := pipe.recv():
                self.stopping |= self._stop_at is not None and beat.step >= self._stop_at
                pipe.send(self.ask("beat", beat))
