"""The Tune actor that carries orders out, one after another."""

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
from raytrain.pipeline.runner import Train, in_this_process, on_ray
from raytrain.sweep.trial_planner import TrialSpec
from raytrain.sweep.trial_runner import TrialReport, TrialRunner

_REPORT_SECONDS = 2


@dataclass(frozen=True)
class TrialConfig:
    order: TrialSpec
    cluster: Cluster
    worker_env: WorkerEnv

    def __repr__(self) -> str:
        """Tune writes a config's text to its logs, and this one may hold credentials."""
        return self.order.name

    @property
    def alone(self) -> bool:
        """Whether the actor trains by itself, rather than drive workers."""
        job = self.order.run_spec.job
        return not job.trains or (self.cluster.workers[1] == 1 and strategy_for(job).can_train_in_process)


class TrialActor(tune.Trainable):
    @classmethod
    def default_resource_request(cls, config: dict[str, Any]) -> tune.PlacementGroupFactory:
        """One that drives workers keeps off their CPUs, and on the node that is not preempted."""
        parcel = config["parcel"]
        own = {"CPU": parcel.cluster.cpus, "GPU": parcel.cluster.gpus}
        return tune.PlacementGroupFactory([own if parcel.alone else {ray_compat.HEAD: 0.001}])

    def setup(self, config: dict[str, Any]) -> None:
        self._parcel: TrialConfig = config["parcel"]
        self._attempt: TrialRunner | None = None
        self._introduced = False

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        self.setup(new_config)
        return True

    def step(self) -> dict[str, Any]:
        """The first answer comes before any work, so that the driver knows the node of an actor that then dies."""
        node, order = ray.get_runtime_context().get_node_id(), self._parcel.order
        if not self._introduced:
            self._introduced, report = True, TrialReport(order.name)
            title = " ".join([order.name, *(f"{key}={value}" for key, value in order.values.items())])
            announce(ray.get_runtime_context().current_actor, title)
        else:
            report = self._report(draining=node in ray_compat.draining_nodes())
        return {"report": dataclasses.asdict(report), "node": node, "done": report.ending is not None}

    def _report(self, draining: bool) -> TrialReport:
        if self._attempt is None:
            try:
                self._parcel.worker_env.apply()
            except InputError as error:
                return TrialReport(self._parcel.order.name, ending="failed", error=str(error))
            self._attempt = TrialRunner(self._parcel.order, self._launcher)
        if draining:
            self._attempt.stop.send()
        report = self._attempt.report(_REPORT_SECONDS)
        if draining and report.ending == "stopped":
            os._exit(1)  # it has saved. Tune starts it again elsewhere, where it would have reused this actor.
        return report

    @contextmanager
    def _launcher(self, job: Job, show_worker_output: bool) -> Iterator[tuple[Job, Train]]:
        fitted = job.model_copy(update={"cluster": self._parcel.cluster})
        if self._parcel.alone:
            worker_device(fitted.cluster)  # raises, where the trial would quietly train on the CPU
        with (in_this_process if self._parcel.alone else on_ray)(fitted, show_worker_output) as found:
            yield found
