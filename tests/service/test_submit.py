"""What is submitted must run on a machine that has none of the submitter's files, and give the same model."""

import functools
import json
import os
import shutil
import subprocess
import sys
import threading
from pathlib import Path
from unittest import mock

import pytest

import raytrain
from raytrain import InputError, Stopped
from raytrain.cluster.grant import Need
from raytrain.config.stages import jobs_from
from raytrain.pipeline import multi_stage
from raytrain.pipeline.launchers import in_this_process
from raytrain.pipeline.multi_stage import run_jobs
from raytrain.runs.callbacks import Callback
from raytrain.service import driver, uploads
from raytrain.service.attempts import Attempt, attempt_numbers, last_attempt
from raytrain.service.queue import Queue
from raytrain.service.submission import read_submission
from raytrain.storage import locate
from raytrain.sweep.runner import run_sweep
from tests.rigs import corpora
from tests.rigs.project import Killed, Killer, changed, folder_of, lines, run, weights
from tests.rigs.queue import listed
from tests.rigs.scripted import scripted
from tests.rigs.servers import wait_for
from tests.rigs.sweeps import one_at_a_time, sweep_of, tune

TRAIN = {"steps": 4, "batch_size": 8, "micro_batch": 4, "lr": 3e-3}


def drive(storage, name):
    """Run an attempt as the scheduler's Ray job would, but in this process."""
    folder = locate(storage) / name
    ticket = Queue(locate(storage)).tickets()[name]
    number = len(attempt_numbers(folder)) + 1
    Attempt(number=number, ticket=ticket.id, job="job", started=0, need=Need(1, 1)).store(folder)
    with (
        mock.patch.object(driver, "run_jobs", functools.partial(run_jobs, launcher=in_this_process)),
        mock.patch.object(driver, "run_sweep", functools.partial(run_sweep, pool=one_at_a_time)),
        mock.patch.object(driver, "point_output_at_file"),
        mock.patch.dict(os.environ),
        mock.patch.object(sys, "path", list(sys.path)),
    ):
        driver.drive(Queue(locate(storage)), name, number)
    Queue(locate(storage)).remove(ticket)
    return last_attempt(folder)


@pytest.fixture
def laptop(project, models, monkeypatch):
    """A user's home, with a model, and the same records in many forms."""
    rows = corpora.classification(48)
    shutil.copytree(models["bert"], project.folder / "home/work/base")
    project.write("home/work/train.jsonl", rows)
    project.write("home/work/dev.jsonl", rows[:12])
    project.write("home/work/other.jsonl", corpora.classification(24, seed=5))
    project.write("home/data/a.jsonl", rows[:20])
    project.write("home/data/more [2]/b.jsonl", rows[20:])
    project.write("home/work/pairs.text", "\n".join(row["text"] for row in rows))
    project.write("home/work/pairs.label", "\n".join(row["label"] for row in rows))
    for number, row in enumerate(rows):
        project.write(f"home/work/documents/{row['label']}/{number}.txt", row["text"])
    monkeypatch.setenv("HOME", str(project.folder / "home"))
    monkeypatch.chdir(project.folder / "home")
    return project.folder / "home"


def leave(laptop, monkeypatch):
    monkeypatch.chdir(laptop.parent)
    monkeypatch.setenv("HOME", str(laptop.parent))
    shutil.rmtree(laptop)


def job_file(project, **keys):
    tree = {"storage": str(project.folder / "runs"), "task": "classification", "model": "base", "train": TRAIN}
    return project.write("home/work/job.yaml", json.dumps(tree | {"data": {"train": "train.jsonl"}} | keys))


@pytest.mark.parametrize(
    "overrides",
    [
        [],
        ["data.root=~/data", "data.train=[a.jsonl, 'more [2]']", "data.dev=~/work/dev.jsonl"],
        ["data.train=data/**/*.jsonl", "model=./work/base", "tokenizer=~/work/base"],
        ["data.train=work/documents"],
        ["data.train=work/documents/*/*.txt"],
        ["data.train=work/pairs.{text,label}", "task=multi_label", "data.label=target"],
    ],
    ids=["beside", "root", "glob", "folders", "folders by glob", "aligned"],
)
def test_a_job_takes_its_files_along(project, laptop, monkeypatch, overrides):
    file = job_file(project)
    expected = jobs_from(file, [*overrides, "name=at-home"])
    run(expected)
    submitted = raytrain.submit(file, overrides, owner="legal")
    assert (submitted.outcome, submitted.check.examples["train"], submitted.has_a_scheduler) == ("queued", 48, False)
    leave(laptop, monkeypatch)
    assert drive(expected.storage, "job").ending == "finished"
    assert weights(expected.model_copy(update={"name": "job"})) == weights(expected)
    assert listed(expected.storage)["job"].owner == "legal"


def test_stages_and_a_teacher_on_s3(project, laptop, bucket, monkeypatch):
    distill = {"teacher": "@teacher", "unlabeled": "other.jsonl"}
    stages = {"teacher": {}, "student": {"distill": distill, "cluster": {"workers": [1, 2]}}}
    file = job_file(project, stages=stages, data={"root": "../data", "train": "a.jsonl"})
    expected = run_jobs(jobs_from(file), Callback(), in_this_process)
    raytrain.submit(file, {"storage": bucket}, priority=3)
    assert raytrain.status(f"{bucket}/job").state == "queued"
    leave(laptop, monkeypatch)
    assert drive(bucket, "job").ending == "finished"
    assert (locate(bucket) / "job/student/model/model.safetensors").read() == (
        locate(expected.model) / "model.safetensors"
    ).read()
    (found,) = raytrain.list(bucket)
    assert (found.name, found.state, found.stage, found.priority, found.progress) == (
        "job",
        "finished",
        "student",
        3,
        1,
    )
    assert "teacher step 4: finished" in "\n".join(raytrain.logs(f"{bucket}/job"))


def test_a_sweep_takes_every_option_along(project, laptop, monkeypatch):
    job_file(project, data={"train": "train.jsonl", "dev": "dev.jsonl"})
    for folder in ("work", "more"):
        for seed, name in enumerate(("train", "dev", "other")):
            project.write(
                f"home/{folder}/{name}.jsonl", corpora.classification(24, seed + len(folder) * ord(folder[0]))
            )
    space = {"data.root": {"grid": ["work", "~/more"]}, "data.train": {"grid": ["train.jsonl", "other.jsonl"]}}
    file = project.write("home/search.yaml", json.dumps({"job": "work/job.yaml", "space": space}))
    expected = tune(file, ["name=at-home"])
    assert raytrain.submit(file).kind == listed(project.folder / "runs")["search"].kind == "sweep"
    leave(laptop, monkeypatch)
    assert drive(project.folder / "runs", "search").ending == "finished"
    assert raytrain.status(project.folder / "runs/search").trials == expected.trials
    found = listed(project.folder / "runs")["search"]
    assert (found.state, found.trials, found.step, found.score) == ("finished", {"finished": 4}, 16, expected.best.mean)
    assert found.worker_hours > 0


def test_own_modules_travel_with_those_that_they_import_and_no_other(project, laptop, monkeypatch):
    task = "from raytrain.tasks.classification import Classification\nclass Own(Classification):\n"
    project.write("home/work/submitted_task.py", task + "    def later(self):\n        import helpers.deep\n")
    project.write("home/work/helpers/deep.py", "import os, torch\n")
    project.write("home/work/passwords.py", "")
    with mock.patch.object(sys, "path", list(sys.path)), mock.patch.dict(sys.modules):
        raytrain.submit(job_file(project, task="submitted_task:Own"))
    modules = read_submission(locate(project.folder / "runs/job")).definition.modules
    assert locate(modules).files() == ["helpers/deep.py", "submitted_task.py"]
    leave(laptop, monkeypatch)
    assert drive(project.folder / "runs", "job").ending == "finished"


def test_a_large_input_stays_where_it_is_and_its_loss_fails_the_run_for_good(project, laptop, monkeypatch):
    monkeypatch.setattr("raytrain.service.uploads.MAX_INPUT_FILES", 10)
    (warning,) = raytrain.submit(job_file(project), ["data.train=work/documents"]).warnings
    assert "documents is over 500 MB or 10 files, so it is not copied" in warning
    leave(laptop, monkeypatch)
    assert drive(project.folder / "runs", "job").ending == "failed"
    found = listed(project.folder / "runs")["job"]
    assert found.state == "failed" and "No data at" in found.message


@pytest.mark.parametrize(
    ("overrides", "options", "message"),
    [
        (["train.lrr=1"], {}, "Did you mean train.lr"),
        (["data.train=none.csv"], {}, "No data at"),
        (["data.label=none"], {}, "none"),
        (["trackers.wandb.api_key=hunter2"], {}, "api_key holds a secret"),
        (["trackers.mlflow.tracking_uri=https://me:hunter2@mlflow.invalid"], {}, "tracking_uri holds a secret"),
        ([], {"owner": "a\nb"}, "An owner's name"),
        ([], {"priority": 10**7}, "A priority"),
        ([], {"webhook": "https://hooks..invalid/hunter2"}, "A webhook"),
        ([], {"webhook": "file:///hunter2"}, "A webhook"),
    ],
)
def test_a_mistake_never_enters_the_queue(project, overrides, options, message):
    job = project.job()
    with pytest.raises(InputError, match=message) as error:
        raytrain.submit(project.job_file(job), overrides, **options)
    assert "hunter2" not in str(error.value) and not listed(job.storage) and not Queue(locate(job.storage)).tickets()


def test_a_sweep_with_a_mistake_and_a_dry_run_leave_nothing(project):
    with pytest.raises(InputError, match="chooses on dev data"):
        raytrain.submit(sweep_of(project, project.job(rows=(48,)), space={"train.lr": {"grid": [1e-3, 1e-2]}}))
    assert raytrain.submit(project.job(), dry_run=True).outcome == "checked"
    assert not listed(project.folder / "runs")


def test_a_name_belongs_to_one_job(project):
    job = project.job()
    raytrain.submit(job, owner="legal", priority=2)
    queue = Queue(locate(job.storage))
    tickets = queue.all_tickets()
    assert raytrain.submit(project.job_file(job)).outcome == "already queued" and queue.all_tickets() == tickets
    with pytest.raises(InputError, match="in the queue already, for legal"):
        raytrain.submit(changed(job, train__lr=1e-5))
    drive(job.storage, "run")
    with pytest.raises(InputError, match=r"train\.lr was 0.003 and is now 1e-05"):
        raytrain.submit(changed(job, train__lr=1e-5))
    assert raytrain.submit(job).outcome == "already finished" and not queue.tickets()
    assert raytrain.stop(folder_of(job)).state == raytrain.resume(folder_of(job)).state == "finished"


def test_a_plain_run_is_listed_stopped_with_a_save_and_resumed_through_the_queue(project, monkeypatch):
    monkeypatch.setenv("RAYTRAIN_OWNER", "health")
    slow = project.write("slow", "")
    job = scripted(project.job(train__steps=30, train__micro_batch=8), slow_while=str(slow))
    seen = []

    def stop():
        wait_for(lambda: len(lines(job)) > 1)
        seen.append(listed(job.storage)["run"])
        seen.append(raytrain.stop(folder_of(job)))

    stopper = threading.Thread(target=stop)
    stopper.start()
    with pytest.raises(Stopped):
        run_jobs(job, Callback(), in_this_process)
    stopper.join()
    assert [(each.state, each.owner, each.workers) for each in seen] == [
        ("training", "health", 1),
        ("stopped", "health", 0),
    ]
    assert raytrain.status(folder_of(job)).checkpoint_step == seen[1].step == len(lines(job)) < 30
    slow.unlink()
    assert raytrain.resume(folder_of(job)).state == "queued" and drive(job.storage, "run").ending == "finished"
    alone = changed(job, name="alone")
    run(alone)
    assert weights(job) == weights(alone)
    # It held one worker throughout, over both drivers. The steps alone took 0.25 s each while it was slow.
    (usage, *_) = raytrain.usage(job.storage, price=3)
    assert listed(job.storage)["run"].worker_hours > seen[1].worker_hours >= 0.25 * (seen[1].step - 1) / 3600
    assert (usage.owner, usage.runs, usage.cost) == ("health", 2, pytest.approx(3 * usage.worker_hours, abs=2e-4))


def test_a_storage_from_the_environment_is_kept(project, laptop, monkeypatch):
    keys = json.loads(job_file(project).read_text())
    storage = keys.pop("storage")
    with mock.patch.dict(os.environ, RAYTRAIN_STORAGE=storage):
        raytrain.submit(project.write("home/work/job.yaml", json.dumps(keys)))
    assert drive(storage, "job").ending == "finished"


def test_of_two_who_submit_one_name_at_once_one_is_refused(project, monkeypatch):
    job = project.job()

    def while_another_submits(*arguments):
        monkeypatch.undo()
        raytrain.submit(changed(job, train__lr=1e-5), owner="health")
        return uploads.upload_inputs(*arguments)

    monkeypatch.setattr(uploads, "upload_inputs", while_another_submits)
    with pytest.raises(InputError, match="in the queue already, for health"):
        raytrain.submit(job, owner="legal")


def test_a_job_that_fails_between_two_stages_is_failed_and_can_be_resumed(project):
    job = project.job(train__steps=2)
    raytrain.submit(project.staged(job, first={}, second={}))
    run_job = multi_stage.run_job

    def only_the_first(stage, *arguments):
        if stage.stage == "second":
            raise InputError("Its data has gone.")
        return run_job(stage, *arguments)

    with mock.patch.object(multi_stage, "run_job", only_the_first):
        drive(job.storage, "run")
    found = listed(job.storage)["run"]
    assert (found.state, found.stage, found.message) == ("failed", "second", "Its data has gone.")
    assert raytrain.resume(folder_of(job)).state == "queued" and drive(job.storage, "run").ending == "finished"


def test_a_plain_run_is_listed_and_stopped_while_it_prepares_its_data(project, monkeypatch):
    job = project.job()
    seen = []

    def stop():
        seen.append(wait_for(lambda: listed(job.storage))["run"].state)
        seen.append(raytrain.stop(folder_of(job)).state)

    monkeypatch.setattr("raytrain.pipeline.plan.plan_for", lambda *_: wait_for(lambda: False))
    stopper = threading.Thread(target=stop)
    stopper.start()
    with pytest.raises(Stopped):
        run_jobs(job, Callback(), in_this_process)
    stopper.join()
    assert seen == ["starting", "stopped"]


def test_repeating_the_command_overrules_a_stop(project):
    job = project.job()
    with pytest.raises(Killed):
        run(job, Killer(3))
    raytrain.stop(folder_of(job))
    assert run_jobs(job, Callback(), in_this_process).steps == 12 and not (folder_of(job) / "stop.json").exists()


def test_only_a_whole_run_can_be_stopped_and_only_a_storage_listed(project):
    tune(sweep_of(project, project.job(train__steps=2)))
    storage = project.folder / "runs"
    for call, message in [
        (lambda: raytrain.stop(storage / "sweep/trials/001-s0"), "is a part of"),
        (lambda: raytrain.stop(storage / "none"), "There is no run or sweep"),
        (lambda: raytrain.logs(storage / "none"), "There is no run or sweep"),
        (lambda: raytrain.set_priority(storage / "sweep", 1), "has no priority"),
        (lambda: raytrain.list_runs(storage / "sweep"), "is one run"),
    ]:
        with pytest.raises(InputError, match=message):
            call()
    assert "step 2: finished" in "\n".join(raytrain.logs(storage / "sweep/trials/001-s0"))


def test_the_first_releases_runs_are_listed_beside_damage_and_without_torch(project):
    storage = project.folder / "runs"
    shutil.copytree(Path(__file__).parents[1] / "release/stored/runs", storage)
    project.write("runs/notes/README", "not a run")
    project.write("runs/odd/status.json", "[1]")
    command = [sys.executable, "-X", "importtime", "-m", "raytrain", "list", "--json"]
    said = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"RAYTRAIN_STORAGE": str(storage)})
    assert not {"torch", "ray", "plotly"} & {line.rpartition("|")[2].strip() for line in said.stderr.splitlines()}
    assert {
        run["name"]: (run["kind"], run["state"], run["step"], run["workers"]) for run in json.loads(said.stdout)
    } == {
        "adapted": ("run", "stopped", 6, 0),
        "exact": ("run", "stopped", 6, 0),
        "staged": ("run", "finished", 0, 0),
        "sweep": ("sweep", "stopped", 10, 0),
        "odd": ("run", "damaged", 0, 0),
    }


def test_a_finished_run_is_made_longer_through_the_queue_from_a_checkpoint_elsewhere(project):
    parent = project.job(name="parent", storage=project.folder / "elsewhere", train=TRAIN)
    run(parent)
    (checkpoint,) = (folder_of(parent) / "checkpoints").iterdir()
    job = project.job(model="bert", train=TRAIN | {"schedule": "wsd", "warmup": 1}, name="child")
    job = changed(job, model=checkpoint)
    run(job)
    longer = changed(job, train__steps=8)
    assert raytrain.submit(longer).outcome == "queued" and listed(job.storage)["child"].state == "queued"
    assert read_submission(locate(job.storage) / "child").need == Need(1, 1, gpus=None)
    run(expected := changed(longer, name="expected"))
    shutil.rmtree(parent.storage)
    drive(job.storage, "child")
    assert listed(job.storage)["child"].state == "finished" and weights(job) == weights(expected)


def test_answers_that_are_still_being_given_are_copied_as_they_stand(project):
    answers = project.write("runs/labels/pool/train/first.jsonl", corpora.classification(12)).parent
    job = project.job(data__train=str(answers), train=TRAIN)
    raytrain.submit(job)
    project.write("runs/labels/pool/train/second.jsonl", corpora.classification(9, 4))
    drive(job.storage, "run")
    assert json.loads((folder_of(job) / "inputs.json").read_text())["records"]["train"] == 12


def test_a_plain_run_with_trackers_is_not_resumed_without_its_file(project):
    job = project.job(train=TRAIN)
    with pytest.raises(Killed):
        run(job, Killer(2))
    (folder_of(job) / "trackers").mkdir()
    (folder_of(job) / "trackers" / "mlflow.json").write_text('{"key": "0"}')
    with pytest.raises(InputError, match="does not hold its whole file"):
        raytrain.resume(folder_of(job))
