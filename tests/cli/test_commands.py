import json
import os
import subprocess
import sys

import pytest

import raytrain
from raytrain.process import free_port
from raytrain.storage import locate
from tests.rigs import corpora
from tests.rigs.project import folder_of, run
from tests.rigs.queue import enqueue
from tests.rigs.sweeps import sweep_of, tune


def test_help_imports_nothing_heavy():
    said = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "raytrain", "--help"], capture_output=True, text=True
    )
    imported = {line.rpartition("|")[2].strip() for line in said.stderr.splitlines()}
    assert "typer" in imported and not imported & {"torch", "ray", "transformers", "pydantic", "boto3", "numpy"}
    commands = ("run", "check", "doctor", "status", "evaluate", "predict", "drill", "slurm")
    assert all(name in said.stdout for name in commands)


def test_the_queues_commands(project, command, monkeypatch):
    job = project.job()
    monkeypatch.setenv("RAYTRAIN_STORAGE", job.storage)
    assert command("list") == (0, f"There are no runs to list in {job.storage}.\n", "")
    status, out, _ = command("submit", project.job_file(job), "name=next", "--priority", "2", "--owner", "=legal")
    assert status == 0 and "next is queued, for =legal with priority 2." in out and "raytrain scheduler" in out
    run(job)
    assert command("priority", "next", "-1")[:2] == (0, "next has priority -1.\n")
    assert [line.split()[:4] for line in command("list")[1].splitlines()[:2]] == [
        ["name", "state", "owner", "priority"],
        ["next", "queued", "=legal", "-1"],
    ]
    assert [run["name"] for run in json.loads(command("list", "--json", "--active")[1])] == ["next"]
    assert command("stop", "next")[:2] == (0, "next: stopped\n")
    assert "asked to stop by" in command("logs", "next", "-f")[1]
    assert command("resume", "next")[1].startswith("next: queued: no scheduler")
    assert [line[21:] for line in command("logs", "run", "-n", "1")[1].splitlines()] == [
        "step 12: finished",
        "run: finished, step 12/12",
    ]
    assert "cost" in command("usage", "--price", "2")[1] and "cost" not in command("usage")[1]
    for mistake in (["--cap", "legal"], ["--stall", "10"], ["--price", "inf"], ["--webhook", "example"]):
        assert command("scheduler", *mistake)[0] == 2
    assert command("console", "--host", "0.0.0.0")[0] == command("slurm-scheduler", "--nodes", "3-2")[0] == 2
    assert f"scheduler {job.storage} --cap=8 " in command("slurm-scheduler", "--cap", "8")[1]


def test_a_name_that_the_locale_cannot_encode_is_still_listed(tmp_path):
    enqueue(locate(tmp_path), "run", owner="santé")
    ascii_only = os.environ | {"PYTHONIOENCODING": "ascii"}
    said = subprocess.run([sys.executable, "-m", "raytrain", "list", tmp_path], capture_output=True, env=ascii_only)
    assert rb"sant\xe9" in said.stdout


def test_check_as_json(project, command):
    status, out, _ = command("check", project.job_file(project.job()), "--json")
    found = json.loads(out)
    assert (status, found["examples"], found["labels"]) == (
        0,
        {"train": 48, "dev": 18, "test": 18},
        list(corpora.TOPICS),
    )


@pytest.mark.parametrize(
    ("override", "said"),
    [("train.learning_rte=1", "train.lr"), ("data.label=kind", "kind"), ("data.dev=gone.csv", "gone.csv")],
)
@pytest.mark.parametrize("name", ["run", "check", "drill"])
def test_a_mistake_is_one_message_before_any_cluster(project, command, monkeypatch, name, override, said):
    monkeypatch.setattr(subprocess, "Popen", None)
    status, _, error = command(name, project.job_file(project.job()), override)
    assert status == 2 and error.count("Error: ") == 1 and said in error and "Traceback" not in error


def test_a_finished_run_is_shown_scored_and_used(project, command):
    job = project.job(train__steps=40)
    result, file, test = run(job), project.job_file(job), project.folder / "test.jsonl"
    status, out, _ = command("run", file)
    assert status == 0 and "already finished" in out and f"{result.metrics['test']['loss']:.4f}" in out
    assert "40 of 40" in command("status", file)[1]
    assert json.loads(command("status", folder_of(job), "--json")[1])["steps_redone"] == 0
    scores = json.loads(command("evaluate", result.model, test, "--json")[1])["metrics"]
    assert scores == pytest.approx(result.metrics["test"], abs=1e-5)
    assert command("predict", result.model, test, "-o", project.folder / "out.jsonl")[0] == 0
    answers = [json.loads(line) for line in (project.folder / "out.jsonl").read_text().splitlines()]
    right = [
        answer["label"] == row["label"] for answer, row in zip(answers, corpora.classification(18, 2), strict=True)
    ]
    assert sum(right) / 18 == pytest.approx(scores["accuracy"]) and all(0 < answer["score"] <= 1 for answer in answers)


def test_labels_are_shown_and_not_obeyed(project, command):
    rows = [{"text": f"case {n}", "label": ["[/red] :smile:", "\x1b[2Jx"][n % 2]} for n in range(8)]
    status, out, _ = command("check", project.job_file(project.job(rows=[rows])))
    assert status == 0 and "[/red] :smile:" in out and "\\x1b[2Jx" in out and "\x1b" not in out


def test_status_of_no_run(project, command):
    status, _, error = command("status", project.folder / "nothing")
    assert status == 2 and "There is no run" in error


def test_a_finished_sweep_is_shown_compared_and_reported(project, command):
    sweep = sweep_of(project, project.job(train__steps=30), space={"train.lr": {"grid": [1e-6, 1e-2]}}, seeds=[0, 1])
    result, file = tune(sweep), project.write("sweep.yaml", json.dumps(sweep))
    status, out, _ = command("tune", file)
    assert status == 0 and "4 finished" in out and f"{result.best.mean:.4f}" in out
    assert [each["name"] for each in json.loads(command("status", file, "--json")[1])["trials"]] == [
        each["name"] for each in result.trials
    ]
    table = project.folder / "table.csv"
    status, out, _ = command("compare", result.folder, "--baseline", "0.01", "--csv", table)
    assert status == 0 and "train.lr" in out and len(table.read_text().splitlines()) == 3
    assert command("report", file)[0] == 0 and "002" in (project.folder / "runs" / "sweep" / "report.html").read_text()
    status, _, error = command("tune", file, "space.train.rate={grid: [1, 2]}")
    assert status == 2 and "train.rate" in error and "Traceback" not in error


def test_predictions_for_a_bucket_are_not_written_to_a_folder_of_that_name(project, command, trained):
    file = project.write("new.jsonl", corpora.classification(2))
    status, _, error = command("predict", trained("classification"), file, "-o", "s3://bucket/out.jsonl")
    assert status == 2 and "must be a local file" in error


def test_checking_a_large_corpus_shows_its_progress(project, command, monkeypatch):
    monkeypatch.setattr("raytrain.data.corpus.partitions.PARTITION_BYTES", 1000)
    _, out, error = command("check", project.job_file(project.job("mlm")), "--json")
    assert "Tokenizing: 1 of" in error and json.loads(out)["task"] == "mlm"


def test_the_doctor_says_why_it_cannot_join_a_cluster(project, command, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", f"127.0.0.1:{free_port()}")
    monkeypatch.setattr("ray.is_initialized", lambda: False)  # another test's cluster may be up
    status, out, _ = command("doctor", "cluster.workers=2")
    assert status == 1 and "Cannot join" in out and "To do: " in out and "1 fault" in out
    found = raytrain.doctor(project.job())
    assert not found.passed and [(each.check, each.verdict) for each in found.findings] == [("cluster", "failed")]
    status, _, error = command("doctor", "cluster.wrkers=2")
    assert status == 2 and "cluster.workers" in error
