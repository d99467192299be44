"""Gives out a sweep's work and takes in its reports."""

import dataclasses
import math
import time
from collections.abc import Callable, Iterator

from raytrain.errors import InputError, StorageError
from raytrain.runs import manifest
from raytrain.runs.logs import EVENTS, METRICS
from raytrain.runs.status import Status
from raytrain.sweep import schedulers
from raytrain.sweep.hyperparameters import label_for_tensorboard
from raytrain.sweep.search import next_values
from raytrain.sweep.state import TRIALS, Setting, SweepState, Trial
from raytrain.sweep.trial_jobs import TrialJobs
from raytrain.sweep.trial_planner import HALTS, TrialPlanner, TrialSpec
from raytrain.sweep.trial_runner import TrialReport

SILENT_AFTER_SECONDS = 20
"""An actor reports every few seconds, so a trial that is silent for this long is waiting for a new one."""


class SweepController:
    def __init__(
        self, recipes: TrialJobs, record: SweepState, orders: TrialPlanner, may_write: Callable[[], None]
    ) -> None:
        self.record, self.sweep, self.folder = record, recipes.sweep, recipes.folder
        self.out: dict[str, TrialSpec] = {}
        self.statuses: dict[str, Status] = {}
        """Of the orders that are out."""
        self.stopping = False
        self._recipes, self._orders, self._may_write = recipes, orders, may_write
        self._ready: dict[str, TrialSpec] = {}
        self._broken_stages: dict[str, str] = {}
        self._heard: dict[str, float] = {}
        self._clock = self._listened = time.monotonic()
        (self.folder / HALTS).delete()
        for _, trial in record.trials():
            trial.status, trial.idle = "pending" if trial.status == "running" else trial.status, None
        if self.sweep.search != "optuna" and not self.sweep.time:
            while self._draw():
                pass
        self._move_on()

    @property
    def finished(self) -> bool:
        return not self.out and (self.stopping or next(self._waiting(), None) is None)

    def next_order(self, has_room: Callable[[TrialSpec], bool]) -> TrialSpec | None:
        """The first that is not waiting for a stage. If there is no room for it, none overtakes it."""
        for setting, trial in () if self.stopping else self._waiting():
            try:
                order = self._ready[trial.name] = self._ready.get(trial.name) or self._orders.next_for(setting, trial)
                if order.name in self._broken_stages:
                    raise InputError(f"Its stage {order.name} failed: {self._broken_stages[order.name]}")
                if order.name in self.out:
                    continue
                if not has_room(order):
                    return None
            except InputError as error:
                trial.status, trial.error = "failed", str(error)
                self._move_on()
                continue
            if order.name == trial.name:
                trial.status, trial.idle = "running", "waiting"
                values = order.values | ({"variant": setting.variant} if setting.variant else {})
                label_for_tensorboard(order.run_spec.run, values, self.record.goals[setting.variant].metric)
            order.halt.delete()
            self.out[order.name] = order
            self._save()
            return order
        return None

    def hear(self, report: TrialReport) -> None:
        """A fault of the storage is raised, since it would fail each trial in turn and leave a false winner."""
        self._heard[report.name] = time.monotonic()
        if report.status:
            self.statuses[report.name] = report.status
        found = next((pair for pair in self.record.trials() if pair[1].name == report.name), None)
        if found:
            self._hear_of_trial(*found, report)
        elif report.error and report.ending == "failed":
            self._broken_stages[report.name] = report.error
        if report.ending:
            del self.out[report.name]
            self.statuses.pop(report.name, None)
            del self._heard[report.name]
            self._ready = {name: order for name, order in self._ready.items() if order.name != report.name}
            self._move_on()
        if report.ending == "stopped" and report.error:
            raise StorageError(f"{report.name}: {report.error}")

    def notice_silence(self) -> None:
        """Call this often. While the driver was busy with something else, it could not have heard anyone."""
        before, self._listened = self._listened, time.monotonic()
        if self._listened - before > SILENT_AFTER_SECONDS / 2:
            self._heard = dict.fromkeys(self._heard, self._listened)
        for name in self.out:
            if self._listened - self._heard.get(name, math.inf) > SILENT_AFTER_SECONDS:
                del self._heard[name]
                for _, trial in self.record.trials():
                    if trial.name == name:
                        self._set_waiting(trial, True)

    def stop(self) -> None:
        """Ask every run to save and stop."""
        if not self.stopping:
            self.stopping = True
            for order in self.out.values():
                order.halt.write(b"")

    def _waiting(self) -> Iterator[tuple[Setting, Trial]]:
        """A new setting is drawn at the last moment, when most is known, and not while others wait for a stage."""
        while True:
            pending = [pair for pair in self.record.trials() if pair[1].status == "pending"]
            yield from pending
            if any(trial.status == "pending" for _, trial in pending):
                return
            if self.record.seconds + time.monotonic() - self._clock > self.sweep.seconds or not self._draw():
                return

    def _draw(self) -> bool:
        for variant in sorted(self.sweep.each_variant, key=lambda variant: len(self.record.of(variant))):
            if (values := next_values(self.sweep, self.record, variant)) is not None:
                self._add_seeds(self.record.add_setting(variant, values))
                return True
        return False

    def _add_seeds(self, setting: Setting) -> None:
        """Under ASHA the first seed races alone, and the others follow it only if it reaches the end."""
        if not setting.trials:
            setting.add_trial(self.sweep.seeds[0])
        if not self.sweep.scheduler or setting.trials[0].status == "finished":
            for seed in self.sweep.seeds:
                if all(seed != trial.seed for trial in setting.trials):
                    setting.add_trial(seed)

    def _hear_of_trial(self, setting: Setting, trial: Trial, report: TrialReport) -> None:
        if report.status:
            trial.step, trial.total_steps = report.status.step, report.status.total_steps
        self._set_waiting(trial, bool(report.status and report.status.state == "waiting" and not report.ending))
        if report.dev:
            # A model that outputs NaN still picks some label, and could score well by luck.
            sound = all(value is not None and math.isfinite(value) for value in report.dev.values())
            trial.dev = report.dev.get(self.record.goals[setting.variant].metric) if sound else None
            if not report.ending and trial.status == "running" and self.out[trial.name].raced:
                self._race(setting, trial, report.step)
        if report.ending == "finished":
            trial.status, trial.step = "finished", report.step
        elif report.ending == "failed":
            trial.status, trial.error = "failed", report.error
        elif report.ending and trial.status == "running":
            trial.status = "pending"

    def _set_waiting(self, trial: Trial, waiting: bool) -> None:
        if waiting != bool(trial.idle):
            trial.idle = "waiting" if waiting else None
            self._save()

    def _race(self, setting: Setting, trial: Trial, step: int) -> None:
        scheduler = self.sweep.scheduler
        assert scheduler
        reached = sum(rung <= step for rung in schedulers.rung_steps(scheduler, trial.total_steps))
        if reached <= len(trial.rungs) or step >= trial.total_steps:
            return
        trial.rungs += [trial.dev] * (reached - len(trial.rungs))
        rivals = [each.trials[0] for each in self.record.of(setting.variant)]
        if scheduler.kind == "pbt":
            trial.status = "paused"
        elif not schedulers.passes(trial, rivals, self.record.goals[setting.variant], scheduler.reduction):
            trial.status = "pruned"
        self._save()
        if trial.status != "running":
            self.out[trial.name].halt.write(b"")

    def _move_on(self) -> None:
        for setting in self.record.settings:
            self._add_seeds(setting)
        for variant in self.sweep.each_variant:
            members = self.record.trials(variant)
            if not any(trial.status == "pending" or trial.name in self.out for _, trial in members):
                self._next_generation(
                    {trial.name: (each, trial) for each, trial in members if trial.status == "paused"}
                )
        self._save()

    def _next_generation(self, paused: dict[str, tuple[Setting, Trial]]) -> None:
        """A loser's place goes to a new trial, which resumes a copy of a winner's checkpoint with nudged values."""
        if not paused or not self.sweep.scheduler:
            return
        trials, variant = [trial for _, trial in paused.values()], next(iter(paused.values()))[0].variant
        for trial in trials:
            trial.status = "pending"
        for loser, winner in schedulers.replacements(
            trials, self.record.goals[variant], self.sweep.scheduler.reduction
        ):
            source = self.folder / TRIALS / winner.name
            saved = [name for name, whole in manifest.list_checkpoints(source / "checkpoints").items() if whole]
            if not saved:  # its driver was killed before it could save
                continue
            names = self._recipes.changeable(variant)
            values = schedulers.perturbed(self.sweep, paused[winner.name][0].values, names, loser.name)
            child = self.record.add_setting(variant, values)
            child.parent, child.parent_step = winner.name, manifest.step_of(saved[0])
            child.trials = [dataclasses.replace(winner, name=f"{child.name}-s{winner.seed}", rungs=list(winner.rungs))]
            target = self.folder / TRIALS / child.trials[0].name
            target.delete()
            (source / "checkpoints" / saved[0]).copy_to(target / "checkpoints" / saved[0])
            for log in (METRICS, EVENTS):
                (target / log).write((source / log).read() or b"")
            loser.status = "pruned"

    def _save(self) -> None:
        now = time.monotonic()
        self.record.seconds, self._clock = round(self.record.seconds + now - self._clock, 3), now
        self._may_write()
        self.record.write(self.folder)
