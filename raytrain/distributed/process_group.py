"""Collectives among the members of one view, over gloo or NCCL, that can be given up at any instant."""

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

_GLANCE_SECONDS = 0.02


class CollectiveAborted(MembershipChanged):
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


class AbortableProcessGroup:
    """Blocking calls run in a thread of the link's own, while the caller watches for the end of the view.

    A gloo call that waits on a frozen peer cannot be cancelled. It is left behind with its thread until it times out.
    """

    def __init__(self, backend: str, device: torch.device, host: str, check: Callable[[], None]) -> None:
        """`check` is called while waiting, from any thread, and raises `CollectiveAborted` to give up."""
        self._backend: Backend = Nccl(device, self._is_given_up) if backend == "nccl" else Gloo(host)
        self.device = self._backend.device
        self.timeout = timedelta(minutes=10)
        self.connecting = False
        self._check = check
        self._store: Any = None
        self._waiting_since: float | None = None
        self._size = self._rank = self._messages = 0
        self._over = False
        self._writing = threading.Lock()
        self._harmless: set[Future[None]] = set()
        """Calls that can be made to write nothing more. The others have handed the caller's tensor to gloo."""
        self._calls: queue.SimpleQueue[tuple[Callable[[], None], Future[None]] | None] = queue.SimpleQueue()
        threading.Thread(target=self._serve, daemon=True, name="collectives").start()

    @property
    def waiting(self) -> float:
        """For how long the caller has waited for other workers. While its own card is behind, it waits for none."""
        since = self._waiting_since
        return 0.0 if since is None or self._backend.card_is_behind() else time.monotonic() - since

    def connect(self, address: str, generation: int, rank: int, size: int) -> None:
        self._rank, self._size = rank, size
        limit = self._backend.connect_limit(size)

        def meet() -> None:
            self._store = dist.PrefixStore(str(generation), open_store(address, limit))
            self._backend.connect(self._store, rank, size)

        self.connecting = True
        try:
            self._wait([self._start(meet)], limit, f"the workers did not connect in {limit.total_seconds():.0f} s")
        finally:
            self.connecting = False

    def sum(self, tensor: torch.Tensor) -> None:
        self.wait_for([self.all_reduce_async(tensor)])

    def all_reduce_async(self, tensor: torch.Tensor, wire: torch.dtype | None = None) -> Future[None]:
        """On a card it has a stream of its own, or the kernels that the caller goes on to launch would wait for it."""
        after_the_caller = self._backend.after_pending_work(tensor)

        def add_up() -> None:
            with after_the_caller:
                staged = tensor.to(wire or tensor.dtype).to(self.device)
                if staged is tensor and not tensor.is_cuda:
                    self._hand_over(call)
                self._backend.all_reduce(staged, self.timeout)
                if staged is not tensor:
                    self._backend.finish_before_the_host_reads(tensor)
                    with self._writing:
                        self._raise_if_over()
                        tensor.copy_(staged)

        call: Future[None] = Future()
        return self._start(add_up, call)

    def wait_for(self, calls: Sequence[Future[None]]) -> None:
        """On a card the calls were only queued, and this is the one wait for all of them."""
        self._wait([*calls, self._start(self._backend.synchronize)], self.timeout, "a collective timed out")

    def broadcast(self, tensor: torch.Tensor) -> torch.Tensor:
        """Rank 0's tensor, on the link's device. The others pass one of the same shape, which may be overwritten."""
        staged = tensor.to(self.device).contiguous()
        after_the_caller = self._backend.after_pending_work(staged)

        def send() -> None:
            with after_the_caller:
                self._backend.broadcast(staged, self.timeout)

        self.wait_for([self._start(send)])
        return staged

    def gather(self, value: Any) -> list[Any]:
        return gather_by_sum(value, self._rank, self._size, self.sum)

    def from_rank_zero(self, work: Callable[[], Any]) -> Any:
        """The value goes through the store, where the others can look for it for as long as it takes."""
        self._messages += 1
        key, found = f"message-{self._messages}", []

        def look() -> None:
            while not self._store.check([key]):
                self._raise_if_over()
                time.sleep(2 * _GLANCE_SECONDS)
            found.append(json.loads(self._store.get(key)))

        if self._rank == 0:
            found.append(work())
            self._store.set(key, json.dumps(found[0]))
        else:
            self._wait([self._start(look)], timedelta.max, "")
        return found[0]

    def close(self, broken: bool = False) -> None:
        """After this, a sum that is done writes no more."""
        with self._writing:
            self._over = True
            for call in self._harmless:
                call.set_exception(RuntimeError("the link is closed"))
            self._harmless.clear()
        if broken:
            self._backend.abort()
        self._calls.put(None)

    def _wait(self, calls: Sequence[Future[None]], limit: timedelta, too_late: str) -> None:
        try:
            for call in calls:
                self._waiting_since = began = time.monotonic()
                while wait([call], _GLANCE_SECONDS).not_done:
                    self._check()
                    if time.monotonic() - began > limit.total_seconds():
                        raise CollectiveAborted(too_late)
                call.result()
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:  # what both backends raise when a peer is gone
            raise CollectiveAborted(str(error)) from error
        finally:
            self._waiting_since = None

    def _is_given_up(self) -> bool:
        try:
            self._check()
        except CollectiveAborted:
            return True
        return False

    def _raise_if_over(self) -> None:
        if self._over:
            raise RuntimeError("the link is closed")

    def _hand_over(self, call: Future[None]) -> None:
        with self._writing:
            self._raise_if_over()
            self._harmless.remove(call)

    def _start(self, function: Callable[[], None], call: Future[None] | None = None) -> Future[None]:
        call = call or Future()
        with self._writing:
            self._harmless.add(call)
        self._calls.put((function, call))
        return call

    def _serve(self) -> None:
        """Once a call has failed, none is made: the peers would take it for the one that they still wait for."""
        while queued := self._calls.get():
            self._make(*queued)
            del queued  # it holds a tensor
        self._backend.shut_down()  # this can block, so it happens here

    def _make(self, function: Callable[[], None], call: Future[None]) -> None:
        failure = None
        try:
            self._raise_if_over()
            function()
        except Exception as error:  # noqa: BLE001 - raised again in the caller's thread
            self._over, failure = True, error.with_traceback(None)
        with self._writing:
            self._harmless.discard(call)
            if call.done():
                return
            if failure:
                call.set_exception(failure)
            else:
                call.set_result(None)
