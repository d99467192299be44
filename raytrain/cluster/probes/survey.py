"""A probe on every node of the cluster, each of whose answers is waited for only so long."""

import pickle
import time
from collections import Counter
from dataclasses import dataclass
from typing import Any, Self

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from raytrain.cluster.blob_access import access_to
from raytrain.cluster.compat import core as ray_compat
from raytrain.cluster.probes import actor as probe
from raytrain.cluster.probes.reports import AllReduce, NodeReport, ProbeFailure, StorageReport
from raytrain.config.job import Cluster
from raytrain.storage import Location, store_of

_AFTER_AN_ERROR_SECONDS = 5
"""How long the rest of a group is waited for once one of them has failed."""


@dataclass(eq=False)
class _Visit:
    report: NodeReport
    node: str
    host: str
    takes_workers: bool
    holds_gpu: bool
    actor: Any = None


class Survey:
    """Probes reserve no CPU, so they start on a busy node too. They reserve a GPU only where one is free."""

    def __init__(self, cluster: Cluster, patience: float) -> None:
        self._cluster, self._patience = cluster, patience
        self.drivers_versions, gpus = probe.versions(), float(cluster.gpus)
        nodes = sorted((node for node in ray.nodes() if node["Alive"]), key=lambda node: node["NodeID"])
        free, hosts = ray_compat.free_resources(), Counter(node["NodeManagerHostname"] for node in nodes)
        self._visits = []
        for node in nodes:
            name = node["NodeManagerHostname"]
            if hosts[name] > 1:
                name = f"{name}/{node['NodeID'][:6]}"
            report = NodeReport(name, _counted(node["Resources"]), _counted(free.get(node["NodeID"], {})))
            takes_workers = report.resources["CPU"] > 0 and report.resources["GPU"] >= gpus
            holds_gpu = takes_workers and gpus > 0 and report.free["GPU"] >= 1
            self._visits.append(_Visit(report, node["NodeID"], node["NodeManagerAddress"], takes_workers, holds_gpu))
        self.reports = sorted((visit.report for visit in self._visits), key=lambda report: report.name)
        """They are filled in as the nodes answer."""
        self._partners: list[_Visit] = []
        if len(hosts_of_workers := [visit for visit in self._visits if visit.takes_workers]) == 1:
            # Workers on one node exchange gradients too, so it gets a second probe.
            (only,) = hosts_of_workers
            spare = only.holds_gpu and only.report.free["GPU"] >= 2
            self._partners.append(_Visit(NodeReport(only.report.name, {}, {}), only.node, only.host, True, spare))

    def __enter__(self) -> Self:
        ray.cloudpickle.register_pickle_by_value(probe)
        actor = ray.remote(num_cpus=0, max_concurrency=4)(probe.Probe)  # a call that hangs must not hold up the next
        for visit in self._visits + self._partners:
            place = NodeAffinitySchedulingStrategy(visit.node, soft=False)
            visit.actor = actor.options(num_gpus=int(visit.holds_gpu), scheduling_strategy=place).remote()
        return self

    def __exit__(self, *_: object) -> None:
        for visit in self._visits + self._partners:
            ray.kill(visit.actor)

    def read_versions(self) -> None:
        calls = {visit: visit.actor.versions.remote() for visit in self._visits + self._partners}
        for visit, answer in self._answers(calls).items():
            visit.report.versions = answer

    def load_torch(self) -> None:
        alive = [visit for visit in self._visits + self._partners if isinstance(visit.report.versions, dict)]
        calls = {(visit, "cuda"): visit.actor.cuda.remote() for visit in alive}
        calls |= {(visit, "cards"): visit.actor.cards.remote() for visit in alive if visit in self._visits}
        for (visit, question), answer in self._answers(calls).items():
            setattr(visit.report, question, answer)

    def compute_on_gpus(self) -> None:
        able = [visit for visit in self._visits + self._partners if visit.holds_gpu and visit.report.loads_torch]
        for visit, answer in self._answers({visit: visit.actor.compute.remote() for visit in able}).items():
            visit.report.computes = answer

    def try_storage(self, folder: Location) -> None:
        parcel = pickle.dumps((folder, access_to(store) if (store := store_of(folder)) else None))
        asked = [visit for visit in self._visits if visit.report.resources["CPU"] and self._runs_our_code(visit.report)]
        for visit, answer in self._answers({visit: visit.actor.storage.remote(parcel) for visit in asked}).items():
            visit.report.storage = answer if isinstance(answer, ProbeFailure) else StorageReport(**answer)

    def time_all_reduce(self) -> AllReduce | None:
        """Over NCCL if the job would use it and enough GPUs are free and working. None if there are not two to try."""
        ranks = [visit for visit in self._visits + self._partners if visit.takes_workers]
        ranks = [visit for visit in ranks if visit.report.loads_torch and self._runs_our_code(visit.report)]
        on_gpus = [visit for visit in ranks if visit.report.computes is True]
        backend = "nccl" if self._cluster.backend == "nccl" and len(on_gpus) > 1 else "gloo"
        if backend == "nccl":
            ranks = on_gpus
        if len(ranks) < 2:
            return None
        first = ranks[0]
        address = self._answers({first: first.actor.meeting_point.remote(first.host)})[first]
        if isinstance(address, ProbeFailure):
            first.report.all_reduce = address
        else:
            calls = {
                visit: visit.actor.all_reduce.remote(backend, visit.host, address, rank, len(ranks))
                for rank, visit in enumerate(ranks)
            }
            for visit, answer in self._answers(calls, together=True).items():
                visit.report.all_reduce = answer
        return AllReduce(backend, len(ranks), probe.ALL_REDUCE_BYTES)

    def _runs_our_code(self, report: NodeReport) -> bool:
        """On any other node, an error would only be one more sign of that."""
        return (
            isinstance(report.versions, dict) and report.versions.get("raytrain") == self.drivers_versions["raytrain"]
        )

    def _answers(self, calls: dict[Any, Any], together: bool = False) -> dict[Any, Any]:
        """Return each call's answer or `ProbeFailure`. Calls that work `together` cannot outlive one another."""
        answers = dict.fromkeys(calls, ProbeFailure(f"no answer in {self._patience:g} s", silent=True))
        waiting, deadline = {call: key for key, call in calls.items()}, time.monotonic() + self._patience
        while waiting and (left := deadline - time.monotonic()) > 0:
            for call in ray.wait(list(waiting), timeout=left)[0]:
                key = waiting.pop(call)
                try:
                    answers[key] = ray.get(call)
                except ray.exceptions.RayError as error:
                    answers[key] = ProbeFailure(_reason(error))
                    if together:
                        answers |= dict.fromkeys(
                            waiting.values(), ProbeFailure("it waited for a node that failed", True)
                        )
                        deadline = min(deadline, time.monotonic() + _AFTER_AN_ERROR_SECONDS)
        return answers


def _counted(resources: dict[str, float]) -> dict[str, float]:
    return {name: resources.get(name, 0) for name in ("CPU", "GPU")}


def _reason(error: Exception) -> str:
    cause = error.cause if isinstance(error, ray.exceptions.RayTaskError) else error
    return " ".join(str(cause).split())[:400] or type(cause).__name__
