import json

import pytest

import raytrain
from raytrain.sweep.attempt import Report
from raytrain.sweep.recipes import Recipes
from raytrain.sweep.running import SweepWatcher, run_sweep
from raytrain.training.status import Status
from tests.rigs.project import Killed
from tests.rigs.sweeps import sweep_of


def test_a_trial_is_running_only_while_it_works(project, monkeypatch):
    def states():
        stored = json.loads((folder / "sweep.json").read_text())["settings"]
        assert [each["trials"][0]["status"] for each in stored] == ["running", "pending"]  # as any release reads it
        return [trial["status"] for trial in raytrain.status(folder).trials]

    def pool(recipes, conductor, watcher, stopping):
        name = conductor.next_order(lambda order: True).name
        assert states() == ["waiting", "pending"] and conductor.record.tally() == "1 waiting, 1 pending"
        for state, shown in [("starting", "running"), ("waiting", "waiting"), ("training", "running")]:
            conductor.hear(Report(name, Status(name, 2, state)))
            assert not stopping() and states()[0] == shown
        monkeypatch.setattr("raytrain.sweep.conductor.SILENT_AFTER_SECONDS", -1)
        assert not stopping() and states()[0] == "waiting"
        raise Killed

    folder, job = project.folder / "runs/sweep", project.job(rows=(16, 6))
    with pytest.raises(Killed):
        run_sweep(Recipes(sweep_of(project, job, space={"train.lr": {"grid": [1e-6, 1e-2]}})), SweepWatcher(), pool)
    assert states() == ["interrupted", "pending"]
