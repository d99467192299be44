"""Collectives among the members of one view, over gloo or NCCL, that can be aborted at any instant."""

import json
import queue
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from raytrain.distributed.backends import Backend, Gloo, Nccl
from raytrain.distributed.rendezvous import open_store
from raytrain.training.group import MembershipChanged

_POLL_SECONDS = 0.02


class CollectiveAborted(MembershipChanged):
    """The view has ended somewhere other than at a step boundary that its members agreed on."""


def gather_by_all_reduce(value: Any, rank: int, size: int, all_reduce: Callable[[torch.Tensor], None]) -> list[Any]:
    """Return every rank's value. Each writes its JSON into its own part of a buffer of zeros, which is then summed."""
    content = bytearray(json.dumps(value).encode())
    lengths = torch.zeros(size, dtype=torch.int64)
    lengths[rank] = len(content)
    all_reduce(lengths)
    buffer = torch.zeros(int(lengths.sum()), dtype=torch.uint8)
    parts = buffer.split(lengths.tolist())
    parts[rank].copy_(torch.frombuffer(content, dtype=torch.uint8))
    all_reduce(buffer)
    return [json.loads(part.numpy().tobytes()) for part in parts]


class AbortableProcessGroup:
    """A process group whose blocking calls run in a thread of its own, while the caller watches for the view's end.

    A gloo call that waits on a frozen peer cannot be cancelled. It is left behind with its thread until it times out.
    """

    def __init__(self, backend: str, device: torch.device, host: str, check: Callable[[], None]) -> None:
        """`check` is called while waiting, from any thread, and raises `CollectiveAborted` to abort."""
        self._backend: Backend = Nccl(device, self._should_abort) if backend == "nccl" else Gloo(host)
        self.device = self._backend.device
        self.timeout = timedelta(minutes=10)
        self.connecting = False
        self._check = check
        self._store: Any = None
        self._waiting_since: float | None = None
        self._rank = 0
        self._size = 0
        self._messages = 0
        self._closed = False
        self._write_lock = threading.Lock()
        self._cancellable: set[Future[None]] = set()
        """The calls that can still be stopped from writing. The others have handed the caller's tensor to gloo."""
        self._calls: queue.SimpleQueue[tuple[Callable[[], None], Future[None]] | None] = queue.SimpleQueue()
        threading.Thread(target=self._run_calls, daemon=True, name="collectives").start()

    @property
    def waiting(self) -> float:
        """The seconds for which the caller has waited for other workers, which is 0 while its own GPU is behind."""
        since = self._waiting_since
        return 0.0 if since is None or self._backend.gpu_is_behind() else time.monotonic() - since

    def connect(self, address: str, generation: int, rank: int, size: int, shard: int = 0) -> None:
        """Meet the other members at the rendezvous store at `address`. The holders of each shard meet apart."""
        self._rank = rank
        self._size = size
        limit = self._backend.connect_timeout(size)

        def rendezvous() -> None:
            self._store = dist.PrefixStore(f"{generation}-{shard}", open_store(address, limit))
            self._backend.connect(self._store, rank, size)

        self.connecting = True
        try:
            message = f"the workers did not connect in {limit.total_seconds():.0f} s"
            self._wait([self._start(rendezvous)], limit, message)
        finally:
            self.connecting = False

    def all_reduce(self, tensor: torch.Tensor) -> None:
        self.wait_for([self.all_reduce_async(tensor)])

    def all_reduce_async(self, tensor: torch.Tensor, wire: torch.dtype | None = None) -> Future[None]:
        """Start an all-reduce. On a GPU it has its own stream, so that the caller's next kernels do not wait for it."""
        after_the_caller = self._backend.after_pending_work(tensor)

        def reduce() -> None:
            with after_the_caller:
                staged = tensor.to(wire or tensor.dtype).to(self.device)
                if staged is tensor and not tensor.is_cuda:
                    self._hand_over(call)
                self._backend.all_reduce(staged, self.timeout)
                if staged is not tensor:
                    self._backend.finish_before_the_host_reads(tensor)
                    with self._write_lock:
                        self._raise_if_closed()
                        tensor.copy_(staged)

        call: Future[None] = Future()
        return self._start(reduce, call)

    def wait_for(self, calls: Sequence[Future[None]]) -> None:
        """Wait until these calls have finished. On a GPU they were only queued, and this is the one wait for all."""
        self._wait([*calls, self._start(self._backend.synchronize)], self.timeout, "a collective timed out")

    def broadcast(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return rank 0's tensor on this group's device. The others pass one of its shape, which may be overwritten."""
        staged = tensor.to(self.device).contiguous()
        after_the_caller = self._backend.after_pending_work(staged)

        def send() -> None:
            with after_the_caller:
                self._backend.broadcast(staged, self.timeout)

        self.wait_for([self._start(send)])
        return staged

    def all_gather_object(self, value: Any) -> list[Any]:
        return gather_by_all_reduce(value, self._rank, self._size, self.all_reduce)

    def from_rank_zero(self, work: Callable[[], Any]) -> Any:
        """Return the value of `work` on rank 0. It goes through the store, so the others can wait for any time."""
        self._messages += 1
        key = f"message-{self._messages}"
        value = None

        def receive() -> None:
            nonlocal value
            while not self._store.check([key]):
                self._raise_if_closed()
                time.sleep(2 * _POLL_SECONDS)
            value = json.loads(self._store.get(key))

        if self._rank == 0:
            value = work()
            self._store.set(key, json.dumps(value))
        else:
            self._wait([self._start(receive)], timedelta.max, "")
        return value

    def close(self, aborted: bool = False) -> None:
        """End the group. From now on, an all-reduce whose future is done no longer writes to its tensor."""
        with self._write_lock:
            self._closed = True
            for call in self._cancellable:
                call.set_exception(RuntimeError("the process group is closed"))
            self._cancellable.clear()
        if aborted:
            self._backend.abort()
        self._calls.put(None)

    def _wait(self, calls: Sequence[Future[None]], limit: timedelta, timeout_message: str) -> None:
        try:
            for call in calls:
                began = time.monotonic()
                self._waiting_since = began
                while wait([call], _POLL_SECONDS).not_done:
                    self._check()
                    if time.monotonic() - began > limit.total_seconds():
                        raise CollectiveAborted(timeout_message)
                call.result()
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:  # what both backends raise when a peer is gone
            raise CollectiveAborted(str(error)) from error
        finally:
            self._waiting_since = None

    def _should_abort(self) -> bool:
        try:
            self._check()
        except CollectiveAborted:
            return True
        return False

    def _raise_if_closed(self) -> None:
        if self._closed:
            raise RuntimeError("the process group is closed")

    def _hand_over(self, call: Future[None]) -> None:
        """Note that gloo is about to write to the caller's own tensor, which closing the group cannot stop."""
        with self._write_lock:
            self._raise_if_closed()
            self._cancellable.remove(call)

    def _start(self, function: Callable[[], None], call: Future[None] | None = None) -> Future[None]:
        call = call or Future()
        with self._write_lock:
            self._cancellable.add(call)
        self._calls.put((function, call))
        return call

    def _run_calls(self) -> None:
        """Run the calls in order. None is run after a failure, as the peers would take it for the one that failed."""
        while queued := self._calls.get():
            self._run_call(*queued)
            del queued  # it holds a tensor
        self._backend.shut_down()  # this can block, so it happens here

    def _run_call(self, function: Callable[[], None], call: Future[None]) -> None:
        failure = None
        try:
            self._raise_if_closed()
            function()
        except Exception as error:  # noqa: BLE001 - raised again in the caller's thread
            self._closed = True
            failure = error.with_traceback(None)
        with self._write_lock:
            self._cancellable.discard(call)
            if call.done():
                return
            if failure:
                call.set_exception(failure)
            else:
                call.set_result(None)
