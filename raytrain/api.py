"""The commands as Python functions. Warnings go to the logger `raytrain`."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from raytrain.config.loading import JobSource
from raytrain.config.overrides import Overrides
from raytrain.config.stages import jobs_from
from raytrain.config.sweep import SweepSource
from raytrain.errors import InputError
from raytrain.pipeline.signals import StopSignal
from raytrain.report.runs import find_run
from raytrain.runs.callbacks import Callback, CallbackList
from raytrain.runs.layout import SUBMISSION
from raytrain.runs.status import Status, read_status
from raytrain.sweep.state import SweepState, SweepStatus

if TYPE_CHECKING:
    import ray.tune

    from raytrain.commands.check import Check
    from raytrain.commands.doctor import Diagnosis
    from raytrain.commands.index import Index
    from raytrain.inference.model import Model
    from raytrain.runs.result import Result
    from raytrain.service.listing import ListedRun
    from raytrain.service.submit import Submitted
    from raytrain.service.usage import OwnerUsage
    from raytrain.sweep.results import SweepResult


def run(job: JobSource, overrides: Overrides = (), callbacks: Iterable[Callback] = ()) -> "Result":
    """Run a job, resume it, or return its result if it has finished. Overrides are like `{"train.lr": 1e-4}`.

    The `callbacks` follow the run, or each of its stages in turn.
    """
    from raytrain.pipeline.multi_stage import run_jobs

    callbacks = list(callbacks)
    for callback in callbacks:
        if not isinstance(callback, Callback):
            raise InputError(f"callbacks: expected an instance of a subclass of raytrain.Callback, not {callback!r}.")
    with StopSignal().handled(at_once=True):
        return run_jobs(jobs_from(job, overrides), CallbackList(callbacks, console=Callback()))


def check(job: JobSource, overrides: Overrides = ()) -> "Check":
    """Read a job's data and model with no cluster, and raise `InputError` for whatever would stop the run."""
    parsed = jobs_from(job, overrides)  # a mistake in the file should not wait for torch to load
    from raytrain.commands.check import check_jobs

    return check_jobs(parsed)


def doctor(job: JobSource | None = None, overrides: Overrides = (), timeout: float = 45) -> "Diagnosis":
    """Check the cluster that `run` would use, waiting `timeout` seconds for each answer. A fault is not raised."""
    from raytrain.commands.doctor import examine

    return examine(job, overrides, timeout)


def status(run: str | os.PathLike[str]) -> Status | SweepStatus:
    """Return where a run or a sweep stands, from storage alone. `run` is its folder, its file, or its name."""
    folder = find_run(run)
    if sweep := SweepState.read(folder):
        return SweepStatus(sweep.name, sweep.rows())
    if (folder / SUBMISSION).is_file():
        from raytrain.service.listing import status_in_the_queue

        return status_in_the_queue(folder)
    return read_status(folder)


def tune(
    sweep: SweepSource, overrides: Overrides = (), retry: bool = False, callbacks: "Sequence[ray.tune.Callback]" = ()
) -> "SweepResult":
    """Run a sweep, resume it, or return its result if it has finished. `sweep` is a sweep file, or its keys."""
    from raytrain.sweep.callback import SweepCallback
    from raytrain.sweep.runner import run_sweep
    from raytrain.sweep.trial_jobs import TrialJobs

    return run_sweep(TrialJobs(sweep, overrides), SweepCallback(), retry=retry, tune_callbacks=callbacks)


def result_grid(sweep: str | os.PathLike[str]) -> "ray.tune.ResultGrid":
    """Return a sweep's trials as they stand now, finished or not. `sweep` is its folder, its file, or its name."""
    from raytrain.sweep.experiment.analysis import read_result_grid

    return read_result_grid(find_run(sweep))


def load(model: str | os.PathLike[str], device: str | None = None, overrides: Overrides = ()) -> "Model":
    """Load a model folder, run folder, s3:// address or hub name. Overrides are like `{"options.num_beams": 1}`."""
    from raytrain.inference.model import Model

    return Model(model, device, overrides)


def index(
    papers: str | os.PathLike[str],
    retriever: str | os.PathLike[str],
    reader: str | os.PathLike[str] | None,
    output: str | os.PathLike[str],
    overrides: Overrides = (),
    *,
    reranker: str | os.PathLike[str] | None = None,
    keep: Sequence[str] = (),
) -> "Index":
    """Write a model folder that searches these papers and, with a reader, answers questions from them."""
    from raytrain.commands.index import make_index

    reader, reranker = (os.fspath(each) if each else None for each in (reader, reranker))
    return make_index(
        os.fspath(papers), os.fspath(retriever), reader, os.fspath(output), overrides, str, reranker, keep
    )


def link(recognizer: str | os.PathLike[str], linker: str | os.PathLike[str], output: str | os.PathLike[str]) -> str:
    """Write a model folder that finds a text's entities and gives each its concept, and return its address."""
    from raytrain.commands.link import join_models

    return join_models(os.fspath(recognizer), os.fspath(linker), os.fspath(output))


def serve(models: Mapping[str, str | os.PathLike[str]], **settings: Any) -> AbstractContextManager[str]:
    """Serve named models for the length of a `with` block, which is given the URL. Port 0 is any free one."""
    from raytrain.config.service import service_from

    service = service_from({"models": {name: os.fspath(source) for name, source in models.items()}} | settings)
    from raytrain.serving.service import serving

    return serving(service)


def submit(
    job: JobSource,
    overrides: Overrides = (),
    priority: int | None = None,
    owner: str | None = None,
    webhook: str | None = None,
    dry_run: bool = False,
) -> "Submitted":
    """Check a job or a sweep, and put it in its storage's queue. A higher priority goes first."""
    from raytrain.service import submit

    return submit.submit(job, overrides, priority, owner, webhook, dry_run)


def list_runs(storage: str | os.PathLike[str] | None = None, price: float | None = None) -> "list[ListedRun]":
    """Return every run and sweep in a storage. `price`, for one worker-hour, takes the place of the scheduler's."""
    from raytrain.service import listing

    return listing.list_runs(listing.storage_at(storage), price)


def usage(storage: str | os.PathLike[str] | None = None, price: float | None = None) -> "list[OwnerUsage]":
    """Return the worker-hours and the cost of each owner's runs in a storage."""
    from raytrain.service.usage import usage_by_owner

    return usage_by_owner(list_runs(storage, price))


def stop(run: str | os.PathLike[str], timeout: float = 180) -> "ListedRun":
    """Have a run or a sweep save and stop. Wait up to `timeout` seconds for that, and return how it then stands."""
    from raytrain.service import control

    return control.stop(find_run(run), timeout)


def resume(run: str | os.PathLike[str], priority: int | None = None) -> "ListedRun":
    """Put a run or a sweep that has stopped or failed back in its storage's queue."""
    from raytrain.service import control

    return control.resume(find_run(run), priority, file=Path(run) if Path(run).is_file() else None)


def set_priority(run: str | os.PathLike[str], priority: int) -> "ListedRun":
    """Change the priority of a run or a sweep that was submitted."""
    from raytrain.service import control

    return control.set_priority(find_run(run), priority)


def logs(
    run: str | os.PathLike[str], follow: bool = False, last: int | None = None, ray: bool = False
) -> Iterator[str]:
    """Yield the lines of a run's log or, with `ray`, of Ray's. With `follow`, go on until the run has ended."""
    from raytrain.service.listing import find_listed
    from raytrain.service.logs import log_lines, ray_output

    folder = find_run(run)
    if find_listed(folder) is None:
        raise InputError(f"There is no run or sweep at {folder}.")
    return ray_output(folder, follow) if ray else map(str, log_lines(folder, follow, last))
