"""The decisions of a sweep: which run starts next, and which trials are pruned, paused or replaced."""

import dataclasses
import math
import time
from collections.abc import Callable, Iterator

from raytrain.config.sweep import MAX_TRIALS
from raytrain.errors import InputError, StorageError
from raytrain.process import current_owner
from raytrain.runs import manifest
from raytrain.runs.logs import EVENTS, METRICS
from raytrain.runs.status import Status
from raytrain.sweep.schedulers import Asha, Pbt, rung_steps
from raytrain.sweep.search import next_values
from raytrain.sweep.state import TRIALS, Setting, SweepState, Trial
from raytrain.sweep.trial_jobs import TrialJobs
from raytrain.sweep.trial_planner import STOP_FILES, TrialPlanner, TrialSpec
from raytrain.sweep.trial_runner import TrialReport

SILENT_AFTER_SECONDS = 20
"""An actor reports every few seconds, so a trial that is silent for this long is waiting for a new one."""
_SAVE_SECONDS = 5
"""Between decisions the state is saved this often, so that `raytrain list` shows the trials' progress."""


class SweepController:
    """Gives out a sweep's runs, takes in their reports, and saves each decision in `sweep.json`.

    A run is a trial, or an earlier stage that trials share. `may_write` raises if another driver has taken the sweep.
    """

    def __init__(
        self, jobs: TrialJobs, state: SweepState, planner: TrialPlanner, may_write: Callable[[], None]
    ) -> None:
        self.state = state
        self.running: dict[str, TrialSpec] = {}
        """The runs that have been given out and have not ended, by name."""
        self.statuses: dict[str, Status] = {}
        """The latest status of each of those runs that has sent one."""
        self.stopping = False
        self._jobs = jobs
        self._sweep = jobs.sweep
        self._folder = jobs.folder
        self._planner = planner
        self._may_write = may_write
        self._planned: dict[str, TrialSpec] = {}
        self._stage_errors: dict[str, str] = {}
        self._last_reports: dict[str, float] = {}
        self._last_save = self._last_heartbeat_check = time.monotonic()

        (self._folder / STOP_FILES).delete()
        state.owner = current_owner()
        for _, trial in state.trials():
            trial.idle = None
            if trial.status == "running":
                trial.status = "pending"
        if self._sweep.search != "optuna" and not self._sweep.time:
            while self._draw_setting():
                pass
        self._advance()

    @property
    def finished(self) -> bool:
        return not self.running and (self.stopping or next(self._pending_trials(), None) is None)

    @property
    def most_still_to_start(self) -> int:
        """How many trials have yet to be given out, at the most. Settings may be drawn only as they are needed."""
        pending = sum(trial.status == "pending" for _, trial in self.state.trials())
        if self._sweep.search != "optuna" and not self._sweep.time:
            return pending
        settings = (self._sweep.trials or MAX_TRIALS) * len(self._sweep.each_variant)
        return pending + max(settings - len(self.state.settings), 0) * len(self._sweep.seeds)

    def next_run(self, fits: Callable[[TrialSpec], bool]) -> TrialSpec | None:
        """Give out the run of the first trial that waits for no stage. If it does not fit, none overtakes it."""
        if self.stopping:
            return None
        for setting, trial in self._pending_trials():
            try:
                if trial.name not in self._planned:
                    self._planned[trial.name] = self._planner.next_run(setting, trial)
                spec = self._planned[trial.name]
                if spec.name in self._stage_errors:
                    raise InputError(f"Its stage {spec.name} failed: {self._stage_errors[spec.name]}")
                if spec.name in self.running:
                    continue
                if not fits(spec):
                    return None
            except InputError as error:
                trial.status = "failed"
                trial.error = str(error)
                self._advance()
                continue
            if spec.name == trial.name:
                trial.status = "running"
                trial.idle = "waiting"
            spec.stop_file.delete()
            self.running[spec.name] = spec
            self._save()
            return spec
        return None

    def on_report(self, report: TrialReport) -> None:
        """Act on a report. A storage fault is raised, since it would fail each trial and leave a false winner."""
        self._last_reports[report.name] = time.monotonic()
        if report.status:
            self.statuses[report.name] = report.status
            self.state.worker_seconds[report.name] = round(report.status.worker_seconds, 1)
        if found := self.state.find_trial(report.name):
            self._on_trial_report(*found, report)
        elif report.error and report.ending == "failed":
            self._stage_errors[report.name] = report.error
        if report.ending:
            del self.running[report.name]
            self.statuses.pop(report.name, None)
            del self._last_reports[report.name]
            self._planned = {name: spec for name, spec in self._planned.items() if spec.name != report.name}
            self._advance()
        elif self._workers != self.state.workers or time.monotonic() - self._last_save > _SAVE_SECONDS:
            self._save()
        if report.ending == "stopped" and report.error:
            raise StorageError(f"{report.name}: {report.error}")

    def check_heartbeats(self) -> None:
        """Mark the trials whose actors have gone silent as waiting. Call this often."""
        now = time.monotonic()
        if now - self._last_heartbeat_check > SILENT_AFTER_SECONDS / 2:
            # The driver was busy with something else, so it could not have received any report.
            self._last_reports = dict.fromkeys(self._last_reports, now)
        self._last_heartbeat_check = now
        for name in self.running:
            if now - self._last_reports.get(name, math.inf) > SILENT_AFTER_SECONDS:
                del self._last_reports[name]
                if found := self.state.find_trial(name):
                    _, trial = found
                    self._set_waiting(trial, True)

    def stop(self) -> None:
        """Ask every run to save and stop."""
        if not self.stopping:
            self.stopping = True
            for spec in self.running.values():
                spec.stop_file.write(b"")

    def stop_the_clock(self) -> None:
        """Leave the time since the last save out of the sweep's `time`. Call this often while it has no workers."""
        self._last_save = time.monotonic()

    @property
    def _workers(self) -> int:
        return sum(status.workers for status in self.statuses.values())

    def _pending_trials(self) -> Iterator[tuple[Setting, Trial]]:
        """Yield the trials that could start.

        A new setting is drawn at the last moment, when most is known, and not while others wait for a stage.
        """
        while True:
            pending = [(setting, trial) for setting, trial in self.state.trials() if trial.status == "pending"]
            yield from pending
            if any(trial.status == "pending" for _, trial in pending):
                return
            out_of_time = self.state.seconds + time.monotonic() - self._last_save > self._sweep.seconds
            if out_of_time or not self._draw_setting():
                return

    def _draw_setting(self) -> bool:
        """Add a setting to the variant that has the fewest, and return False if no variant can have another."""
        for variant in sorted(self._sweep.each_variant, key=lambda variant: len(self.state.settings_of(variant))):
            values = next_values(self._sweep, self.state, variant)
            if values is not None:
                self._add_seeds(self.state.add_setting(variant, values))
                return True
        return False

    def _add_seeds(self, setting: Setting) -> None:
        """Add a setting's missing trials. Under a scheduler, the other seeds run only if the first reaches the end."""
        if not setting.trials:
            setting.add_trial(self._sweep.seeds[0])
        if not self._sweep.scheduler or setting.trials[0].status == "finished":
            for seed in self._sweep.seeds:
                if all(seed != trial.seed for trial in setting.trials):
                    setting.add_trial(seed)

    def _on_trial_report(self, setting: Setting, trial: Trial, report: TrialReport) -> None:
        if report.status:
            trial.step = report.status.step
            trial.total_steps = report.status.total_steps
        self._set_waiting(trial, bool(report.status and report.status.state == "waiting" and not report.ending))
        if report.dev:
            # A model that outputs NaN still picks some label, and could score well by luck.
            finite = all(value is not None and math.isfinite(value) for value in report.dev.values())
            trial.dev = report.dev.get(self.state.goals[setting.variant].metric) if finite else None
            if not report.ending and trial.status == "running" and self.running[trial.name].scheduled:
                self._apply_scheduler(setting, trial, report.step)
        if report.ending == "finished":
            trial.status = "finished"
            trial.step = report.step
        elif report.ending == "failed":
            trial.status = "failed"
            trial.error = report.error
        elif report.ending and trial.status == "running":
            trial.status = "pending"

    def _set_waiting(self, trial: Trial, waiting: bool) -> None:
        if waiting != bool(trial.idle):
            trial.idle = "waiting" if waiting else None
            self._save()

    def _apply_scheduler(self, setting: Setting, trial: Trial, step: int) -> None:
        """Pause or prune a trial, if need be, when the evaluation at `step` has brought it to a new rung."""
        scheduler = self._sweep.scheduler
        assert scheduler
        reached = sum(rung <= step for rung in rung_steps(scheduler, trial.total_steps))
        if reached <= len(trial.rungs) or step >= trial.total_steps:
            return
        trial.rungs += [trial.dev] * (reached - len(trial.rungs))
        rivals = [each.trials[0] for each in self.state.settings_of(setting.variant)]
        if scheduler.kind == "pbt":
            trial.status = "paused"
        elif Asha(self.state.goals[setting.variant], scheduler.reduction).should_stop(trial, rivals):
            trial.status = "pruned"
        self._save()
        if trial.status != "running":
            self.running[trial.name].stop_file.write(b"")

    def _advance(self) -> None:
        """Add the trials that have become due: further seeds, and the next generation of PBT."""
        for setting in self.state.settings:
            self._add_seeds(setting)
        for variant in self._sweep.each_variant:
            trials = self.state.trials(variant)
            if not any(trial.status == "pending" or trial.name in self.running for _, trial in trials):
                self._next_generation(variant)
        self._save()

    def _next_generation(self, variant: str) -> None:
        """Let the paused trials go on. Each of the worst gives its place to a child of one of the best."""
        paused = [(setting, trial) for setting, trial in self.state.trials(variant) if trial.status == "paused"]
        if not paused or not self._sweep.scheduler:
            return
        population = [trial for _, trial in paused]
        values_of = {trial.name: setting.values for setting, trial in paused}
        for trial in population:
            trial.status = "pending"
        pbt = Pbt(self.state.goals[variant], self._sweep.scheduler.reduction)
        for loser, winner in pbt.exploit(population):
            checkpoints = manifest.list_checkpoints(self._folder / TRIALS / winner.name / "checkpoints")
            complete = [name for name, whole in checkpoints.items() if whole]
            if not complete:  # its driver was killed before it could save
                continue
            if manifest.step_of(complete[0]) >= winner.total_steps:  # a child would not train with its own values
                continue
            values = pbt.explore(self._sweep, values_of[winner.name], self._jobs.mutable_keys(variant), loser.name)
            self._add_child(variant, values, winner, complete[0])
            loser.status = "pruned"

    def _add_child(self, variant: str, values: dict[str, object], parent: Trial, checkpoint: str) -> None:
        """Add a trial that resumes a copy of its parent's checkpoint and logs, with other values."""
        setting = self.state.add_setting(variant, values)
        setting.parent = parent.name
        setting.parent_step = manifest.step_of(checkpoint)
        child = dataclasses.replace(parent, name=f"{setting.name}-s{parent.seed}", rungs=list(parent.rungs))
        setting.trials = [child]
        source = self._folder / TRIALS / parent.name
        target = self._folder / TRIALS / child.name
        target.delete()
        (source / "checkpoints" / checkpoint).copy_to(target / "checkpoints" / checkpoint)
        for log in (METRICS, EVENTS):
            (target / log).write((source / log).read() or b"")

    def _save(self) -> None:
        now = time.monotonic()
        self.state.seconds = round(self.state.seconds + now - self._last_save, 3)
        self._last_save = now
        self.state.workers = self._workers
        self.state.updated = time.time()
        self._may_write()
        self.state.write(self._folder)
