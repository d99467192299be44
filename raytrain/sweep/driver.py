"""A sweep in progress, as the pool that executes its runs sees it."""

from collections.abc import Callable
from dataclasses import dataclass

from raytrain.sweep.callback import SweepCallback
from raytrain.sweep.controller import SweepController
from raytrain.sweep.experiment.publisher import TuneExperiment
from raytrain.sweep.trackers import SweepTrackers
from raytrain.sweep.trial_jobs import TrialJobs
from raytrain.sweep.trial_planner import TrialSpec
from raytrain.sweep.trial_runner import TrialReport


@dataclass(frozen=True)
class SweepDriver:
    """Passes what happens in a pool to the controller, which decides, and then to those who follow the sweep.

    A pool works inside `experiment.running()`. Until `controller.finished`, it takes runs from `next_run`, gives their
    reports to `on_report`, and calls `tick`.
    """

    jobs: TrialJobs
    controller: SweepController
    experiment: TuneExperiment
    trackers: SweepTrackers
    callback: SweepCallback
    stop_requested: Callable[[], bool]

    def next_run(self, fits: Callable[[TrialSpec], bool]) -> TrialSpec | None:
        spec = self.controller.next_run(fits)
        self.experiment.update()
        if spec:
            self.experiment.on_dispatch(spec.name)
        return spec

    def on_report(self, report: TrialReport) -> None:
        spec = self.controller.running[report.name]
        self.controller.on_report(report)
        self.experiment.on_report(report)
        self.trackers.on_report(spec, report)

    def on_actor_lost(self, name: str) -> None:
        self.callback.warn(f"{name} lost its process, and will go on from its last checkpoint.")
        self.experiment.on_actor_lost(name)

    def tick(self) -> None:
        """Do what depends on time or on a signal. Call this often, even when no run reports."""
        self.controller.check_heartbeats()
        self.experiment.tick()
        if self.stop_requested() or self.experiment.callbacks.error:
            self.controller.stop()
        self.callback.trials(self.controller.state, self.controller.statuses)
