"""How a sweep follows its grant. `tests/service/test_on_ray.py` has one on Ray Tune."""

import math
from types import SimpleNamespace

from raytrain.cluster.grant import Grant, Need
from raytrain.storage import locate
from raytrain.sweep.share import SweepShare, need_of_a_sweep


class Asked(Grant):
    def ask(self, need):
        self.need = need


class Sweep:
    def __init__(self, project, workers, parallel=math.inf):
        self.job, self.grant, self.folder = project.job(cluster__workers=workers), Asked(), locate(project.folder)
        self.controller = SimpleNamespace(running={}, most_still_to_start=5, stop_the_clock=lambda: None)
        self.share = SweepShare(self.grant, self.controller, [self.job], parallel)

    def start(self, name):
        """Return the trial's workers, or None if it does not fit."""
        spec = SimpleNamespace(name=name, run_spec=SimpleNamespace(job=self.job), stop_file=self.folder / "stop" / name)
        if not self.share.fits(spec):
            return None
        self.controller.running[name] = spec
        return self.share.charge(spec, self.job.cluster).workers

    def stopped_at(self, workers):
        self.grant.workers = workers
        self.share.tick({"a": "node-a", "b": "node-b"})
        return (self.folder / "stop").files()


def test_trials_take_what_is_left_and_the_latest_give_it_back(project):
    sweep = Sweep(project, [2, 4])
    assert sweep.stopped_at(7) == [] and sweep.grant.need == Need(2, 20, gpus=None)
    assert [sweep.start(name) for name in "abc"] == [(2, 4), (2, 3), None]
    assert [sweep.stopped_at(workers) for workers in (7, 6, 0)] == [[], ["b"], ["a", "b"]]


def test_a_small_trial_restarts_larger_once_no_other_can_use_the_room(project):
    sweep = Sweep(project, [1, 4], parallel=1)
    sweep.grant.workers = 1
    assert sweep.start("a") == (1, 1)
    assert [sweep.stopped_at(workers) for workers in (1, 4)] == [[], ["a"]] and sweep.grant.need.most == 4


def test_only_the_trial_on_a_node_that_must_be_cleared_stops(project):
    sweep = Sweep(project, 1)
    sweep.grant.workers = 3
    assert sweep.start("a") and sweep.start("b")
    sweep.grant.vacate, sweep.grant.is_in_the_way = {"node-a"}, True
    assert sweep.stopped_at(3) == ["a"] and sweep.start("c") is None


def test_rigid_trials_are_asked_for_whole(project):
    job = project.job(cluster={"workers": 2, "gpus": 1})
    assert need_of_a_sweep([job], runs=3) == Need(2, 6, step=2, gpus=1)
