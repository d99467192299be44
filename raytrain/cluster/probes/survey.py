"""The doctor's survey of a cluster: it puts a probe on every node, and waits a limited time for each answer."""

import pickle
import time
from collections import Counter
from dataclasses import dataclass
from typing import Any, Self

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from raytrain.cluster.blob_access import access_to
from raytrain.cluster.compat import core as ray_compat
from raytrain.cluster.probes import actor as probe_actor
from raytrain.cluster.probes.reports import AllReduce, NodeReport, ProbeFailure, StorageReport
from raytrain.config.job import Cluster
from raytrain.storage import Location, store_of

_AFTER_AN_ERROR_SECONDS = 5
"""How long the rest of a group is waited for once one of them has failed."""


@dataclass(eq=False)
class _NodeProbe:
    """One probe, with the node that it runs on and its answers so far."""

    report: NodeReport
    node: str
    host: str
    takes_workers: bool
    holds_gpu: bool
    actor: Any = None


class Survey:
    """The probes on a cluster's nodes, for the length of a block. Each method asks all of them one thing.

    Probes reserve no CPU, so they start on a busy node too. They reserve a GPU only where one is free.
    """

    def __init__(self, cluster: Cluster, patience: float) -> None:
        """`patience` is the number of seconds for which each answer is awaited."""
        self._cluster = cluster
        self._patience = patience
        self.drivers_versions = probe_actor.versions()
        gpus = float(cluster.gpus)
        nodes = sorted((node for node in ray.nodes() if node["Alive"]), key=lambda node: node["NodeID"])
        free = ray_compat.free_resources()
        hosts = Counter(node["NodeManagerHostname"] for node in nodes)
        self._probes = []
        for node in nodes:
            name = node["NodeManagerHostname"]
            if hosts[name] > 1:
                name = f"{name}/{node['NodeID'][:6]}"
            report = NodeReport(name, _cpus_and_gpus(node["Resources"]), _cpus_and_gpus(free.get(node["NodeID"], {})))
            takes_workers = report.resources["CPU"] > 0 and report.resources["GPU"] >= gpus
            holds_gpu = takes_workers and gpus > 0 and report.free["GPU"] >= 1
            self._probes.append(
                _NodeProbe(report, node["NodeID"], node["NodeManagerAddress"], takes_workers, holds_gpu)
            )
        self.reports = sorted((probe.report for probe in self._probes), key=lambda report: report.name)
        """A report for each node, which is filled in as the node answers."""
        self._partners: list[_NodeProbe] = []
        hosts_of_workers = [probe for probe in self._probes if probe.takes_workers]
        if len(hosts_of_workers) == 1:
            # Workers on one node exchange gradients too, so it gets a second probe.
            (only,) = hosts_of_workers
            spare = only.holds_gpu and only.report.free["GPU"] >= 2
            self._partners.append(_NodeProbe(NodeReport(only.report.name, {}, {}), only.node, only.host, True, spare))

    def __enter__(self) -> Self:
        ray.cloudpickle.register_pickle_by_value(probe_actor)
        # A probe has several threads, since a call that hangs must not hold up the next.
        actor = ray.remote(num_cpus=0, max_concurrency=4)(probe_actor.Probe)
        for probe in self._probes + self._partners:
            place = NodeAffinitySchedulingStrategy(probe.node, soft=False)
            probe.actor = actor.options(num_gpus=int(probe.holds_gpu), scheduling_strategy=place).remote()
        return self

    def __exit__(self, *_: object) -> None:
        for probe in self._probes + self._partners:
            ray.kill(probe.actor)

    def read_versions(self) -> None:
        calls = {probe: probe.actor.versions.remote() for probe in self._probes + self._partners}
        for probe, answer in self._answers(calls).items():
            probe.report.versions = answer

    def load_torch(self) -> None:
        alive = [probe for probe in self._probes + self._partners if isinstance(probe.report.versions, dict)]
        calls = {(probe, "cuda"): probe.actor.cuda.remote() for probe in alive}
        calls |= {(probe, "cards"): probe.actor.cards.remote() for probe in alive if probe in self._probes}
        for (probe, question), answer in self._answers(calls).items():
            setattr(probe.report, question, answer)

    def compute_on_gpus(self) -> None:
        able = [probe for probe in self._probes + self._partners if probe.holds_gpu and probe.report.loads_torch]
        for probe, answer in self._answers({probe: probe.actor.compute.remote() for probe in able}).items():
            probe.report.computes = answer

    def try_storage(self, folder: Location) -> None:
        store = store_of(folder)
        payload = pickle.dumps((folder, access_to(store) if store else None))
        asked = [probe for probe in self._probes if probe.report.resources["CPU"] and self._runs_our_code(probe.report)]
        for probe, answer in self._answers({probe: probe.actor.storage.remote(payload) for probe in asked}).items():
            probe.report.storage = answer if isinstance(answer, ProbeFailure) else StorageReport(**answer)

    def time_all_reduce(self) -> AllReduce | None:
        """Time an all-reduce among the nodes, and return how it was tried, or None if there are not two to try.

        It goes over NCCL if the job would use that and enough GPUs are free and working.
        """
        ranks = [probe for probe in self._probes + self._partners if probe.takes_workers]
        ranks = [probe for probe in ranks if probe.report.loads_torch and self._runs_our_code(probe.report)]
        on_gpus = [probe for probe in ranks if probe.report.computes is True]
        backend = "nccl" if self._cluster.backend == "nccl" and len(on_gpus) > 1 else "gloo"
        if backend == "nccl":
            ranks = on_gpus
        if len(ranks) < 2:
            return None
        first = ranks[0]
        address = self._answers({first: first.actor.start_rendezvous.remote(first.host)})[first]
        if isinstance(address, ProbeFailure):
            first.report.all_reduce = address
        else:
            calls = {
                probe: probe.actor.all_reduce.remote(backend, probe.host, address, rank, len(ranks))
                for rank, probe in enumerate(ranks)
            }
            for probe, answer in self._answers(calls, together=True).items():
                probe.report.all_reduce = answer
        return AllReduce(backend, len(ranks), probe_actor.ALL_REDUCE_BYTES)

    def _runs_our_code(self, report: NodeReport) -> bool:
        """Return whether the node has the driver's raytrain. If not, further errors would only be signs of that."""
        return (
            isinstance(report.versions, dict) and report.versions.get("raytrain") == self.drivers_versions["raytrain"]
        )

    def _answers(self, calls: dict[Any, Any], together: bool = False) -> dict[Any, Any]:
        """Return each call's answer or `ProbeFailure`. Calls that work `together` cannot outlive one another."""
        answers = dict.fromkeys(calls, ProbeFailure(f"no answer in {self._patience:g} s", silent=True))
        waiting = {call: key for key, call in calls.items()}
        deadline = time.monotonic() + self._patience
        while waiting and (left := deadline - time.monotonic()) > 0:
            answered, _ = ray.wait(list(waiting), timeout=left)
            for call in answered:
                key = waiting.pop(call)
                try:
                    answers[key] = ray.get(call)
                except ray.exceptions.RayError as error:
                    answers[key] = ProbeFailure(_reason(error))
                    if together:
                        failure = ProbeFailure("it waited for a node that failed", silent=True)
                        answers |= dict.fromkeys(waiting.values(), failure)
                        deadline = min(deadline, time.monotonic() + _AFTER_AN_ERROR_SECONDS)
        return answers


def _cpus_and_gpus(resources: dict[str, float]) -> dict[str, float]:
    return {name: resources.get(name, 0) for name in ("CPU", "GPU")}


def _reason(error: Exception) -> str:
    cause = error.cause if isinstance(error, ray.exceptions.RayTaskError) else error
    return " ".join(str(cause).split())[:400] or type(cause).__name__
