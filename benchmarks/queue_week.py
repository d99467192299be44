"""A seeded simulation of a team's week on 64 spot GPUs, under raytrain's allocator and under two usual schedulers."""

import dataclasses
import math
import random
import statistics
from collections.abc import Callable
from dataclasses import dataclass, field

import typer

from raytrain.cluster.grant import Need
from raytrain.service.allocator import GROWTH_DELAY_SECONDS, GrowthDamper, Request, Resources, allocate, in_line

HOUR = 3600
WEEK = 7 * 24 * HOUR
GPUS = 64
OWNERS = 6
LOAD = 0.7
"""The week's work, as a share of the cluster's time. Three quarters of it arrives in office hours."""
URGENT_SHARE = 0.1
SCALING = 0.95
"""A run on n GPUs is n to this power times as fast as on one."""
GPU_LIFE_SECONDS = 24 * HOUR
GPU_RETURN_SECONDS = 600
CHECKPOINT_SECONDS = 300
KINDS = [(0.60, 1, 4, 2), (0.25, 2, 16, 30), (0.12, 8, 8, 60), (0.03, 8, 32, 600)]
"""For each kind of job: its share of all jobs, its fewest and most GPUs, and its mean GPU-hours."""


@dataclass(frozen=True)
class Costs:
    """Seconds on a slow machine with no forking, by `benchmarks.queue_costs` and `benchmarks.preemption`."""

    driver: float = 14
    """From a first grant until the driver asks for workers."""
    worker: float = 12
    """From then until a worker makes steps. It holds its GPU meanwhile."""
    regroup: float = 0.8
    """The pause of a run when a worker joins, leaves or is lost."""
    save: float = 1.5
    """From a grant of no workers until the run has saved and its GPUs are free."""


@dataclass
class Run:
    request: Request
    work: float
    """The seconds that it would take on one GPU."""
    done: float = 0
    saved: float = 0
    next_save: float = 0
    ready_at: list[float] = field(default_factory=list)
    """For each GPU that it holds, when its worker can make steps."""
    paused_until: float = 0
    has_driver: bool = False
    first_step: float | None = None
    finished: float = 0

    def workers(self, now: float) -> int:
        ready = sum(moment <= now for moment in self.ready_at)
        return ready if ready >= self.request.need.least and now >= self.paused_until else 0


Policy = Callable[[list[Run], int, float], dict[str, int]]


def week_of_jobs(seed: int) -> list[Run]:
    rng = random.Random(seed)
    runs: list[Run] = []
    while sum(run.work for run in runs) < LOAD * GPUS * WEEK:
        _, least, most, hours = rng.choices(KINDS, [kind[0] for kind in KINDS])[0]
        in_the_office = (24 * rng.randrange(5) + rng.uniform(9, 18)) * HOUR
        arrival = in_the_office if rng.random() < 0.75 else rng.uniform(0, WEEK)
        is_urgent = hours < 100 and rng.random() < URGENT_SHARE
        need = Need(least, most, gpus=1)
        request = Request(str(len(runs)), str(rng.randrange(OWNERS)), int(is_urgent), arrival, need)
        runs.append(Run(request, hours * HOUR * rng.lognormvariate(-0.125, 0.5)))
    return sorted(runs, key=lambda run: run.request.arrival)


def shrinking() -> Policy:
    damper = GrowthDamper({})

    def grants(runs: list[Run], gpus: int, now: float) -> dict[str, int]:
        return damper.grants(allocate([run.request for run in runs], [Resources(1, 1)] * gpus, {}).workers, now)

    return grants


def first_come(runs: list[Run], gpus: int, now: float) -> dict[str, int]:
    """Start runs in their order of arrival, and take nothing from one that has started."""
    grants = {}
    for run in sorted(runs, key=lambda run: not run.has_driver):
        if run.request.need.least > gpus:
            break
        grants[run.request.name] = run.request.need.least
        gpus -= run.request.need.least
    return grants


def kill_and_restart(runs: list[Run], gpus: int, now: float) -> dict[str, int]:
    """Start whatever fits, by priority and then by age. Only a higher priority kills a run."""
    running = {run.request.name for run in runs if run.ready_at}
    line = sorted(in_line(run.request for run in runs), key=lambda each: (-each.priority, each.name not in running))
    grants = {}
    for request in line:
        if request.need.least <= gpus:
            grants[request.name] = request.need.least
            gpus -= request.need.least
    return grants


class Week:
    """The simulation. With `elastic`, runs resize and save as raytrain's do. Otherwise a run that loses a GPU dies."""

    def __init__(self, runs: list[Run], policy: Policy, elastic: bool, costs: Costs, seed: int) -> None:
        self.runs = runs
        self.redone = self.idle = 0.0
        self._policy, self._elastic, self._costs = policy, elastic, costs
        self._now = 0.0
        self._active: list[Run] = []
        self._returns: list[float] = []
        self._losses = random.Random(f"losses {seed}")  # so that every policy meets the same ones

    def simulate(self) -> "Week":
        arriving = self.runs[::-1]
        next_loss = self._losses.expovariate(GPUS / GPU_LIFE_SECONDS)
        look_again = math.inf
        while arriving or self._active:
            changes = [next_loss, look_again, *self._returns, *(run.request.arrival for run in arriving[-1:])]
            self._advance(min(*changes, *map(self._next_change, self._active), math.inf))
            has_changed = any(self._now >= moment for moment in changes) or any(run.finished for run in self._active)
            self._active = [run for run in self._active if not run.finished]
            self._returns = [moment for moment in self._returns if moment > self._now]
            while arriving and arriving[-1].request.arrival <= self._now:
                self._active.append(arriving.pop())
            if self._now >= next_loss:
                self._lose_a_gpu()
                next_loss += self._losses.expovariate(GPUS / GPU_LIFE_SECONDS)
            if has_changed:
                self._apply(self._policy(self._active, GPUS - len(self._returns), self._now))
                look_again = math.inf if self._now >= look_again else self._now + GROWTH_DELAY_SECONDS + 0.2
        return self

    def _next_change(self, run: Run) -> float:
        moments = [moment for moment in (*run.ready_at, run.paused_until) if moment > self._now]
        if workers := run.workers(self._now):
            moments += [max(run.next_save, self._now), self._now + (run.work - run.done) / workers**SCALING]
        return min(moments, default=math.inf)

    def _advance(self, until: float) -> None:
        for run in self._active:
            workers = run.workers(self._now)
            run.done += (until - self._now) * workers**SCALING
            self.idle += (until - self._now) * (len(run.ready_at) - workers)
            if workers and run.first_step is None:
                run.first_step = self._now
            if workers and until >= run.next_save:
                run.saved = run.done
                run.next_save = until + CHECKPOINT_SECONDS
            if run.done >= run.work - 1e-3:
                run.finished = until
        self._now = until

    def _lose_a_gpu(self) -> None:
        """The GPU is taken with no notice."""
        lost = self._losses.randrange(GPUS)
        self._returns.append(self._now + self._losses.expovariate(1 / GPU_RETURN_SECONDS))
        holders = [run for run in self._active for _ in run.ready_at]
        if lost >= len(holders):
            return
        run = holders[lost]
        run.ready_at.pop(0)
        run.paused_until = self._now + self._costs.regroup
        if not (self._elastic and any(moment <= self._now for moment in run.ready_at)):
            self._kill(run)

    def _kill(self, run: Run) -> None:
        """A run starts again from its checkpoint. It is spared a new driver, whatever the policy."""
        self.redone += run.done - run.saved
        run.done = run.saved
        run.ready_at = []

    def _apply(self, grants: dict[str, int]) -> None:
        costs = self._costs
        for run in self._active:
            granted = grants.get(run.request.name, 0)
            held = len(run.ready_at)
            if granted > held:
                start = costs.worker if run.has_driver else costs.driver + costs.worker
                run.ready_at += [self._now + start] * (granted - held)
                run.has_driver = True
                if held:
                    self.idle += held * costs.regroup
                    run.done -= held**SCALING * costs.regroup
                else:
                    run.next_save = self._now + start + CHECKPOINT_SECONDS
            elif granted < held and not self._elastic:
                self._kill(run)
            elif granted < held:
                self.idle += (held - granted) * costs.save
                run.ready_at = sorted(run.ready_at)[:granted]
                run.paused_until = self._now + costs.regroup
                if not granted:
                    run.saved = run.done


def with_a_fixed_size(runs: list[Run], size: Callable[[Need], int]) -> list[Run]:
    for run in runs:
        gpus = size(run.request.need)
        run.request = dataclasses.replace(run.request, need=Need(gpus, gpus, gpus=1))
    return runs


def row(name: str, weeks: list[Week]) -> str:
    runs = [run for week in weeks for run in week.runs]
    waits = [((run.first_step or 0) - run.request.arrival) / 60 for run in runs]
    urgent = [wait for run, wait in zip(runs, waits, strict=True) if run.request.priority]
    hours = statistics.fmean((run.finished - run.request.arrival) / HOUR for run in runs)
    figures = [statistics.fmean(waits), statistics.quantiles(waits, n=20)[-1], statistics.quantiles(urgent, n=20)[-1]]
    figures += [hours, *(statistics.fmean(getattr(week, key) for week in weeks) / HOUR for key in ("redone", "idle"))]
    return f"| {name} | " + " | ".join(f"{figure:,.1f}" for figure in figures) + " |"


def main(
    seeds: int = 5, cost_factor: float = typer.Option(1, help="Multiplies every cost, as a large model would.")
) -> None:
    costs = Costs(*(cost_factor * seconds for seconds in dataclasses.astuple(Costs())))
    sizes: dict[str, Callable[[Need], int]] = {
        "fewest GPUs": lambda need: need.least,
        "middle size": lambda need: round(math.sqrt(need.least * need.most)),
        "most GPUs": lambda need: need.most,
    }
    print(f"{statistics.fmean(len(week_of_jobs(seed)) for seed in range(seeds)):.0f} jobs a week. {costs}")
    print("| | wait, mean (min) | 95th percentile | of urgent jobs | to finish (h) | GPU-hours redone | held idle |")
    weeks = [Week(week_of_jobs(seed), shrinking(), True, costs, seed).simulate() for seed in range(seeds)]
    print(row("raytrain", weeks))
    for title, policy in (("First come", first_come), ("Kill and restart", kill_and_restart)):
        for name, size in sizes.items():
            jobs = [with_a_fixed_size(week_of_jobs(seed), size) for seed in range(seeds)]
            weeks = [Week(runs, policy, False, costs, seed).simulate() for seed, runs in enumerate(jobs)]
            print(row(f"{title}, {name}", weeks))


if __name__ == "__main__":
    typer.run(main)
