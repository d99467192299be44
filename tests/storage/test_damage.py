"""Each file that a resume reads, cut short, filled with NULs or deleted."""

import shutil

import pytest

import raytrain
from raytrain import InputError, Stopped
from raytrain.runs.lease import Lease
from tests.rigs.damage import HARM
from tests.rigs.project import Project, Recorder, changed, events, folder_of, lines, run, stopping_when, weights
from tests.rigs.sweeps import sweep_of, tune


@pytest.fixture(scope="module")
def halfway(tmp_path_factory, models):
    """A job that was stopped after step 3 of 4, and the weights that it should end with."""
    job = Project(tmp_path_factory.mktemp("halfway"), models).job(rows=(16, 6), train__steps=4, train__eval_every=4)
    with pytest.raises(Stopped):
        run(job, launcher=stopping_when(lambda status: status.step >= 2))
    run(unbroken := changed(job, name="unbroken"))
    return job, weights(unbroken)


@pytest.fixture
def job(halfway, request, monkeypatch):
    monkeypatch.setattr(Lease.__init__, "__defaults__", (0.2, *Lease.__init__.__defaults__[1:]))
    copy = changed(halfway[0], name="".join(filter(str.isalnum, request.node.name))[-40:])
    shutil.copytree(folder_of(halfway[0]), folder_of(copy))
    return copy


@pytest.mark.parametrize("harm", ["cut", "nuls", "deleted"])
def test_a_run_resumes_with_all_its_records_damaged(job, halfway, harm):
    names = ["status.json", "metrics.jsonl", "events.jsonl", "lease/1", "inputs.json"]
    for name in names:
        HARM[harm](folder_of(job) / name)
    status = raytrain.status(folder_of(job))
    assert (status.state, status.checkpoint_step) == ("interrupted", 3)
    raytrain.write_report(folder_of(job))
    callback = Recorder()
    assert run(job, callback).steps_redone == 0 and weights(job) == halfway[1]
    warned = [name for name in names if any(name in warning for warning in callback.warnings)]
    assert warned == {"nuls": names, "cut": [*names[:2], *names[3:]], "deleted": ["metrics.jsonl"]}[harm]
    assert lines(job)[-1]["step"] == events(job, "resumed")[-1]["step"] + 1 == 4


def test_a_damaged_status_does_not_let_another_job_in(job):
    HARM["nuls"](folder_of(job) / "status.json")
    with pytest.raises(InputError, match=r"train\.lr was"):
        run(changed(job, train__lr=0.5))


def test_a_finished_run_is_mended(job, halfway):
    HARM["nuls"](folder_of(job) / "job.yaml")
    result = run(job, callback := Recorder())
    assert "can no longer be compared" in callback.warnings[0]
    HARM["cut"](folder_of(job) / "result.json")
    assert raytrain.status(folder_of(job)).state == "interrupted"
    assert run(job).metrics == result.metrics and weights(job) == halfway[1]
    for name in ("job.yaml", "inputs.json"):
        HARM["nuls"](folder_of(job) / name)
    with pytest.raises(InputError, match=r"train\.lr was"):
        run(changed(job, train__lr=0.5))
    assert run(job, launcher=None).metrics == result.metrics


def test_a_teachers_damaged_labels_are_made_again(project, halfway):
    distill = {"teacher": str(folder_of(changed(halfway[0], name="unbroken")))}
    run(job := project.job(rows=(16,), train__steps=1, distill=distill))
    for harm, pattern in [("nuls", "*.json"), ("cut", "*.arrow"), ("deleted", "*.arrow")]:
        HARM[harm](next(project.folder.glob(f"runs/.cache/labelled/*/{pattern}")))
        run(again := changed(job, name=harm), callback := Recorder())
        assert weights(again) == weights(job) and any("teacher's labels" in text for text in callback.warnings)


@pytest.mark.parametrize(
    ("pattern", "harm"), [("0.hashes", "cut"), ("0.hashes", "nuls"), ("0.firsts", "nuls"), ("0.json", "nuls")]
)
def test_a_corpus_stage_with_damaged_notes(project, monkeypatch, pattern, harm):
    def stop(*_, **__):
        raise Stopped

    job = project.job("mlm", [[{"text": f"text {n % 7} of many"} for n in range(20)]], corpus={"min_words": 1})
    with monkeypatch.context() as patch, pytest.raises(Stopped):
        patch.setattr("raytrain.pipeline.stages.base.StageContext.finish", stop)
        run(job)
    (notes,) = (folder_of(job) / ".drafts").iterdir()
    if pattern != "0.json":
        (notes / "0.json").unlink()
    HARM[harm](notes / pattern)
    assert run(job).corpus["documents"] == {"read": 20, "repeated": 13, "kept": 7}


def test_a_sweep_with_damaged_records_trains_nothing_again(project):
    sweep = sweep_of(project, project.job(rows=(16, 6), train__steps=2), space={"train.lr": {"grid": [1e-6, 1e-2]}})
    result, folder = tune(sweep), project.folder / "runs/sweep"
    steps = {file: file.read_bytes() for file in folder.glob("trials/*/metrics.jsonl")}
    HARM["nuls"](folder / "sweep.json")
    with pytest.raises(InputError, match=r"sweep\.json is damaged\. Repeat"):
        raytrain.status(folder)
    assert tune(sweep) == result
    for harm in ("cut", "deleted"):
        HARM[harm](folder / "trials" / result.best.trial / "result.json")
        HARM["nuls"](folder / "trials" / result.best.trial / "events.jsonl")
        assert tune(sweep, started=(started := [])) == result and started == [result.best.trial]
    assert {file: file.read_bytes() for file in steps} == steps
