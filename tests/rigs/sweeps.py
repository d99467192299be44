"""Sweeps whose trials run in this process, in threads that take turns."""

import functools
import json

from raytrain.pipeline.running import in_this_process
from raytrain.sweep.attempt import Attempt
from raytrain.sweep.recipes import Recipes
from raytrain.sweep.running import SweepWatcher, run_sweep


def one_at_a_time(recipes, conductor, watcher, stopping, on_report=lambda conductor, report: None, started=None):
    """Dropout draws from torch's one generator, so two trials cannot share a process."""
    while not conductor.finished:
        if order := conductor.next_order(lambda order: True):
            if started is not None:
                started.append(order.name)
            attempt = Attempt(order, in_this_process)
            while conductor.out:
                conductor.hear(report := attempt.report(60))
                on_report(conductor, report)
                watcher.trials(conductor.record, conductor.statuses)


def sweep_of(project, job, **keys):
    """`job` is a Job, or the keys of a file with stages."""
    file = project.write("job.yaml", json.dumps(job)) if isinstance(job, dict) else project.job_file(job)
    return {"name": "sweep", "job": str(file)} | keys


def tune(sweep, overrides=(), retry=False, **settings):
    return run_sweep(Recipes(sweep, overrides), SweepWatcher(), functools.partial(one_at_a_time, **settings), retry)


def stopping_after(trials):
    """Asks the sweep to stop at the first evaluation after that many trials have finished."""

    def on_report(conductor, report):
        if conductor.record.counts()["finished"] >= trials and not report.ending:
            conductor.stop()

    return on_report
