"""One gloo or NCCL communicator, from its connection to its shutdown or abort."""

import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

GLOO_CONNECT_SECONDS = 20.0
"""Half a second is added to this for each worker, since every pair connects."""
NCCL_CONNECT_SECONDS = 180.0
"""NCCL looks at the whole machine when it starts, which is reported to take up to a minute."""

_SHUTDOWN_SECONDS = 10.0
_WATCH_SECONDS = 0.1


class Backend(ABC):
    """A communicator.

    One thread calls the collectives. Other threads may call `after_pending_work`, `gpu_is_behind` and `abort`.
    """

    device: torch.device
    """The device on which a tensor must be for a collective."""

    def __init__(self) -> None:
        self._group: Any = None
        self._stream: Any = None
        self._callers_work: Any = None

    @abstractmethod
    def connect_timeout(self, size: int) -> timedelta: ...

    @abstractmethod
    def connect(self, store: Any, rank: int, size: int) -> None: ...

    @abstractmethod
    def abort(self) -> None: ...

    @abstractmethod
    def shut_down(self) -> None: ...

    def all_reduce(self, tensor: torch.Tensor, timeout: timedelta) -> None:
        """Sum a tensor in place. On a GPU this only queues the sum: `wait` orders the streams, and returns at once."""
        self._group.allreduce(tensor, dist.ReduceOp.SUM, timeout).wait()

    def broadcast(self, tensor: torch.Tensor, timeout: timedelta) -> None:
        self._group.broadcast(tensor, 0, timeout).wait()

    def synchronize(self) -> None:
        """Wait until all that was queued has happened, or raise `RuntimeError`."""
        if self._stream:
            self._stream.synchronize()

    def finish_before_the_host_reads(self, target: torch.Tensor) -> None:
        if not target.is_cuda:
            self.synchronize()

    def after_pending_work(self, tensor: torch.Tensor) -> AbstractContextManager[None]:
        """Return a block to enter later, whose kernels run on a side stream after those that the caller has queued."""
        gpu = tensor.device if tensor.is_cuda else self.device
        if gpu.type != "cuda":
            return nullcontext()
        self._stream = self._stream or torch.cuda.Stream(gpu)
        if tensor.is_cuda:
            tensor.record_stream(self._stream)  # or its memory could be given out again while the sum still runs
        self._callers_work = torch.cuda.current_stream(gpu).record_event()
        return self._on_the_side_stream(self._callers_work)

    def gpu_is_behind(self) -> bool:
        """Return whether this worker's GPU has yet to reach the last collective that was asked for."""
        return self._callers_work is not None and not self._callers_work.query()

    @contextmanager
    def _on_the_side_stream(self, after: Any) -> Iterator[None]:
        self._stream.wait_event(after)
        with torch.cuda.stream(self._stream):
            yield


class Gloo(Backend):
    """A gloo communicator, which sends tensors from the host's memory."""

    device = torch.device("cpu")

    def __init__(self, host: str) -> None:
        super().__init__()
        self._host = host

    def connect_timeout(self, size: int) -> timedelta:
        return timedelta(seconds=GLOO_CONNECT_SECONDS + size / 2)

    def connect(self, store: Any, rank: int, size: int) -> None:
        gloo: Any = dist.ProcessGroupGloo  # its stubs leave out most of what it has
        options = gloo._Options()
        interface = os.environ.get("GLOO_SOCKET_IFNAME", "").partition(",")[0]
        where = {"interface": interface} if interface else {"hostname": self._host}
        options._devices = [gloo.create_device(**where)]
        options._timeout = self.connect_timeout(size)
        self._group = gloo(store, rank, size, options)

    def abort(self) -> None:
        """Do nothing, since gloo cannot abort. The peers find out when the sockets close."""

    def shut_down(self) -> None:
        self._group = None


class Nccl(Backend):
    """An NCCL communicator. It is nonblocking so that it may be aborted, as its kernels wait for a lost peer for ever.

    The life cycle is torchft's. One difference is that a thread of its own aborts when the view ends, since the worker
    may by then be inside a CUDA call that waits for such a kernel.
    """

    def __init__(self, device: torch.device, should_abort: Callable[[], bool]) -> None:
        super().__init__()
        self.device = device
        self._should_abort = should_abort
        self._stream = torch.cuda.Stream(device)
        self._aborted = False
        self._lock = threading.Lock()
        self._ending = threading.Event()

    def connect_timeout(self, size: int) -> timedelta:
        return timedelta(seconds=NCCL_CONNECT_SECONDS)

    def connect(self, store: Any, rank: int, size: int) -> None:
        # By default torch's watchdog would end the process at a failure, and the state with it.
        os.environ.update(TORCH_NCCL_ASYNC_ERROR_HANDLING="0", TORCH_NCCL_BLOCKING_WAIT="0")
        os.environ.setdefault("TORCH_NCCL_NONBLOCKING_TIMEOUT", str(int(NCCL_CONNECT_SECONDS)))
        torch.cuda.set_device(self.device)
        options = dist.ProcessGroupNCCL.Options()
        options.config.blocking = 0
        with self._lock:  # the group is kept before it connects, so that an abort can reach it
            self._raise_if_aborted()
            self._group = dist.ProcessGroupNCCL(store, rank, size, options)
        threading.Thread(target=self._watch, daemon=True, name="nccl-abort").start()
        with torch.cuda.stream(self._stream):  # NCCL connects at its first collective
            self.all_reduce(torch.zeros(1, device=self.device), self.connect_timeout(size))
        self.synchronize()

    def synchronize(self) -> None:
        """Also check for an abort, which ends the kernels early, after which the stream reports success."""
        super().synchronize()
        self._raise_if_aborted()
        error = self._group.get_error()
        if error.name != "SUCCESS":
            raise RuntimeError(f"NCCL failed with {error.name}")

    def abort(self) -> None:
        self._abort_once()
        torch.cuda.current_stream(self.device).wait_stream(self._stream)  # so the gradient's buffer can be used again

    def shut_down(self) -> None:
        """Shut down cleanly, which needs the peers, or abort if they do not come."""
        self._ending.set()
        if self._group is not None and not self._aborted:
            deadline = threading.Timer(_SHUTDOWN_SECONDS, self._abort_once)
            deadline.daemon = True
            deadline.start()
            try:
                self._group.shutdown()
            except RuntimeError:
                self._abort_once()
            finally:
                deadline.cancel()

    def _abort_once(self) -> None:
        with self._lock:
            already = self._aborted
            self._aborted = True
            if self._group is not None and not already:
                self._group.abort()

    def _raise_if_aborted(self) -> None:
        if self._aborted:
            raise RuntimeError("the NCCL communicator was aborted")

    def _watch(self) -> None:
        while not self._ending.wait(_WATCH_SECONDS):
            if self._should_abort():
                self._abort_once()
                return
