"""The messages that docs/errors.md quotes are the ones that the mistakes cause."""

import re
import shutil
from pathlib import Path

import pytest

import raytrain
from raytrain.cluster.worker_env import check_marker
from raytrain.storage import locate
from tests.rigs.project import changed, run

PAGE = (Path(__file__).parents[2] / "docs" / "errors.md").read_text()
QUOTED = dict(enumerate(re.findall(r"```text\n(.*?)```", PAGE, re.DOTALL), start=1))
ROWS = "text,label\n" + "".join(f"clause {number},{'ab'[number % 2]}\n" for number in range(16))


def assert_quoted(number, error, folder):
    message = re.sub(r"\d+", "N", str(error.value).replace(f"{folder}/", ""))
    for line in QUOTED[number].splitlines():
        if line.strip() != "...":
            assert re.sub(r"\d+", "N", line) in message


@pytest.fixture
def job(project):
    project.write("clauses.csv", ROWS)
    return project.job(rows=(), name="clauses", data__train="clauses.csv")


def test_the_page_has_ten():
    assert len(QUOTED) == 10


@pytest.mark.parametrize(
    ("number", "content", "overrides"),
    [
        (1, ROWS, {"train.epoch": 3}),
        (2, ROWS.replace("text,label", "clause,kind"), {}),
        (3, ROWS + "unlabelled,\n" * 30, {}),
        (4, f"{ROWS}Käufer,a\n".encode("cp1252"), {}),
        (5, ROWS, {"model": "bert-tiny"}),
        (6, ROWS, {"model": "old"}),
    ],
    ids=range(1, 7),
)
def test_check_finds_the_first_six(project, job, monkeypatch, number, content, overrides):
    monkeypatch.chdir(project.folder)
    project.write("clauses.csv", content)
    old = shutil.copytree(job.model, project.folder / "old")
    (old / "model.safetensors").rename(old / "pytorch_model.bin")
    with pytest.raises(raytrain.InputError) as error:
        raytrain.check(project.job_file(job), overrides)
    assert_quoted(number, error, project.folder)


def test_a_different_run(project, job):
    run(changed(job, train__steps=1))
    with pytest.raises(raytrain.InputError) as error:
        run(changed(job, train__steps=1, train__lr=1e-3))
    assert_quoted(7, error, project.folder)


def test_storage_that_a_node_cannot_see(project, monkeypatch):
    monkeypatch.setattr("socket.gethostname", lambda: "worker-2")
    with pytest.raises(raytrain.InputError) as error:
        check_marker(locate("/home/you/raytrain-runs/clauses/drafts/marker"))
    assert_quoted(9, error, project.folder)


def test_a_loss_that_is_not_finite(project, job):
    with pytest.raises(raytrain.TrainingError) as error:
        run(changed(job, train__lr=1e30, train__steps=60))
    assert_quoted(10, error, project.folder)
