"""Collectives among the members of one view, over gloo or NCCL, that can be given up at any instant."""

import json
import os
import queue
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from raytrain.cluster.meeting import open_store
from raytrain.training.group import Regroup

_CONNECT_TIMEOUT = timedelta(seconds=60)
_GLANCE_SECONDS = 0.02


class Broken(Regroup):
    """The view ended other than at a step boundary that its members agreed on."""


def gather_by_sum(value: Any, rank: int, size: int, sum_: Callable[[torch.Tensor], None]) -> list[Any]:
    """Each rank writes its JSON into its own part of a buffer of zeros, so that a sum gathers them."""
    content = bytearray(json.dumps(value).encode())
    lengths = torch.zeros(size, dtype=torch.int64)
    lengths[rank] = len(content)
    sum_(lengths)
    buffer = torch.zeros(int(lengths.sum()), dtype=torch.uint8)
    parts = buffer.split(lengths.tolist())
    parts[rank].copy_(torch.frombuffer(content, dtype=torch.uint8))
    sum_(buffer)
    return [json.loads(part.numpy().tobytes()) for part in parts]


class Link:
    """Blocking calls run in a thread of the link's own, while the caller watches for the end of the view.

    A call that waits on a frozen peer cannot be cancelled. It is left behind with its thread until it times out.
    """

    def __init__(self, backend: str, device: torch.device, host: str, check: Callable[[], None]) -> None:
        """`check` is called while waiting, and raises `Broken` to give up."""
        self.device = device if backend == "nccl" else torch.device("cpu")
        self.timeout = timedelta(minutes=10)
        self.waiting_since: float | None = None
        self._backend, self._host, self._check = backend, host, check
        self._group: Any = None
        self._stream: Any = None
        self._over = False
        self._size = self._rank = 0
        self._calls: queue.SimpleQueue[tuple[Callable[[], None], Future[None]] | None] = queue.SimpleQueue()
        threading.Thread(target=self._serve, daemon=True, name="collectives").start()

    def connect(self, address: str, generation: int, rank: int, size: int) -> None:
        self._rank, self._size = rank, size

        def meet() -> None:
            store = dist.PrefixStore(str(generation), open_store(address, _CONNECT_TIMEOUT))
            self._group = (self._nccl if self._backend == "nccl" else self._gloo)(store)

        self.wait_for([self._start(meet)])

    def sum(self, tensor: torch.Tensor) -> None:
        self.wait_for([self.start_sum(tensor)])

    def start_sum(self, tensor: torch.Tensor, wire: torch.dtype | None = None) -> Future[None]:
        """On a card it has a stream of its own, or the kernels that the caller goes on to launch would wait for it."""
        written = torch.cuda.current_stream(tensor.device).record_event() if tensor.is_cuda else None

        def add_up() -> None:
            with self._own_stream(tensor.device, written) if written else nullcontext():
                staged = tensor.to(wire or tensor.dtype).to(self.device)
                self._group.allreduce(staged, dist.ReduceOp.SUM, self.timeout).wait()
                if staged is not tensor:
                    tensor.copy_(staged)

        return self._start(add_up)

    def wait_for(self, calls: Sequence[Future[None]]) -> None:
        try:
            for call in calls:
                self.waiting_since = time.monotonic()
                while wait([call], _GLANCE_SECONDS).not_done:
                    self._check()
                call.result()
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:  # what both backends raise when a peer is gone
            raise Broken(str(error)) from error
        finally:
            self.waiting_since = None

    def broadcast(self, tensor: torch.Tensor) -> torch.Tensor:
        """Rank 0's tensor, on the link's device. The others pass one of the same shape, which may be overwritten."""
        staged = tensor.to(self.device).contiguous()
        self.wait_for([self._start(lambda: self._group.broadcast(staged, 0, self.timeout).wait())])
        return staged

    def gather(self, value: Any) -> list[Any]:
        return gather_by_sum(value, self._rank, self._size, self.sum)

    def close(self) -> None:
        self._over = True
        if self._backend == "nccl" and self._group is not None:
            self._group.abort()  # or its kernel would block the card
        self._calls.put(None)

    def _gloo(self, store: Any) -> Any:
        gloo: Any = dist.ProcessGroupGloo  # its stubs leave out most of what it has
        options = gloo._Options()
        interface = os.environ.get("GLOO_SOCKET_IFNAME", "").partition(",")[0]
        where = {"interface": interface} if interface else {"hostname": self._host}
        options._devices = [gloo.create_device(**where)]
        options._timeout = _CONNECT_TIMEOUT
        return gloo(store, self._rank, self._size, options)

    def _nccl(self, store: Any) -> Any:
        # A failed collective must raise here. By default a watchdog would end the process, and its state with it.
        os.environ.update(TORCH_NCCL_BLOCKING_WAIT="1", TORCH_NCCL_ASYNC_ERROR_HANDLING="0")
        torch.cuda.set_device(self.device)
        options = dist.ProcessGroupNCCL.Options()
        options._timeout = self.timeout
        group: Any = dist.ProcessGroupNCCL(store, self._rank, self._size, options)
        group.allreduce([torch.zeros(1, device=self.device)]).wait()  # NCCL connects at the first collective
        return group

    @contextmanager
    def _own_stream(self, card: torch.device, after: Any) -> Iterator[None]:
        self._stream = self._stream or torch.cuda.Stream(card)
        self._stream.wait_event(after)
        with torch.cuda.stream(self._stream):
            yield
        self._stream.synchronize()

    def _start(self, function: Callable[[], None]) -> Future[None]:
        done: Future[None] = Future()
        self._calls.put((function, done))
        return done

    def _serve(self) -> None:
        """Once a call has failed, none is made: the peers would take it for the one that they still wait for."""
        while call := self._calls.get():
            function, done = call
            try:
                if self._over:
                    raise RuntimeError("the link is closed")
                function()
            except Exception as error:  # noqa: BLE001 - raised again in the caller's thread
                self._over = True
                done.set_exception(error.with_traceback(None))
            else:
                done.set_result(None)
        self._group = None  # closing its sockets can block, so it happens here
