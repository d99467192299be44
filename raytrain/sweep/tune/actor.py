"""The Tune actor that executes a sweep's runs, one after another."""

import dataclasses
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import ray
from ray import tune

from raytrain.cluster.compat import core as ray_compat
from raytrain.cluster.dashboard import announce
from raytrain.cluster.devices import worker_device
from raytrain.cluster.worker_env import WorkerEnv
from raytrain.config.job import Cluster, Job
from raytrain.distributed.strategies import strategy_for
from raytrain.errors import InputError
from raytrain.pipeline.launchers import TrainFunction, in_this_process, on_ray
from raytrain.sweep.trial_planner import TrialSpec
from raytrain.sweep.trial_runner import TrialReport, TrialRunner

_REPORT_SECONDS = 2


@dataclass(frozen=True)
class ActorConfig:
    """What an actor needs in order to execute one run."""

    spec: TrialSpec
    cluster: Cluster
    worker_env: WorkerEnv

    def __repr__(self) -> str:
        """Return only the name, since Tune logs a config's text and this one may hold credentials."""
        return self.spec.name

    @property
    def trains_in_actor(self) -> bool:
        """Whether the actor trains by itself, rather than drive workers."""
        job = self.spec.run_spec.job
        return not job.trains or (self.cluster.workers[1] == 1 and strategy_for(job).can_train_in_process)


class TrialActor(tune.Trainable):
    """Executes a run in a thread, and answers each of Tune's steps with a report on it."""

    @classmethod
    def default_resource_request(cls, config: dict[str, Any]) -> tune.PlacementGroupFactory:
        """Return the actor's resources. One that drives workers leaves them the CPUs, and stays on the head node."""
        actor: ActorConfig = config["actor"]
        if actor.trains_in_actor:
            return tune.PlacementGroupFactory([{"CPU": actor.cluster.cpus, "GPU": actor.cluster.gpus}])
        return tune.PlacementGroupFactory([{ray_compat.HEAD: 0.001}])  # that node is not preempted

    def setup(self, config: dict[str, Any]) -> None:
        self._config: ActorConfig = config["actor"]
        self._runner: TrialRunner | None = None
        self._has_reported = False

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        self.setup(new_config)
        return True

    def step(self) -> dict[str, Any]:
        """Return a report. The first comes before any work, so that the driver knows the node if the actor dies."""
        node = ray.get_runtime_context().get_node_id()
        spec = self._config.spec
        if not self._has_reported:
            self._has_reported = True
            report = TrialReport(spec.name)
            title = " ".join([spec.name, *(f"{key}={value}" for key, value in spec.values.items())])
            announce(ray.get_runtime_context().current_actor, title)
        else:
            report = self._report(draining=node in ray_compat.draining_nodes())
        return {"report": dataclasses.asdict(report), "node": node, "done": report.ending is not None}

    def _report(self, draining: bool) -> TrialReport:
        if self._runner is None:
            try:
                self._config.worker_env.apply()
            except InputError as error:
                return TrialReport(self._config.spec.name, ending="failed", error=str(error))
            self._runner = TrialRunner(self._config.spec, self._launcher)
        if draining:
            self._runner.stop.send()
        report = self._runner.report(_REPORT_SECONDS)
        if draining and report.ending == "stopped":
            os._exit(1)  # it has saved. Tune starts it again elsewhere, where it would have reused this actor.
        return report

    @contextmanager
    def _launcher(self, job: Job, show_worker_output: bool) -> Iterator[tuple[Job, TrainFunction]]:
        fitted = job.model_copy(update={"cluster": self._config.cluster})
        if self._config.trains_in_actor:
            worker_device(fitted.cluster)  # raises, where the trial would quietly train on the CPU
        with (in_this_process if self._config.trains_in_actor else on_ray)(fitted, show_worker_output) as found:
            yield found
