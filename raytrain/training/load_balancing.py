"""Which worker computes which micro-batch. The choice changes how long a step takes, never what it computes."""

import statistics
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch

from raytrain.data.samplers import assign_micro_batches

_TIMINGS_KEPT = 5
_WORTHWHILE = 0.85
"""Shares stay even unless uneven ones would take less than this share of the time."""
_UPDATE_TOKENS = 256
"""A straggler is slow at its exchange and its update too. Whatever the model, those cost about this many tokens."""
_PROBE_BUDGET = 0.02
"""The share of the time that may go on finding out whether an idle straggler has recovered."""


class LoadBalancer:
    """Shares out the micro-batches of each step by the workers' recent speeds.

    Every worker of a group keeps one and gives it the same timings, so all of them reach the same shares.
    """

    def __init__(self, workers: int) -> None:
        self._timings: list[deque[float]] = [deque(maxlen=_TIMINGS_KEPT) for _ in range(workers)]
        self._idle_seconds = [0.0] * workers
        self._probed: set[int] = set()

    def observe(self, seconds_per_token: Sequence[float]) -> None:
        """Take in each worker's latest timing, which is 0 for one that had nothing to do."""
        for worker, timing in enumerate(seconds_per_token):
            if not timing:
                continue
            if worker in self._probed:  # its earlier timings are from before it was left out
                self._probed.remove(worker)
                self._timings[worker].clear()
            self._timings[worker].append(timing)

    def paces(self) -> list[float]:
        """Return each worker's recent seconds per token. One that has not been timed counts as the fastest."""
        known = [statistics.median(timings) if timings else None for timings in self._timings]
        fastest = min((pace for pace in known if pace), default=1.0)
        return [pace or fastest for pace in known]

    def assign(self, costs: Sequence[int]) -> list[list[int]]:
        """Return the shares of the next step. A worker that has long been left out gets the cheapest micro-batch."""
        paces = self.paces()
        shares = shares_for(costs, paces)
        if shares == assign_micro_batches(costs, len(paces)):
            return shares
        seconds = _seconds_for(shares, costs, paces)
        for worker, share in enumerate(shares):
            self._idle_seconds[worker] = 0.0 if share else self._idle_seconds[worker] + seconds
        cheapest = min(range(len(costs)), key=costs.__getitem__)
        longest_idle = max(range(len(shares)), key=self._idle_seconds.__getitem__)
        if self._idle_seconds[longest_idle] * _PROBE_BUDGET > (_UPDATE_TOKENS + costs[cheapest]) * paces[longest_idle]:
            next(share for share in shares if cheapest in share).remove(cheapest)
            shares[longest_idle].append(cheapest)
            self._idle_seconds[longest_idle] = 0.0
            self._probed.add(longest_idle)
        return shares


def shares_for(costs: Sequence[int], paces: Sequence[float]) -> list[list[int]]:
    """Return the micro-batches of each worker, costliest first. Each goes to the one that would finish it soonest."""
    even = assign_micro_batches(costs, len(paces))
    if max(paces) * _WORTHWHILE <= min(paces):
        return even
    uneven: list[list[int]] = [[] for _ in paces]
    loads = [_UPDATE_TOKENS] * len(paces)
    for item in sorted(range(len(costs)), key=lambda item: -costs[item]):
        finishes = [(load + costs[item]) * pace for load, pace in zip(loads, paces, strict=True)]
        worker = finishes.index(min(finishes))
        uneven[worker].append(item)
        loads[worker] += costs[item]
    return uneven if _seconds_for(uneven, costs, paces) < _WORTHWHILE * _seconds_for(even, costs, paces) else even


def _seconds_for(shares: Sequence[Sequence[int]], costs: Sequence[int], paces: Sequence[float]) -> float:
    """Return how long a step would take. A worker with no share makes its update while the others compute."""
    working = ((share, pace) for share, pace in zip(shares, paces, strict=True) if share)
    return max((_UPDATE_TOKENS + sum(costs[item] for item in share)) * pace for share, pace in working)


class Stopwatch:
    """Times a worker's passes. A card runs behind its host, so a timing is read only once its step is over."""

    def __init__(self, device: torch.device) -> None:
        self._on_card = device.type == "cuda"
        self._tokens = 0
        self._seconds: Callable[[], float] = lambda: 0.0

    @contextmanager
    def timing(self, tokens: int) -> Iterator[None]:
        self._tokens = 0
        if self._on_card:
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            start.record()
            yield
            end.record()
            self._seconds = lambda: start.elapsed_time(end) / 1000
        else:
            began = time.perf_counter()
            yield
            seconds = time.perf_counter() - began
            self._seconds = lambda: seconds
        self._tokens = tokens

    def seconds_per_token(self) -> float:
        """Return the pace of the last passes that were timed, or 0 if there were none."""
        return self._seconds() / self._tokens if self._tokens else 0.0
