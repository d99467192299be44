import hashlib
import json
import shutil
from pathlib import Path

import pytest

import raytrain
from raytrain import InputError, Stopped
from raytrain.cli.tables import show_check, show_result, show_status
from raytrain.config.stages import jobs_from
from raytrain.pipeline.launchers import in_this_process
from raytrain.pipeline.multi_stage import run_jobs
from raytrain.runs.callbacks import Callback
from tests.rigs import corpora
from tests.rigs.project import Recorder, run, stopping_when


@pytest.fixture
def tree(project):
    pool = corpora.classification(30, seed=7) + corpora.classification(3, seed=1)
    project.write("pool.txt", "".join(f"{row['text']}\n" for row in pool))
    student = {"model": str(project.models["roberta"]), "distill": {"teacher": "@teacher", "unlabeled": "pool.txt"}}
    return project.staged(project.job(), teacher={}, student=student, release={"export": {"max_drop": 1}})


def run_all(tree, overrides=(), launcher=in_this_process, callback=None):
    return run_jobs(jobs_from(tree, overrides), callback or Callback(), launcher)


def test_from_teacher_to_export_with_a_stop_on_the_way(project, tree, capsys):
    folder = project.folder / "runs" / "run"
    found = raytrain.check(tree)
    assert found.stages["student"].pool == {"kept": 30, "held_out": 3, "repeated": 0}
    assert found.stages["student"].examples == found.examples == {"train": 48, "dev": 18, "test": 18}
    with pytest.raises(Stopped):
        run_all(tree, launcher=stopping_when(lambda status: status.name == "run/student" and status.step >= 5))
    halfway = raytrain.status(folder)
    assert halfway.stages == {"teacher": "finished", "student": "stopped", "release": "pending"}
    assert halfway.name == "run/student" and not (folder / "result.json").exists()

    result = run_all(tree, callback=(heard := Recorder()))
    assert "run/teacher" not in {status.name for status in heard.statuses}
    assert [line["step"] for line in heard.events if line["event"] in ("resumed", "labelled")] == [halfway.step]
    assert result.steps == 24 and raytrain.status(folder / "teacher" / "job.yaml").name == "run/teacher"
    assert list(result.comparison) == ["teacher", "student", "export"]
    for role, stage in zip(result.comparison.values(), result.stages.values(), strict=True):
        assert role["score"] == stage.metrics["test"]["accuracy"] and role["per_second"] > 0
    assert json.loads((folder / "result.json").read_text())["metrics"] == result.metrics
    assert raytrain.load(folder).evaluate(project.folder / "test.jsonl").metrics == result.metrics["test"]

    student = json.loads((folder / "student" / "model" / "provenance.json").read_text())
    assert student["parents"]["teacher"]["source"] == result.stages["teacher"].model
    pool = project.folder / "pool.txt"
    assert student["files"][str(pool)] == hashlib.sha256(pool.read_bytes()).hexdigest()
    assert student["job"]["train"]["lr"] == 3e-3 and "torch" in student["versions"]
    assert "`teacher` as its teacher" in (folder / "student" / "model" / "README.md").read_text()

    show_check(found), show_status(halfway), show_status(raytrain.status(folder)), show_result(result)
    shown = capsys.readouterr().out
    assert all(text in shown for text in ("The pool adds 30 texts", "release pending", "ms for one text"))

    assert run_all(tree, callback=(heard := Recorder())) == result and not heard.statuses
    assert raytrain.run(folder / "student" / "job.yaml") == result.stages["student"]


def test_a_changed_stage_is_never_taken_for_the_finished_one(project, tree):
    del tree["stages"]["release"]
    first = run_all(tree)
    for change, said in {
        "stages.teacher.train.lr=0.1": r"teacher holds a different run:\n  train\.lr",
        "stages.student.distill.temperature=9": r"distill\.temperature was 2",
        "stages.student.distill.unlabeled=null": "the train data has changed",
    }.items():
        with pytest.raises(InputError, match=said):
            run_all(tree, [change])
    shutil.rmtree(first.stages["teacher"].folder)
    with pytest.raises(InputError, match="is not the model that taught it"):
        run_all(tree, ["stages.teacher.train.seed=1"])
    assert not Path(first.folder).with_name("result.json").exists()
    with pytest.raises(InputError, match="holds a job with stages"):
        run(project.job())


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ("stages.student.distill.unlabeled=gone.txt", "Stage student: No data"),
        ("stages.student.distill.hidden=1", "Stage student: distill.hidden needs a student with the teacher's"),
        ("stages.release.export.model=@nowhere", "does not exist"),
        ("data.dev=null", "Stage release: An export is judged on dev"),
    ],
)
def test_a_mistake_in_a_late_stage_is_found_before_the_first_runs(project, tree, change, said):
    with pytest.raises(InputError, match=said):
        run_all(tree, [change], launcher=None)
    assert not (project.folder / "runs" / "run").exists()


def test_pretraining_then_a_task_in_s3(project, bucket):
    adapt = {"task": "mlm"}
    tree = project.staged(
        project.job(storage=bucket), adapt=adapt, tune={"model": "@adapt"}, ship={"export": {"max_drop": 1}}
    )
    result = run_all(tree)
    assert result.stages["tune"].provenance["parents"]["model"]["source"] == f"{bucket}/run/adapt/model"
    assert raytrain.load(f"{bucket}/run").labels == tuple(corpora.TOPICS) and list(result.comparison) == [
        "original",
        "export",
    ]
