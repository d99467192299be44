"""`raytrain submit`: checking a job or a sweep, storing it, and giving it a place in the queue."""

import copy
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from raytrain.cluster.grant import Need
from raytrain.config.job import Job
from raytrain.config.loading import JobSource, JobTree, read_tree, read_yaml
from raytrain.config.overrides import Overrides
from raytrain.config.paths import Machine
from raytrain.config.stages import jobs_in
from raytrain.config.sweep import is_sweep
from raytrain.config.trackers import refuse_secrets
from raytrain.errors import InputError
from raytrain.pipeline.multi_stage import refuse_other_work
from raytrain.pipeline.presence import withdraw_stop
from raytrain.pipeline.stored_run import folder_of, run_folder
from raytrain.process import current_owner
from raytrain.runs.layout import RESULT, SUBMISSION
from raytrain.runs.result import read_result
from raytrain.runs.tracking.callback import check_trackers
from raytrain.service.listing import find_listed
from raytrain.service.queue import Queue, Ticket, checked_owner, checked_priority
from raytrain.service.submission import Definition, StoredTree, Submission, Work, read_submission
from raytrain.service.webhooks import checked_url
from raytrain.storage import Location
from raytrain.sweep.runner import check_sweep
from raytrain.sweep.share import need_of_a_sweep
from raytrain.sweep.trial_jobs import TrialJobs

if TYPE_CHECKING:
    from raytrain.commands.check import Check


@dataclass(frozen=True)
class Submitted:
    """What came of a submission."""

    name: str
    folder: str
    kind: str
    """`run` or `sweep`."""
    outcome: str
    """`queued`, `already queued`, `already finished` or, after a dry run, `checked`."""
    owner: str
    priority: int
    has_a_scheduler: bool
    """Whether a scheduler is at work on that storage. If not, the run waits for one."""
    check: "Check | None" = None
    """What `check` found, for a job."""
    warnings: list[str] = field(default_factory=list)
    """The warnings that are not in `check`."""


def submit(
    source: JobSource,
    overrides: Overrides = (),
    priority: int | None = None,
    owner: str | None = None,
    webhook: str | None = None,
    dry_run: bool = False,
) -> Submitted:
    """Queue a job or a sweep in its storage. Any mistake raises `InputError`, and leaves the queue as it was."""
    choices: dict[str, Any] = {}
    if priority is not None:
        choices["priority"] = checked_priority(priority)
    if owner is not None:
        choices["owner"] = checked_owner(owner)
    if webhook:
        choices["webhook"] = checked_url(webhook)
    tree, work = _read(source, overrides)
    folder = work.folder if isinstance(work, TrialJobs) else folder_of(work)
    queue = Queue(folder.parent)
    if isinstance(work, Job) and work.stage:
        raise InputError(f"{tree.origin} is one stage of {work.name}. Submit the file that has all its stages.")
    job_files = work.job_files if isinstance(work, TrialJobs) else {}
    refuse_secrets([each.tree for each in (tree, *job_files.values())])

    warnings: list[str] = []
    check = _check(work, warnings)
    longer = refuse_other_work(work) if not isinstance(work, TrialJobs) and folder.files() else []
    ticket = _ticket_of(folder, queue)
    if isinstance(work, Job) and read_result(folder) and not longer:
        outcome = "already finished"
    elif dry_run:
        outcome = "checked"
    else:
        definition = _definition(tree, work, queue, warnings)
        need = _first_need(work, check, longer)
        submission = Submission(owner="", priority=0, time=time.time(), need=need, definition=definition)
        ticket = _ticket_of(folder, queue)  # someone may have taken the name while the files were copied
        outcome = "already queued" if ticket else "queued"
        ticket = _enter(submission, folder, queue, ticket, choices)
    found: dict[str, Any] = ({"owner": ticket.owner, "priority": ticket.priority} if ticket else _defaults()) | choices
    kind = "sweep" if isinstance(work, TrialJobs) else "run"
    return Submitted(
        folder.name,
        str(folder),
        kind,
        outcome,
        found["owner"],
        found["priority"],
        queue.has_a_scheduler(),
        check,
        warnings,
    )


def _ticket_of(folder: Location, queue: Queue) -> Ticket | None:
    """Return the ticket of a run that is in the queue. One that is under way outside it is refused."""
    listed = find_listed(folder)
    if listed is None or not listed.is_active:
        return None
    ticket = queue.tickets().get(folder.name)
    if ticket is None or listed.state == "stopping":
        raise InputError(f"{folder} is {listed.state} now. Stop it or let it end, or choose another name (name=...).")
    return ticket


def _enter(new: Submission, folder: Location, queue: Queue, ticket: Ticket | None, choices: dict[str, Any]) -> Ticket:
    """Store a submission and return its ticket. A run that has one already keeps all that `choices` does not change."""
    old = read_submission(folder) if ticket else None
    if ticket and old:
        if _essence(old.definition) != _essence(new.definition):
            raise InputError(
                f"{folder} is in the queue already, for {old.owner}, with other keys or other files. Give this one "
                "another name (name=...), or stop that one first."
            )
        kept = old.changed(**choices)
        kept.write(folder / SUBMISSION)
        ticket = ticket.changed(owner=kept.owner, priority=kept.priority)
        queue.put(ticket)
        return ticket
    new = new.changed(**_defaults() | choices)
    if (folder / SUBMISSION).is_file():
        new.write(folder / SUBMISSION)
    elif not new.create(folder / SUBMISSION):
        raise InputError(f"Someone else has just submitted {folder}. Give this one another name (name=...).")
    withdraw_stop(folder)
    return queue.enter(folder.name, new.owner, new.priority)


def _defaults() -> dict[str, Any]:
    return {"owner": checked_owner(current_owner()), "priority": 0}


def _read(source: JobSource, overrides: Overrides) -> tuple[JobTree, Work]:
    if not isinstance(source, Job):
        keys = source if isinstance(source, Mapping) else read_yaml(Path(source).expanduser(), "job")
        if is_sweep(keys):
            trial_jobs = TrialJobs(source, overrides)
            return trial_jobs.tree, trial_jobs
    tree = read_tree(source, overrides)
    return tree, jobs_in(*copy.deepcopy(tree))


def _check(work: Work, warnings: list[str]) -> "Check | None":
    from raytrain.commands.check import check_jobs  # this brings torch in, which takes seconds

    for job in _jobs_of(work):
        check_trackers(job.trackers)
    if isinstance(work, TrialJobs):
        check_trackers(work.sweep.trackers)
        check_sweep(work, warnings.append)
        return None
    return check_jobs(work, uploading=False)


def _definition(tree: JobTree, work: Work, queue: Queue, warnings: list[str]) -> Definition:
    from raytrain.service.uploads import upload_inputs, upload_modules

    sweep = work if isinstance(work, TrialJobs) else None
    jobs = sweep.jobs_with_every_input() if sweep else _jobs_of(work)
    keys = tree.tree | {"storage": str(queue.storage)}  # its default depends on the environment
    return Definition(
        kind="sweep" if sweep else "run",
        file=StoredTree.of(tree._replace(tree=keys)),
        job_files={path: StoredTree.of(each) for path, each in sweep.job_files.items()} if sweep else {},
        machine=Machine(str(Path.home()), upload_inputs(jobs, queue, warnings.append)),
        modules=upload_modules(jobs, sweep.sweep.callbacks if sweep else (), queue),
    )


def _jobs_of(work: Work) -> list[Job]:
    if isinstance(work, TrialJobs):
        return work.every_kind_of_job()
    return work if isinstance(work, list) else [work]


def _essence(definition: Definition) -> object:
    """Return what two submissions of the same thing share, from whichever folder they were made."""
    work = definition.opened()
    sweep = work.sweep.model_dump(exclude={"job", "storage"}) if isinstance(work, TrialJobs) else None
    return sweep, [job.model_dump() for job in _jobs_of(work)], definition.modules


def _first_need(work: Work, check: "Check | None", longer: list[str]) -> Need:
    """Return the need of a sweep's first trial, or of the first stage that has yet to finish."""
    if isinstance(work, TrialJobs):
        return need_of_a_sweep(_jobs_of(work))
    assert check
    for job in _jobs_of(work):
        if job.path in longer or not (run_folder(job) / RESULT).is_file():
            planned = check.stages[job.stage] if job.stage else check
            return Need.of(job.with_values("cluster", workers=planned.workers))
    return Need()
