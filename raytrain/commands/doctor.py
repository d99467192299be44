"""`raytrain doctor`: whether a job would work on the cluster at hand."""

import logging
import queue
import threading
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import psutil

from raytrain.cluster.probes.reports import NodeReport, ProbeFailure, StorageReport
from raytrain.commands import diagnosis
from raytrain.commands.diagnosis import Finding
from raytrain.config.job import Cluster, Job
from raytrain.config.loading import JobSource
from raytrain.config.overrides import Overrides
from raytrain.config.stages import as_list, jobs_from
from raytrain.errors import InputError, RaytrainError
from raytrain.pipeline.working_dir import refuse_temporary_storage
from raytrain.process import cluster_address
from raytrain.storage import Location, locate

_NO_JOB = {"task": "", "model": "none", "data": {"train": "none"}}
"""Only `storage`, `cluster` and `train` matter here, and they keep their defaults."""

T = TypeVar("T")


@dataclass(frozen=True)
class Diagnosis:
    """What `doctor` found, with the report of each node."""

    passed: bool
    """No check failed. Some may have warned, or been skipped."""
    complete: bool
    """False if Ray stopped answering, so that the later checks were not made."""
    findings: list[Finding]
    nodes: list[NodeReport]


def examine(
    source: JobSource | None,
    overrides: Overrides,
    timeout: float,
    show: Callable[[Finding], None] = lambda finding: None,
) -> Diagnosis:
    """Check the cluster. Each question is given `timeout` seconds, and each finding is shown as soon as it is made.

    A call to Ray's head has no time limit, so the checks run in a thread that can be left behind.
    """
    jobs = jobs_from(_NO_JOB if source is None else source, overrides)
    examination = _Examination(as_list(jobs), timeout)
    finished_steps: queue.SimpleQueue[list[Finding] | None] = queue.SimpleQueue()

    def run() -> None:
        try:
            for step in examination.steps():
                finished_steps.put(step)
        finally:
            finished_steps.put(None)

    logging.getLogger("ray._private.worker").addFilter(_is_not_about_threads)
    outcome = _in_a_thread(run)
    findings = []
    step_timeout = 2.5 * timeout  # a step asks two questions at most
    try:
        while (step := finished_steps.get(timeout=step_timeout)) is not None:
            for finding in step:
                findings.append(finding)
                show(finding)
    except queue.Empty:
        message = f"Ray gave no answer for {step_timeout:g} s, so the remaining checks were not made."
        cure = "See that RAY_ADDRESS names the head's own port (6379 by default) and that `ray status` answers there."
        findings.append(Finding("cluster", "failed", message, f"{cure} If it is only slow, raise --timeout."))
        show(findings[-1])
        return Diagnosis(passed=False, complete=False, findings=findings, nodes=examination.nodes)
    outcome.result()
    passed = all(finding.verdict != "failed" for finding in findings)
    return Diagnosis(passed=passed, complete=True, findings=findings, nodes=examination.nodes)


class _Examination:
    """The checks, in order. If a job has stages, they are made for the one that asks for the most workers."""

    def __init__(self, stages: list[Job], timeout: float) -> None:
        self._job = max(stages, key=lambda job: (job.trains, job.cluster.most_workers, job.cluster.least_workers))
        self._timeout = timeout
        self._refusals: list[Finding] = []
        self.nodes: list[NodeReport] = []

    def steps(self) -> Iterator[list[Finding]]:
        """Yield each check's findings. Every wait ends in a yield, if only of [], to show that Ray still answers."""
        from raytrain.cluster.connection import has_a_cluster
        from raytrain.cluster.probes.survey import Survey

        job = self._job
        total_memory, available_memory = node_memory()
        yield []
        with ExitStack() as stack:
            try:
                cluster, can_grow = self._join(stack) if has_a_cluster() else self._embed(stack)
            except RaytrainError as error:
                yield [_cannot_join(error)]
                return
            survey = stack.enter_context(Survey(cluster, self._timeout))
            self.nodes = survey.reports
            yield self._refusals or diagnosis.judge_room(cluster, self.nodes, can_grow)
            survey.read_versions()
            survey.load_torch()
            yield diagnosis.judge_versions(survey.drivers_versions, self.nodes)
            survey.compute_on_gpus()
            gpus = diagnosis.judge_gpus(job, float(cluster.gpus), self.nodes)
            yield [finding for finding in gpus if not (self._refusals and finding.verdict == "ok")]
            yield from self._storage(survey.try_storage)
            yield diagnosis.judge_network(cluster, survey.time_all_reduce(), self.nodes)
            yield diagnosis.judge_memory(job, total_memory, available_memory)

    def _join(self, stack: ExitStack) -> tuple[Cluster, bool | None]:
        """Return the job's `cluster` as a run would fill it in, and whether the cluster can grow, if that is known."""
        from raytrain.cluster.capacity import cluster_capacity
        from raytrain.cluster.connection import fitted_to_cluster, joined

        stack.enter_context(joined(show_worker_output=False))
        capacity = cluster_capacity()
        asked = self._job.cluster
        if capacity.is_empty and asked.gpus == "auto":  # a run would wait for a node, and then decide
            asked = asked.model_copy(update={"gpus": 0})
        fitted = self._unless_refused(lambda: fitted_to_cluster(asked, self._job.train.exact, capacity))
        return fitted, {"limited": True, "none": False, "unknown": None}[capacity.growth]

    def _embed(self, stack: ExitStack) -> tuple[Cluster, bool | None]:
        from raytrain.cluster.connection import attached, embedded_for, fitted_to_machine

        fitted = self._unless_refused(lambda: fitted_to_machine(self._job.cluster, self._job.train.exact))
        embedded = stack.enter_context(embedded_for([fitted]))
        stack.enter_context(attached(embedded.address))
        return fitted, False

    def _unless_refused(self, fit: Callable[[], Cluster]) -> Cluster:
        """If a run would refuse the job's `cluster`, the other checks are made for workers on CPUs."""
        try:
            return fit()
        except InputError as error:
            self._refusals.append(Finding("cluster", "failed", f"A run would refuse to start. {error}"))
            return self._job.cluster.model_copy(update={"gpus": 0, "backend": "gloo"})

    def _storage(self, try_on_nodes: Callable[[Location], None]) -> Iterator[list[Finding]]:
        try:
            refuse_temporary_storage(self._job)
            folder = locate(self._job.storage) / f".doctor-{uuid.uuid4().hex}"
        except InputError as error:
            yield [Finding("storage", "failed", str(error))]
            return
        driver = self._with_timeout(lambda: _leave_markers(folder))
        if isinstance(driver, StorageReport):
            try_on_nodes(folder)
        yield diagnosis.judge_storage(self._job.storage, driver, self.nodes)
        if isinstance(driver, StorageReport):
            self._with_timeout(folder.delete)
            yield []

    def _with_timeout(self, function: Callable[[], T]) -> T | ProbeFailure:
        try:
            return _in_a_thread(function).result(self._timeout)
        except TimeoutError:
            return ProbeFailure(f"no answer in {self._timeout:g} s", silent=True)
        except RaytrainError as error:
            return ProbeFailure(str(error))


def _is_not_about_threads(record: logging.LogRecord) -> bool:
    """Ray warns, when it is joined from a thread, that it cannot handle SIGTERM. Nothing here needs it to."""
    return "SIGTERM handler is not set" not in str(record.msg)


def _leave_markers(folder: Location) -> StorageReport:
    (folder / "seen").write(b"seen")
    exclusive = (folder / "taken").create(b"first") and not (folder / "taken").create(b"second")
    return StorageReport(shared=True, intact=(folder / "seen").read() == b"seen", exclusive=exclusive)


def _cannot_join(error: RaytrainError) -> Finding:
    cure = "Look for a full disk under RAY_TMPDIR or /tmp, and for a lack of memory."
    if cluster_address():
        cure = (
            "Run this on a node of the cluster, with RAY_ADDRESS set to the head's host:port and with the cluster's "
            "token, or send it with `ray job submit`. Unset RAY_ADDRESS to use this machine alone."
        )
    return Finding("cluster", "failed", str(error), cure)


def node_memory(root: Path = Path("/")) -> tuple[int, int]:
    """Return this node's total and available bytes, within the limit of its container or its Slurm job."""
    machine = psutil.virtual_memory()
    total = machine.total
    available = machine.available
    for folder, limit_file, used_key in _memory_cgroups(root):
        with suppress(OSError, ValueError, KeyError):  # there is no such file, or the limit is "max"
            limit = int((folder / limit_file).read_text())
            stat = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
            used = int(stat[used_key])
            total = min(total, limit)
            available = min(available, limit - used)
    return total, available


def _memory_cgroups(root: Path) -> Iterator[tuple[Path, str, str]]:
    """Yield this process's cgroups and all above them, each with the names of its limit and its unreclaimable use."""
    listing = root / "proc/self/cgroup"
    for line in listing.read_text().splitlines() if listing.exists() else ():
        _, controller, path = line.split(":", 2)
        if controller in ("", "memory"):
            names = ("memory.limit_in_bytes", "total_rss") if controller else ("memory.max", "anon")
            group = Path(path.lstrip("/"))
            yield from ((root / "sys/fs/cgroup" / controller / each, *names) for each in (group, *group.parents))


def _in_a_thread(function: Callable[[], T]) -> Future[T]:
    """Call a function in a thread that, unlike an executor's, is not waited for when the process ends."""
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(function())
        except BaseException as error:  # noqa: BLE001 - raised again in the caller's thread
            outcome.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return outcome
