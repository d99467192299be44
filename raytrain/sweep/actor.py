"""The Tune actor that carries orders out, one after another."""

import dataclasses
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import ray
from ray import tune

from raytrain.cluster import ray_internals
from raytrain.cluster.dashboard import announce
from raytrain.cluster.devices import worker_device
from raytrain.cluster.sharing import Surroundings
from raytrain.config.job import Cluster, Job
from raytrain.errors import InputError
from raytrain.pipeline.running import Train, in_this_process, on_ray
from raytrain.sweep.attempt import Attempt, Report
from raytrain.sweep.orders import Order

_REPORT_SECONDS = 2


@dataclass(frozen=True)
class Parcel:
    order: Order
    cluster: Cluster
    surroundings: Surroundings

    def __repr__(self) -> str:
        """Tune writes a config's text to its logs, and this one may hold credentials."""
        return self.order.name

    @property
    def alone(self) -> bool:
        """Whether the actor trains by itself, rather than drive workers."""
        job = self.order.workload.job
        return not job.trains or (self.cluster.workers[1] == 1 and not job.train.zero)


class TrialActor(tune.Trainable):
    @classmethod
    def default_resource_request(cls, config: dict[str, Any]) -> tune.PlacementGroupFactory:
        """One that drives workers keeps off their CPUs, and on the node that is not preempted."""
        parcel = config["parcel"]
        own = {"CPU": parcel.cluster.cpus, "GPU": parcel.cluster.gpus}
        return tune.PlacementGroupFactory([own if parcel.alone else {ray_internals.HEAD: 0.001}])

    def setup(self, config: dict[str, Any]) -> None:
        self._parcel: Parcel = config["parcel"]
        self._attempt: Attempt | None = None
        self._introduced = False

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        self.setup(new_config)
        return True

    def step(self) -> dict[str, Any]:
        """The first answer comes before any work, so that the driver knows the node of an actor that then dies."""
        node, order = ray.get_runtime_context().get_node_id(), self._parcel.order
        if not self._introduced:
            self._introduced, report = True, Report(order.name)
            title = " ".join([order.name, *(f"{key}={value}" for key, value in order.values.items())])
            announce(ray.get_runtime_context().current_actor, title)
        else:
            report = self._report(draining=node in ray_internals.draining_nodes())
        return {"report": dataclasses.asdict(report), "node": node, "done": report.ending is not None}

    def _report(self, draining: bool) -> Report:
        if self._attempt is None:
            try:
                self._parcel.surroundings.adopt()
            except InputError as error:
                return Report(self._parcel.order.name, ending="failed", error=str(error))
            self._attempt = Attempt(self._parcel.order, self._venue)
        if draining:
            self._attempt.stop.send()
        report = self._attempt.report(_REPORT_SECONDS)
        if draining and report.ending == "stopped":
            os._exit(1)  # it has saved. Tune starts it again elsewhere, where it would have reused this actor.
        return report

    @contextmanager
    def _venue(self, job: Job, show_worker_output: bool) -> Iterator[tuple[Job, Train]]:
        fitted = job.model_copy(update={"cluster": self._parcel.cluster})
        if self._parcel.alone:
            worker_device(fitted.cluster)  # raises, where the trial would quietly train on the CPU
        with (in_this_process if self._parcel.alone else on_ray)(fitted, show_worker_output) as found:
            yield found
