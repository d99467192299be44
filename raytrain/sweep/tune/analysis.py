"""The record again, for `ray.tune.ExperimentAnalysis`.

Tune's own state covers only the trials of one command, so this is written afresh from the record. raytrain never
reads it back.
"""

import json

from ray.tune.experiment import Trial as TuneTrial

from raytrain.cluster.compat.core import make_tune_trial
from raytrain.runs.events import Evaluated
from raytrain.runs.layout import RESULT
from raytrain.runs.logs import read_events
from raytrain.storage import Location
from raytrain.storage.local import scratch_folder
from raytrain.sweep.state import TRIALS, Setting, SweepState, Trial

_STATES = {"finished": TuneTrial.TERMINATED, "pruned": TuneTrial.TERMINATED, "failed": TuneTrial.ERROR}


def publish(record: SweepState, folder: Location) -> None:
    with scratch_folder() as scratch:
        states = [_for_tune(record, *pair, folder, str(scratch)).get_json_state() for pair in record.trials()]
    (folder / "experiment_state-sweep.json").write(json.dumps({"trial_data": states}).encode())


def _for_tune(record: SweepState, setting: Setting, trial: Trial, folder: Location, scratch: str) -> TuneTrial:
    config = setting.values | {"seed": trial.seed} | ({"variant": setting.variant} if setting.variant else {})
    shown = make_tune_trial(trial.name, config, record.name, scratch)
    run = folder / TRIALS / trial.name
    results = [event.metrics | {"step": event.step} for event in read_events(run) if isinstance(event, Evaluated)]
    if trial.status == "finished" and (final := (run / RESULT).read_json()):
        results.append(final["metrics"]["dev"] | {"step": trial.step})  # so that Tune's "last" is the model's score
    for number, result in enumerate(results, start=1):
        result |= {"training_iteration": number, "trial_id": trial.name, "config": config}
        shown.update_last_result(result)
    (folder / "tune" / trial.name / "result.json").write("".join(json.dumps(line) + "\n" for line in results).encode())
    shown.set_status(_STATES.get(trial.status, TuneTrial.PENDING))
    return shown
