"""Users' own callbacks."""

import pytest

import raytrain
from raytrain.pipeline.launchers import in_this_process
from tests.rigs.project import folder_of


class Calls(raytrain.Callback):
    def __init__(self):
        self.calls = []

    def on_start(self, job, folder):
        self.calls.append((job.train.metric, folder))

    def on_step(self, metrics):
        self.calls.append(metrics.step)

    def on_event(self, event):
        if event.kind != "saved":
            self.calls.append(event.kind)

    def on_end(self, status):
        self.calls.append(status.state)


@pytest.fixture(autouse=True)
def _no_cluster(monkeypatch):
    monkeypatch.setattr("raytrain.pipeline.launchers.on_ray", lambda job, show, embedded: in_this_process(job, show))


def test_callbacks_follow_a_run_from_start_to_end(project):
    job, both = project.job(train__steps=2), [Calls(), Calls()]
    raytrain.run(job, callbacks=iter(both))
    expected = [("accuracy", str(folder_of(job))), "started", 1, 2, "evaluated", "finished", "finished"]
    assert both[0].calls == both[1].calls == expected


def test_an_error_in_one_fails_the_run_and_the_others_are_told(project):
    class Broken(raytrain.Callback):
        def on_step(self, metrics):
            raise ZeroDivisionError

        on_end = on_step

    job, calls = project.job(train__steps=2), Calls()
    with pytest.raises(ZeroDivisionError):
        raytrain.run(job, callbacks=[Broken(), calls])
    assert calls.calls[-2:] == ["failed", "failed"] and raytrain.status(folder_of(job)).state == "failed"


def test_a_class_in_place_of_an_instance_is_refused(project):
    with pytest.raises(raytrain.InputError, match="expected an instance"):
        raytrain.run(project.job(), callbacks=[Calls])
