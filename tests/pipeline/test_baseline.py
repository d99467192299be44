"""Shallow baselines are scored on a job's own splits, so that `compare` can pair them with its run."""

import pytest

import raytrain
from raytrain import InputError
from tests.rigs.project import changed, run


@pytest.mark.parametrize("method", ["tfidf", "fasttext"])
@pytest.mark.parametrize("task", ["classification", "multi_label", "regression"])
def test_a_baseline_learns(project, task, method):
    result = run(project.job(task, (400, 0, 40), baseline={"method": method}))
    assert next(iter(result.metrics["test"].values())) > 0.85


def test_it_is_compared_with_a_run_on_the_same_records(project):
    job = project.job(rows=[150], data__split={"test": 0.3}, data__limit=60, train__steps=1)
    runs = [run(each).folder for each in (job, changed(job, name="shallow", baseline={}))]
    cells = raytrain.compare(runs, rows=["name"], baseline="run").cells
    assert [(cell.row, cell.verdict) for cell in cells] == [("run", "baseline"), ("shallow", "better")]
    with pytest.raises(InputError, match="holds a different run"):
        run(changed(job, name="shallow", baseline={}, data__limit=50))
    with pytest.raises(InputError, match="A baseline is for"):
        run(project.job("ner", baseline={}))
