import json

import pytest

import raytrain
from raytrain.runs.status import Status
from raytrain.sweep.callback import SweepCallback
from raytrain.sweep.runner import run_sweep
from raytrain.sweep.trial_jobs import TrialJobs
from raytrain.sweep.trial_runner import TrialReport
from tests.rigs.project import Killed
from tests.rigs.sweeps import sweep_of


def test_a_trial_is_running_only_while_it_works(project, monkeypatch):
    def states():
        stored = json.loads((folder / "sweep.json").read_text())["settings"]
        assert [each["trials"][0]["status"] for each in stored] == ["running", "pending"]  # as any release reads it
        return [trial["status"] for trial in raytrain.status(folder).trials]

    def pool(driver):
        controller = driver.controller
        name = driver.next_run(lambda spec: True).name
        assert states() == ["waiting", "pending"] and controller.state.tally() == "1 waiting, 1 pending"
        for state, shown in [("starting", "running"), ("waiting", "waiting"), ("training", "running")]:
            driver.on_report(TrialReport(name, Status(name, 2, state)))
            driver.tick()
            assert not controller.stopping and states()[0] == shown
        monkeypatch.setattr("raytrain.sweep.controller.SILENT_AFTER_SECONDS", -1)
        driver.tick()
        assert not controller.stopping and states()[0] == "waiting"
        raise Killed

    folder, job = project.folder / "runs/sweep", project.job(rows=(16, 6))
    with pytest.raises(Killed):
        run_sweep(TrialJobs(sweep_of(project, job, space={"train.lr": {"grid": [1e-6, 1e-2]}})), SweepCallback(), pool)
    assert states() == ["interrupted", "pending"]
