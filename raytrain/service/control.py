"""Stopping a run, resuming it and changing its priority. Each only writes to the storage."""

import time
from pathlib import Path

from raytrain.errors import InputError
from raytrain.pipeline.presence import request_stop, withdraw_stop
from raytrain.runs.layout import JOB, STAGES, SUBMISSION, SWEEP, TRACKERS
from raytrain.service.listing import ListedRun, find_listed
from raytrain.service.queue import Queue, checked_priority
from raytrain.service.submission import read_submission
from raytrain.storage import Location


def stop(folder: Location, seconds: float = 0, by: str | None = None) -> ListedRun:
    """Have a run save and stop, and take it out of the queue. Wait up to `seconds` for that, and return how it stands.

    A stage or a trial cannot be stopped apart from its job or its sweep.
    """
    run = listed(folder)
    queue = Queue(folder.parent)
    ticket = queue.tickets().get(folder.name)
    if run.state == "finished":
        return run
    request_stop(folder, by)
    if ticket:
        queue.remove(ticket)
    deadline = time.monotonic() + seconds
    while (run := listed(folder)).is_active and time.monotonic() < deadline:
        time.sleep(queue.poll_seconds)
    return run


def resume(folder: Location, priority: int | None = None, file: Path | None = None) -> ListedRun:
    """Put a run that has stopped or failed back into the queue. `file` is its job or sweep file, if that is known.

    A sweep that has ended tries its failed trials again.
    """
    run = listed(folder)
    if run.state == "finished" and not run.trials.get("failed"):
        return run
    if run.is_active and run.state != "stopping":
        return run if priority is None else set_priority(folder, priority)
    submission = read_submission(folder)
    if submission is None:
        from raytrain.service.submit import submit

        submit(
            file or _file_to_resume(folder),
            {"storage": str(folder.parent), "name": folder.name},
            priority,
            run.owner or None,
        )
        return listed(folder)
    if priority is not None:
        submission = submission.changed(priority=checked_priority(priority))
        submission.write(folder / SUBMISSION)
    withdraw_stop(folder)
    Queue(folder.parent).enter(folder.name, submission.owner, submission.priority)
    return listed(folder)


def set_priority(folder: Location, priority: int) -> ListedRun:
    """Change the priority of a run that was submitted. It keeps its time of arrival."""
    checked_priority(priority)
    listed(folder)
    submission = read_submission(folder)
    if submission is None:
        raise InputError(f"{folder} was not submitted to the queue, so it has no priority.")
    submission.changed(priority=priority).write(folder / SUBMISSION)
    queue = Queue(folder.parent)
    if ticket := queue.tickets().get(folder.name):
        queue.put(ticket.changed(priority=priority))
    return listed(folder)


def listed(folder: Location) -> ListedRun:
    """Return how the run in a folder stands. Raise `InputError` if there is none, or if it is part of another."""
    whole = folder.parent.parent if folder.parent.name == "trials" else folder.parent
    if (whole / SWEEP).is_file() or (whole / STAGES).is_file():
        raise InputError(f"{folder} is a part of {whole}. Name that instead.")
    run = find_listed(folder)
    if run is None:
        raise InputError(f"There is no run or sweep at {folder}. `raytrain list` shows those in a storage.")
    return run


def _file_to_resume(folder: Location) -> Path:
    """Return the job file that a run which was never submitted has in its folder."""
    has_trackers = bool((folder / TRACKERS).files())  # job.yaml leaves those out
    if has_trackers or (folder / SWEEP).is_file() or not (folder / JOB).is_file():
        raise InputError(
            f"{folder} was started outside the queue, and its folder does not hold its whole file. Give that file to "
            "`raytrain submit`, with the same overrides, and it goes on from where it stopped."
        )
    return (folder / JOB).fetch()
