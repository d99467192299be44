"""Sweeps whose trials run in this process, in threads that take turns."""

import functools
import json

from raytrain.pipeline.launchers import in_this_process
from raytrain.sweep.runner import SweepCallback, run_sweep
from raytrain.sweep.trial_jobs import TrialJobs
from raytrain.sweep.trial_runner import TrialRunner


def one_at_a_time(recipes, controller, callback, stopping, on_report=lambda controller, report: None, started=None):
    """Dropout draws from torch's one generator, so two trials cannot share a process."""
    while not controller.finished:
        if order := controller.next_order(lambda order: True):
            if started is not None:
                started.append(order.name)
            attempt = TrialRunner(order, in_this_process)
            while controller.out:
                controller.hear(report := attempt.report(60))
                on_report(controller, report)
                callback.trials(controller.record, controller.statuses)


def sweep_of(project, job, **keys):
    """`job` is a Job, or the keys of a file with stages."""
    file = project.write("job.yaml", json.dumps(job)) if isinstance(job, dict) else project.job_file(job)
    return {"name": "sweep", "job": str(file)} | keys


def tune(sweep, overrides=(), retry=False, **settings):
    return run_sweep(TrialJobs(sweep, overrides), SweepCallback(), functools.partial(one_at_a_time, **settings), retry)


def stopping_after(trials):
    """Asks the sweep to stop at the first evaluation after that many trials have finished."""

    def on_report(controller, report):
        if controller.record.counts()["finished"] >= trials and not report.ending:
            controller.stop()

    return on_report
