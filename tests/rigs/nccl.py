"""The simulated card's streams, events and NCCL groups. Gloo carries the values.

As with NCCL, a group connects at its first collective, a collective returns before it is done, `wait()` holds up only
the current stream, and an aborted collective counts as complete though its tensor is not. Unlike on a card, a
computation that is behind a collective in its stream holds up its thread too, and a lost peer is always noticed.
"""

import contextlib
import os
import queue
import threading
import time
from datetime import timedelta
from types import SimpleNamespace

import torch
import torch.distributed as dist

card = None
"""Set by `simulated_card`."""
_thread = threading.local()


class Stream:
    """Computations are done at once, so all that a stream holds is the collectives that it waits for."""

    def __init__(self, device=None, priority=0):
        self.device, self.behind = torch.device("cuda:0"), []

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event):
        self.behind = self.behind + event.behind

    def wait_stream(self, stream):
        self.wait_event(stream.record_event())

    def query(self):
        return self.record_event().query()

    def synchronize(self):
        self.record_event().synchronize()

    def catch_up(self):
        for work in self.behind:
            work.over.wait()
        self.behind = []


class Event:
    def __init__(self, enable_timing=False, blocking=False, interprocess=False):
        self.behind = []

    def record(self, stream=None):
        self.behind, self._recorded = list((stream or current_stream()).behind), time.perf_counter()

    def elapsed_time(self, end):
        return (end._recorded - self._recorded) * 1000

    def wait(self, stream=None):
        (stream or current_stream()).wait_event(self)

    def query(self):
        return all(work.over.is_set() for work in self.behind)

    def synchronize(self):
        if card:
            card.note_a_wait()
        for work in self.behind:
            work.over.wait()


def default_stream(device=None):
    """Each thread has its own, since threads stand for workers that have a card each."""
    if not hasattr(_thread, "default"):
        _thread.default = Stream()
    return _thread.default


def current_stream(device=None):
    return getattr(_thread, "chosen", None) or default_stream()


@contextlib.contextmanager
def on_stream(stream):
    before = current_stream()
    _thread.chosen = stream or before
    try:
        yield
    finally:
        _thread.chosen = before


class Work:
    def __init__(self, timeout):
        self.over, self._error, self._timeout = threading.Event(), None, timeout
        self._blocks = os.environ.get("TORCH_NCCL_BLOCKING_WAIT") == "1"

    def is_completed(self):
        return self.over.is_set()

    def wait(self, timeout=None):
        stream = current_stream()
        stream.behind = [*stream.behind, self]
        if (timeout or self._blocks) and not self.over.wait((timeout or self._timeout).total_seconds()):
            raise dist.DistBackendError("NCCL: the collective timed out")
        if self._error:
            raise dist.DistBackendError(
                f"NCCL error: remote process exited or there was a network error: {self._error}"
            )
        return True

    def fail(self, error):
        """Only a blocking wait hears of it. Otherwise the kernel waits for its peer until the group is aborted."""
        if self._blocks:
            self._error = error
            self.over.set()


class ProcessGroupNCCL:
    class Options:
        def __init__(self, is_high_priority_stream=False):
            self.config, self._timeout = SimpleNamespace(blocking=None), timedelta(minutes=10)

    def __init__(self, store, rank, size, options=None):
        self.options, self._place = options or self.Options(), (store, rank, size)
        self.ending = None
        """`aborted` or `shut down`."""
        self.works = []
        self._calls, self._lock = queue.SimpleQueue(), threading.Lock()
        card.groups.append(self)
        threading.Thread(target=self._serve, daemon=True, name="nccl").start()

    def rank(self):
        return self._place[1]

    def size(self):
        return self._place[2]

    def allreduce(self, tensors, op=dist.ReduceOp.SUM, timeout=None):
        op = getattr(op, "reduceOp", op)
        return self._queue(tensors, timeout, lambda gloo, tensor, limit: gloo.allreduce(tensor, op, limit))

    def broadcast(self, tensors, root=0, timeout=None):
        root = getattr(root, "rootRank", root)
        return self._queue(tensors, timeout, lambda gloo, tensor, limit: gloo.broadcast(tensor, root, limit))

    def get_error(self):
        return torch._C._distributed_c10d.ErrorType.SUCCESS

    def abort(self):
        self.ending = self.ending or "aborted"
        self.release()

    def shutdown(self):
        for work in self.works:
            work.over.wait()
        self.ending = self.ending or "shut down"
        self.release()

    def release(self):
        with self._lock:
            for work in self.works:
                work.over.set()
        self._calls.put(None)

    def _queue(self, tensors, timeout, collective):
        (tensor,) = tensors if isinstance(tensors, list) else [tensors]
        if not (tensor.is_cuda and tensor.is_contiguous()):
            raise ValueError("Tensors must be CUDA and dense")
        with self._lock:
            if self.ending:
                raise dist.DistBackendError(f"NCCL communicator was {self.ending}")
            self.works.append(work := Work(timeout or self.options._timeout))
        self._calls.put((work, tensor, collective, current_stream().record_event()))
        return work

    def _serve(self):
        gloo = None
        with torch._C.DisableTorchFunction():
            while call := self._calls.get():
                work, tensor, collective, ready = call
                for earlier in ready.behind:
                    earlier.over.wait()
                if work.over.is_set():
                    continue
                try:
                    gloo, result = gloo or self._connect(), tensor.detach().clone()
                    collective(gloo, result, work._timeout).wait()
                except RuntimeError as error:
                    work.fail(error)
                    continue
                with self._lock:
                    if not work.over.is_set():
                        tensor.detach().copy_(result)
                        work.over.set()

    def _connect(self):
        options = dist.ProcessGroupGloo._Options()
        options._devices = [dist.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
        options._timeout = min(self.options._timeout, timedelta(minutes=1))
        return dist.ProcessGroupGloo(*self._place, options)
