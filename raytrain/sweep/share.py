"""Keeping a sweep's trials within what the queue grants it. A sweep shrinks by stopping whole trials, which resume."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

from raytrain.cluster.grant import Grant, Need
from raytrain.config.job import MAX_WORKERS, Cluster, Job

if TYPE_CHECKING:
    from raytrain.sweep.controller import SweepController
    from raytrain.sweep.trial_planner import TrialSpec


def need_of_a_run(job: Job) -> Need:
    """Return what one of a sweep's runs needs. An export or a merge takes a slot here, since an actor does it."""
    if job.trains:
        return Need.of(job)
    return Need(1, 1, cpus=job.cluster.cpus, gpus=None if job.cluster.gpus == "auto" else job.cluster.gpus)


def need_of_a_sweep(jobs: Sequence[Job], runs: int = 1) -> Need:
    """Return what is needed for `runs` at once, if each is as large as the largest of the `jobs`."""
    needs = [need_of_a_run(job) for job in jobs]
    replica = math.lcm(*(need.replica for need in needs))
    least = math.ceil(max(need.least for need in needs) / replica) * replica
    widest = max(least, *(need.most for need in needs))
    step = least if all(need.least == need.most == least for need in needs) else replica
    gpus = [need.gpus for need in needs]
    most_gpus = None if None in gpus else max(each or 0 for each in gpus)
    return Need(least, min(widest * runs, MAX_WORKERS), step, replica, max(need.cpus for need in needs), most_gpus)


class SweepShare:
    """Charges each run that is under way for its workers, and stops the latest when the grant no longer covers all."""

    def __init__(self, grant: Grant, controller: "SweepController", jobs: Sequence[Job], parallel: float) -> None:
        self._grant = grant
        self._controller = controller
        self._jobs = jobs
        self._parallel = parallel
        self._charged: dict[str, int] = {}
        self._stopping: set[str] = set()
        self._asked_runs = 0
        self.has_more = True
        """Whether a run is ready to start, and lacks only the room."""

    @property
    def is_limited(self) -> bool:
        return self._grant.is_limited

    @property
    def room(self) -> float:
        """The workers that are granted and not in use. There are none while another run waits for a node to empty."""
        if self._grant.vacate:
            return 0
        return self._grant.workers - sum(self._charged.get(name, 0) for name in self._controller.running)

    @property
    def is_paused(self) -> bool:
        return not self._controller.running and self.room < need_of_a_sweep(self._jobs).least

    def fits(self, spec: "TrialSpec") -> bool:
        fits = need_of_a_run(spec.run_spec.job).within(self.room) > 0
        self.has_more = self.has_more or not fits
        return fits

    def charge(self, spec: "TrialSpec", cluster: Cluster) -> Cluster:
        """Charge a run that has just been given out, and return its `cluster` section with the workers that it gets."""
        self._stopping.discard(spec.name)
        self._charged[spec.name] = 0
        need = need_of_a_run(spec.run_spec.job)
        self._charged[spec.name] = workers = need.within(self.room) or need.least  # the grant may just have fallen
        return cluster.model_copy(update={"workers": (min(cluster.least_workers, workers), workers)})

    def tick(self, nodes: dict[str, str]) -> None:
        """Follow the grant. `nodes` has the node of each run's actor."""
        running = self._controller.running
        waiting = self._controller.most_still_to_start if self.has_more else 0
        runs = int(max(min(len(running) + waiting, self._parallel), 1))
        if runs != self._asked_runs:
            self._asked_runs = runs
            self._grant.ask(need_of_a_sweep(self._jobs, runs))
        if not self._grant.workers:
            self._controller.stop_the_clock()

        for name in running:
            # The nodes of a run with several workers are not known here.
            if self._grant.is_in_the_way and (self._charged[name] > 1 or nodes.get(name) in self._grant.vacate):
                self._stop(name)
        going_on = [name for name in running if name not in self._stopping]
        while sum(self._charged[name] for name in going_on) > self._grant.workers:
            self._stop(going_on.pop())
        could_start_another = self.has_more and len(running) < self._parallel
        if not could_start_another and len(going_on) == len(running):
            self._restart_one_that_can_grow()

    def _restart_one_that_can_grow(self) -> None:
        for name, spec in self._controller.running.items():
            if need_of_a_run(spec.run_spec.job).within(self._charged[name] + self.room) > self._charged[name]:
                self._stop(name)
                return

    def _stop(self, name: str) -> None:
        if name not in self._stopping:
            self._stopping.add(name)
            self._controller.running[name].stop_file.write(b"")
