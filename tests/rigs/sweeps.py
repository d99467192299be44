"""Sweeps whose trials run in this process, in threads that take turns, and readers of what Tune's tools show."""

import functools
import json
from pathlib import Path

from ray.tune import Callback

from raytrain.pipeline.launchers import in_this_process
from raytrain.sweep.callback import SweepCallback
from raytrain.sweep.runner import run_sweep
from raytrain.sweep.trial_jobs import TrialJobs
from raytrain.sweep.trial_runner import TrialRunner


def one_at_a_time(driver, on_report=lambda controller, report: None, started=None):
    """Dropout draws from torch's one generator, so two trials cannot share a process."""
    controller = driver.controller
    with driver.experiment.running():
        while not controller.finished:
            spec = driver.next_run(lambda spec: True)
            if spec is None:
                continue
            if started is not None:
                started.append(spec.name)
            runner = TrialRunner(spec, in_this_process)
            while controller.running:
                report = runner.report(60)
                driver.on_report(report)
                on_report(controller, report)
                driver.tick()


def sweep_of(project, job, **keys):
    """`job` is a Job, or the keys of a file with stages."""
    file = project.write("job.yaml", json.dumps(job)) if isinstance(job, dict) else project.job_file(job)
    return {"name": "sweep", "job": str(file)} | keys


def tune(sweep, overrides=(), retry=False, callbacks=(), **settings):
    pool = functools.partial(one_at_a_time, **settings)
    return run_sweep(TrialJobs(sweep, overrides), SweepCallback(), pool, retry, callbacks)


def stopping_after(trials):
    """Asks the sweep to stop at the first evaluation after that many trials have finished."""

    def on_report(controller, report):
        if controller.state.counts()["finished"] >= trials and not report.ending:
            controller.stop()

    return on_report


class HookLog(Callback):
    """A user's Tune callback. It lists the calls that it gets, and appends them to a file in each trial's folder."""

    def __init__(self):
        self.calls = []

    def setup(self, **info):
        self.calls.append({"hook": "setup"})

    def on_experiment_end(self, trials, **info):
        self.calls.append({"hook": "end", "trials": [str(trial) for trial in trials]})

    def on_trial_start(self, iteration, trials, trial, **info):
        self._log("start", trial)

    def on_trial_result(self, iteration, trials, trial, result, **info):
        self._log("result", trial, result=result)

    def on_checkpoint(self, iteration, trials, trial, checkpoint, **info):
        self._log("checkpoint", trial, path=checkpoint.path)

    def on_trial_recover(self, iteration, trials, trial, **info):
        self._log("recover", trial)

    def on_trial_complete(self, iteration, trials, trial, **info):
        self._log("complete", trial)

    def on_trial_error(self, iteration, trials, trial, **info):
        self._log("error", trial)

    def of(self, name, *hooks):
        return [call for call in self.calls if call.get("trial") == name and call["hook"] in hooks]

    def steps(self, name):
        return [call["result"]["step"] for call in self.of(name, "result")]

    def ended(self):
        return [call["trial"] for call in self.calls if call["hook"] in ("complete", "error")]

    def _log(self, hook, trial, **details):
        self.calls.append({"hook": hook, "trial": trial.trial_id, "config": dict(trial.config)} | details)
        with Path(trial.local_path, "hooks.jsonl").open("a") as file:
            print(json.dumps(self.calls[-1]), file=file)


def steps_by_trial(analysis):
    """The steps of each trial's results in an `ExperimentAnalysis`, which must list each trial once."""
    frames = analysis.trial_dataframes
    assert len(frames) == len(analysis.trials)
    for trial in analysis.trials:
        frame = frames[trial.trial_id]
        assert list(frame.get("training_iteration", [])) == list(range(1, len(frame) + 1))
    return {name: list(frame.get("step", [])) for name, frame in frames.items()}


def hparams_table(folder):
    """The rows of TensorBoard's HParams tab, from the code behind that tab: each is a config and its latest metrics."""
    from tensorboard.backend.event_processing.data_provider import MultiplexerDataProvider
    from tensorboard.backend.event_processing.plugin_event_multiplexer import EventMultiplexer
    from tensorboard.context import RequestContext
    from tensorboard.plugins.base_plugin import TBContext
    from tensorboard.plugins.hparams import api_pb2, backend_context, list_session_groups

    events = EventMultiplexer().AddRunsFromDirectory(str(folder)).Reload()
    backend = backend_context.Context(TBContext(data_provider=MultiplexerDataProvider(events, str(folder))))
    request = api_pb2.ListSessionGroupsRequest(allowed_statuses=api_pb2.Status.values(), slice_size=99)
    return [
        (
            {key: getattr(value, value.WhichOneof("kind")) for key, value in group.hparams.items()},
            {metric.name.tag: metric.value for metric in group.metric_values},
        )
        for group in list_session_groups.Handler(RequestContext(), backend, "", request).run().session_groups
    ]
