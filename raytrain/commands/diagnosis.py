"""What the nodes' reports mean for a job, and what to do about it. Nothing here asks the cluster anything."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

from raytrain.cluster.probes.reports import AllReduce, NodeReport, ProbeFailure, StorageReport
from raytrain.config.job import Cluster, Job
from raytrain.distributed.strategies import strategy_for
from raytrain.storage.stores import S3, Store, store_of

Verdict = Literal["ok", "skipped", "warning", "failed"]

HEAD_BYTES = 700_000_000
BYTES_FOR_EACH_REPLICA = 136_000_000
"""`benchmarks.overheads` measured both of these."""
_USABLE_MEMORY = 0.95
"""Above this share of a node's memory, Ray kills processes."""
_LEAST_DRIVER = {11: 450, 12: 525, 13: 580}
"""The oldest NVIDIA driver that each major version of CUDA runs on."""
_MUST_MATCH = ("python", "ray", "raytrain", "torch", "transformers")
_SLOW_BITS_PER_SECOND = 1e9
_MORE_TIME = "If it is only slow, raise --timeout."
_MEND_DRIVER = "Install NVIDIA's driver, or reboot if it was just upgraded. Start a container with --gpus all."


class Problem(NamedTuple):
    """What is wrong with one node, and what to do about it."""

    verdict: Verdict
    message: str
    cure: str


@dataclass(frozen=True)
class Finding:
    """The outcome of one check, for some of the nodes or for all."""

    check: str
    """`cluster`, `versions`, `gpus`, `storage`, `network` or `memory`."""
    verdict: Verdict
    """`skipped` means that the check could not be made."""
    message: str
    cure: str = ""
    """What to do. It is empty if there is nothing to do, or the message says what."""
    nodes: tuple[str, ...] = ()
    """The nodes that it is about, if not all."""


def judge_room(cluster: Cluster, nodes: list[NodeReport], can_grow: bool | None) -> list[Finding]:
    """Judge whether the job's workers fit. `can_grow` is None if it is not known whether there is an autoscaler."""
    least, most = cluster.workers
    slots = sum(_slots(cluster, node.resources) for node in nodes)
    free = sum(_slots(cluster, node.free) for node in nodes)
    needs = _count(cluster.cpus, "CPU") + (f" and {_count(float(cluster.gpus), 'GPU')}" if cluster.gpus else "")
    asked = f"{least} to {most}" if least < most else str(most)
    room = f"The cluster has {_count(len(nodes), 'node')}, with room for {_count(slots, 'worker')} of {needs}"
    if cluster.replica > 1:
        room += f" in replicas of {cluster.replica}"
    if free >= least:
        return [Finding("cluster", "ok", f"{room}; {free} could start now. The job asks for {asked}.")]
    if slots >= least:
        message = f"{room}, but it is busy: {free} could start now, and the job needs {least}."
        return [Finding("cluster", "warning", message, "The run will wait. To start sooner, lower cluster.workers.")]
    if can_grow is False:
        cure = "Add nodes, or lower cluster.workers, cluster.cpus, cluster.gpus or cluster.replica."
        message = f"{room}, and no autoscaler. The job needs {least}, so it would wait for ever."
        return [Finding("cluster", "failed", message, cure)]
    if slots:
        message = f"{room}. The job needs {least}, and will wait for more nodes."
    else:
        message = f"No node can take a worker of {needs}: the cluster is scaled to zero, so workers are not checked."
    if can_grow:
        cure = "The autoscaler will start nodes for a run. To check them, repeat this while one is up."
    else:
        cure = "Unless an autoscaler starts nodes, add them yourself. To check them, repeat this while one is up."
    return [Finding("cluster", "warning", message, cure)]


def judge_versions(driver: dict[str, str], nodes: list[NodeReport]) -> list[Finding]:
    """Judge whether each node has the driver's versions, and can load torch."""

    def faults(node: NodeReport) -> Iterator[Problem]:
        if isinstance(node.versions, ProbeFailure):
            cure = "Look at its load and at raylet.err in Ray's logs there, or restart Ray on it."
            yield Problem("failed", f"No process could be started: {_reason(node.versions)}", f"{cure} {_MORE_TIME}")
            return
        for name, wanted in driver.items():
            found = (node.versions or {}).get(name)
            if found and found.partition("+")[0] == wanted.partition("+")[0]:  # a head may have torch's CPU build
                continue
            if name == "raytrain":
                message = "Its raytrain is other code than the driver's." if found else "raytrain is not installed."
                yield Problem("failed", message, "Install the driver's checkout there, or send it with --working-dir.")
            else:
                message = f"{name} is {found or 'not installed'}, and the driver has {wanted}."
                cure = f"Install {name} {wanted.partition('+')[0]} there, in the environment that Ray was started from."
                yield Problem("failed" if name in _MUST_MATCH else "warning", message, cure)
        if isinstance(node.cuda, ProbeFailure):
            cure = f"Look for a stalled disk there. {_MORE_TIME}" if node.cuda.silent else "Install torch there again."
            yield Problem("failed", f"torch does not load: {_reason(node.cuda)}", cure)

    shown = ", ".join(f"{name} {driver[name]}" for name in _MUST_MATCH if name in driver and name != "raytrain")
    passed = Finding("versions", "ok", f"Every node has the driver's raytrain, {shown}.")
    return _grouped("versions", nodes, faults) or [passed]


def judge_gpus(job: Job, gpus: float, nodes: list[NodeReport]) -> list[Finding]:
    """Judge the nodes' GPUs. `gpus` is what each worker would get, with `auto` decided."""
    nodes = [node for node in nodes if node.loads_torch and node.resources["CPU"]]
    if not nodes:
        return [Finding("gpus", "skipped", "No node that takes workers could be asked.")]
    if not gpus:
        unused = _grouped("gpus", nodes, _unused_gpus) if job.cluster.gpus else []
        return unused or [Finding("gpus", "ok", "The workers would train on CPUs.")]
    nodes = [node for node in nodes if node.resources["GPU"]]
    if not nodes:
        return [Finding("gpus", "skipped", "No node with a GPU could be asked.")]
    findings = _grouped("gpus", nodes, _gpu_faults)
    cards = [card for node in nodes if isinstance(node.cards, list) for card in node.cards]
    kinds = sorted({name for name, _ in cards})
    if job.train.exact and len(kinds) > 1:
        message = f"train.exact gives the same bytes only on one kind of GPU, and these differ: {', '.join(kinds)}."
        findings.append(Finding("gpus", "warning", message, "Keep the job's cluster to one kind."))
    passed = "One GPU on each node gave the right product."
    if cards:
        counts = [f"{count} x {name} with driver {driver}" for (name, driver), count in sorted(Counter(cards).items())]
        passed += f" There are {'; '.join(counts)}."
    return findings or [Finding("gpus", "ok", passed)]


def _unused_gpus(node: NodeReport) -> Iterator[Problem]:
    if isinstance(node.cards, ProbeFailure):
        yield Problem(
            "warning", f"nvidia-smi fails, so the workers would train on CPUs: {_reason(node.cards)}", _MEND_DRIVER
        )
    elif node.cards:
        message = f"It has {_count(len(node.cards), 'GPU')}, but the workers would train on CPUs."
        mismatch = _torch_and_driver_mismatch(node)
        if mismatch:
            yield Problem("warning", f"{message} {mismatch.message}", mismatch.cure)
        else:
            yield Problem("warning", message, "Start Ray there with --num-gpus, and with CUDA_VISIBLE_DEVICES unset.")


def _gpu_faults(node: NodeReport) -> Iterator[Problem]:
    offered = node.resources["GPU"]
    if node.computes is True:  # this outranks version numbers, as an image may bring libraries for an older driver
        if isinstance(node.cards, list) and 0 < len(node.cards) < offered:
            message = f"Ray offers {offered:g} GPUs, and nvidia-smi lists {len(node.cards)}."
            yield Problem(
                "warning", message, f"Unless they are MIG slices, start Ray there with --num-gpus={len(node.cards)}."
            )
    elif isinstance(node.cards, ProbeFailure):
        yield Problem("failed", f"nvidia-smi fails: {_reason(node.cards)}", _MEND_DRIVER)
    elif not node.cards:
        message = f"Ray offers {_count(offered, 'GPU')}, but there is no NVIDIA driver or card."
        yield Problem("failed", message, f"{_MEND_DRIVER} If the node has no GPU, start Ray there with --num-gpus=0.")
    elif mismatch := _torch_and_driver_mismatch(node):
        yield mismatch
    elif node.computes is None:
        yield Problem("skipped", "The driver suits torch, but every GPU is in use, so none was tried.", "")
    elif isinstance(node.computes, ProbeFailure) and "no kernel image" in node.computes.reason:
        card, _ = node.cards[0]
        message = f"Its torch, built for CUDA {node.cuda}, has no kernels for the {card}."
        yield Problem("failed", message, "Install a build of torch for a CUDA version that supports this card.")
    else:
        reason = _reason(node.computes) if isinstance(node.computes, ProbeFailure) else "the product was wrong."
        cure = "See in nvidia-smi whether a process outside Ray holds it. If none does, reboot or replace the node."
        yield Problem("failed", f"A GPU cannot compute: {reason}", cure)


def _torch_and_driver_mismatch(node: NodeReport) -> Problem | None:
    if not isinstance(node.cuda, str):
        return Problem(
            "failed", "Its torch is built for CPUs only.", "Install a CUDA build of the same version of torch there."
        )
    _, driver = node.cards[0] if isinstance(node.cards, list) else ("", "")
    major = driver.partition(".")[0]
    least = _LEAST_DRIVER.get(int(node.cuda.partition(".")[0]), 0)
    if not major.isdecimal() or int(major) >= least:
        return None
    cure = f"Upgrade NVIDIA's driver to {least} or later"
    if older := [cuda for cuda, needed in _LEAST_DRIVER.items() if cuda > 11 and needed <= int(major)]:
        cure += f", or install a build of torch for CUDA {max(older)}"
    return Problem(
        "failed", f"The driver is {driver}, and its torch, built for CUDA {node.cuda}, needs {least}.", f"{cure}."
    )


def judge_storage(storage: str, driver: StorageReport | ProbeFailure, nodes: list[NodeReport]) -> list[Finding]:
    """Judge whether the driver and each node can read and write the same storage."""
    store = store_of(storage)

    def faults(node: NodeReport) -> Iterator[Problem]:
        found = node.storage
        if isinstance(found, ProbeFailure):
            message = f"{storage} gave {_reason(found)}" if found.silent else _reason(found)
            yield Problem("failed", message, _storage_cure(store, found))
        elif found and not found.shared:
            cure = "Set `storage` to a file system that every node mounts at that path, or to s3://bucket/prefix."
            if store:
                cure = f"Give it the driver's {store.endpoint}, or none."
            yield Problem("failed", f"What the driver wrote to {storage} is not there.", cure)
        elif found and not found.intact:
            yield Problem(
                "failed", f"{storage} gave back other bytes than were written.", "Take any cache out of the way."
            )
        elif found and not found.exclusive:
            message = f"{storage} ignores conditional writes, so two drivers could spoil one run."
            yield Problem("failed", message, "Use a server that honours If-None-Match, or a file system with O_EXCL.")
        elif found and found.lent_keys_expire:
            message = "It has no credentials but the driver's, which are temporary. A run fails when they expire."
            yield Problem("warning", message, "Give the node a role or keys of its own.")

    if findings := _grouped("storage", [NodeReport("the driver", {}, {}, storage=driver)], faults):
        return findings
    asked = [node for node in nodes if node.storage]
    who = f"The driver and {_count(len(asked), 'node')}" if asked else "The driver"
    passed = f"{who} can read, write and conditionally write {storage}."
    if lent := sum(isinstance(node.storage, StorageReport) and node.storage.lent_keys for node in asked):
        passed += f" {_count(lent, 'node')} used the driver's credentials."
    return _grouped("storage", asked, faults) or [Finding("storage", "ok", passed)]


def _storage_cure(store: Store | None, failure: ProbeFailure) -> str:
    if not store:
        stalled = f"Look for a stalled mount. {_MORE_TIME}"
        return stalled if failure.silent else "Let the user that Ray runs as write there, and see that it has room."
    if failure.silent or "connect" in failure.reason.lower():
        return f"See that the endpoint ({store.endpoint}) is right, and that no firewall or proxy is in the way."
    if "SSL" in failure.reason:
        where = "the driver" if store == S3 else "every node"
        return f"Set {store.certificates}, for {where}, to the file of the server's certificate authority."
    return (
        "See that the bucket exists, and that the credentials may list, get, put and delete in it. A node uses its "
        f"own credentials if it has any, and the driver's {store.key} only if it has none."
    )


def judge_network(cluster: Cluster, tried: AllReduce | None, nodes: list[NodeReport]) -> list[Finding]:
    """Judge the all-reduce that was `tried`: whether it worked, and how fast it was."""
    if tried is None:
        return [Finding("network", "skipped", "No all-reduce was tried, for lack of working nodes that take workers.")]
    cure = f"Set {tried.backend.upper()}_SOCKET_IFNAME to the interface that the nodes share, and open all TCP ports "
    cure += "between them."
    if tried.backend == "nccl":
        cure += " Give a container 1 GB of /dev/shm. NCCL_DEBUG=INFO says more."
    failures = [node.all_reduce for node in nodes if isinstance(node.all_reduce, ProbeFailure)]
    only_silence = all(failure.silent for failure in failures)

    def faults(node: NodeReport) -> Iterator[Problem]:
        """Where one node has an error, the others' silence is only their wait for it."""
        if isinstance(node.all_reduce, ProbeFailure) and (only_silence or not node.all_reduce.silent):
            yield Problem("failed", f"An all-reduce over {tried.backend} failed: {_reason(node.all_reduce)}", cure)

    if failures:
        return _grouped("network", nodes, faults)
    times = [node.all_reduce for node in nodes if isinstance(node.all_reduce, float)]
    rate = 8 * tried.size_bytes * 2 * (tried.ranks - 1) / tried.ranks / max(times)  # what a ring sends over each link
    among = f"{len(times)} nodes" if len(times) > 1 else "2 processes on one node"
    message = (
        f"An all-reduce of {tried.size_bytes >> 20} MB among {among}, over {tried.backend}, took "
        f"{max(times) * 1000:,.0f} ms: {rate / 1e9:,.1f} Gb/s."
    )
    if len(times) > 1:
        message += f" `raytrain check` with cluster.gigabits={rate / 1e9:.2g} says whether that would bound the job."
    findings = [Finding("network", "ok", message)]
    if rate < _SLOW_BITS_PER_SECOND and len(times) > 1:
        advice = "Choose a faster interface if there is one. If not, use train.islands or train.exchange: bf16."
        findings = [Finding("network", "warning", f"{message} Most jobs will wait for it.", advice)]
    if cluster.backend == "nccl" and tried.backend != "nccl" and cluster.most_workers > 1:
        findings.append(Finding("network", "skipped", "NCCL was not tried: it needs two GPUs that are free and work."))
    return findings


def judge_memory(job: Job, total: int, available: int) -> list[Finding]:
    """Judge the memory of the driver's node, given in bytes.

    That node runs one controller of Ray Train for each replica, or one for all of a ZeRO job.
    """
    replicas = strategy_for(job).scaling(job.cluster).runs
    needed = HEAD_BYTES + replicas * BYTES_FOR_EACH_REPLICA
    usable = total * _USABLE_MEMORY
    message = (
        f"The driver's node needs about {needed / 1e9:,.1f} GB for {_count(replicas, 'replica')}, and has "
        f"{available / 1e9:,.1f} of {total / 1e9:,.1f} GB free."
    )
    room = min(usable, available - (total - usable))
    if needed <= room:
        return [Finding("memory", "ok", message)]
    fit = math.floor(((usable if needed > usable else room) - HEAD_BYTES) / BYTES_FOR_EACH_REPLICA)
    cure = "Give it more memory" if needed > usable else "Stop something else on it"
    if fit > 0:
        cure += (
            f", or keep to {_count(fit, 'replica')}: raise cluster.replica to a node's GPUs, or ask for fewer workers"
        )
    return [Finding("memory", "failed" if needed > usable else "warning", message, f"{cure}.")]


def _slots(cluster: Cluster, resources: dict[str, float]) -> int:
    """Return how many workers fit into one node's resources, in whole replicas."""
    workers = math.floor(resources["CPU"] / cluster.cpus + 1e-6)
    if gpus := float(cluster.gpus):
        whole, part = divmod(resources["GPU"], 1)  # a worker's share cannot span two cards
        workers = min(workers, int(whole) * math.floor(1 / gpus + 1e-6) + math.floor(part / gpus + 1e-6))
    return workers // cluster.replica * cluster.replica


def _grouped(check: str, nodes: list[NodeReport], faults: Callable[[NodeReport], Iterable[Problem]]) -> list[Finding]:
    """Return one finding for each fault, however many nodes have it."""
    having: dict[Problem, list[str]] = defaultdict(list)
    for node in nodes:
        for fault in faults(node):
            having[fault].append(node.name)
    return [Finding(check, *fault, tuple(names)) for fault, names in having.items()]


def _reason(failure: ProbeFailure) -> str:
    return f"{failure.reason.rstrip('.')}."


def _count(amount: float, noun: str) -> str:
    return f"{amount:g} {noun}" if amount == 1 else f"{amount:g} {noun}s"
