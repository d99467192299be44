import csv
import io
import statistics
from pathlib import Path

import numpy as np
import pytest
from scipy import stats
from sklearn.metrics import confusion_matrix

import raytrain
from raytrain import InputError
from raytrain.report.intervals import Sample, interval
from tests.rigs import corpora
from tests.rigs.project import changed, run
from tests.rigs.sweeps import sweep_of, tune


def right_answers(result, rows):
    answers = raytrain.load(result.model).predict([row["text"] for row in rows])
    return np.array([answer["label"] == row["label"] for answer, row in zip(answers, rows, strict=True)], dtype=float)


def test_the_interval_is_scipys_paired_bootstrap_across_tokenizers(project):
    rows = corpora.classification(300, 2)
    job = project.job(rows=(48, 18, rows))
    first, second = run(job), run(changed(job, name="other", model=project.models["roberta"], train__steps=30))
    found = raytrain.compare([first.folder, second.folder], rows=["name"], baseline="run")
    pair = [right_answers(result, rows) for result in (second, first)]
    expected = stats.bootstrap(pair, lambda a, b: a.mean() - b.mean(), paired=True, method="percentile", rng=0)
    cell = found.cells[1]
    assert cell.difference == pytest.approx(pair[0].mean() - pair[1].mean()) and "one seed" in found.notes[0]
    assert (cell.low, cell.high) == pytest.approx(expected.confidence_interval, abs=0.011)

    given = [answer["label"] for answer in raytrain.load(first.model).predict([row["text"] for row in rows])]
    matrix, labels = confusion_matrix([row["label"] for row in rows], given), sorted(corpora.TOPICS)
    counted = {(labels.index(gold), labels.index(other)): count for gold, other, count in first.confusions["test"]}
    assert counted == {place: matrix[place] for place in zip(*matrix.nonzero(), strict=True)}


def test_seed_noise_alone_is_seldom_called_a_difference():
    rng, alarms = np.random.default_rng(0), 0
    picks = rng.multinomial(200, np.full(200, 1 / 200), 300) / 200
    for _ in range(400):
        ease = rng.normal(1, 1, 200)
        sides = [(ease + rng.normal(0, 0.3, (3, 1)) + rng.normal(0, 0.3, (3, 200))) > 0 for _ in range(2)]
        low, high = interval(*(Sample(side.mean(axis=1).tolist(), picks @ side.mean(axis=0)) for side in sides))
        alarms += not low <= 0 <= high
    assert alarms / 400 <= 0.06


def test_a_sweep_by_its_keys(project):
    space = {"train.lr": {"grid": [1e-7, 2e-7, 1e-2]}, "train.clip": {"grid": [1, 2]}}
    result = tune(
        sweep_of(
            project, project.job(train__steps=30, train__micro_batch=8), space=space, seeds=[0, 1, 2], metric="loss"
        )
    )
    found = raytrain.compare([result.folder], rows=["train.lr"], columns=["train.clip"], split="dev", baseline="1e-7")
    assert [cell.verdict for cell in found.cells] == ["baseline", "no clear difference", "better"] * 2
    scores = [trial["dev"] for trial in result.trials if trial["values"] == {"train.lr": 1e-2, "train.clip": 2}]
    assert (found.cells[-1].mean, found.cells[-1].spread) == (statistics.fmean(scores), statistics.stdev(scores))
    last = list(csv.DictReader(io.StringIO(found.csv())))[-1]
    assert (last["row"], last["column"], float(last["difference"])) == ("0.01", "2", found.cells[-1].difference)

    assert raytrain.compare([result.folder]).rows == list(space)
    pooled = raytrain.compare([result.folder], rows=["task"])
    assert result.best.trial in pooled.cells[0].runs and "best mean on dev" in pooled.notes[0]
    for keys, said in [
        ({"rows": ["train.rl"]}, "Did you mean train.lr"),
        ({"baseline": "x"}, "The rows are: 1e-07, 1;"),
    ]:
        with pytest.raises(InputError, match=said):
            raytrain.compare([result.folder], **keys)


@pytest.mark.parametrize("task", ["multi_label", "regression", "ner", "mlm", "clm"])
def test_a_run_does_not_differ_from_its_twin(project, task):
    job = project.job(task, (24, 9, 9), train__steps=2)
    folders = [run(job).folder, run(changed(job, name="twin")).folder]
    cell = raytrain.compare(folders, rows=["name"], baseline="twin").cells[0]
    assert (cell.low, cell.high, cell.verdict) == (0, 0, "no clear difference")
    assert [cell.seeds for cell in raytrain.compare(folders, rows=["task"]).cells] == [1]


def test_language_models_with_different_tokenizers_are_not_ranked(project):
    job = project.job("mlm", train__steps=2)
    folders = [
        run(changed(job, name=kind, model=project.models[kind])).folder for kind in ("bert", "distilbert", "roberta")
    ]
    assert len(raytrain.compare(folders[:2]).cells) == 2
    with pytest.raises(InputError, match="across tokenizers"):
        raytrain.compare(folders)


def test_other_test_records_are_not_paired_and_formulas_stay_text(project):
    job = project.job(train__steps=2)
    project.write("=other.jsonl", corpora.classification(18, 9))
    folders = [run(job).folder, run(changed(job, name="other", data__test="=other.jsonl")).folder]
    with pytest.raises(InputError, match="different test records"):
        raytrain.compare(folders, baseline="test.jsonl")
    assert "'=other.jsonl" in raytrain.compare(folders).csv()
    assert all(
        word not in file.read_text() for file in Path(folders[0], "outcomes").iterdir() for word in ("loan", "fever")
    )


def test_runs_of_one_name_keep_their_own_outcomes(project):
    job = project.job(train__lr=1e-7, train__metric="loss")
    learnt = changed(job, storage=project.folder / "elsewhere", train__lr=1e-2)
    found = raytrain.compare([run(job).folder, run(learnt).folder], baseline="1e-7")
    assert found.cells[1].low < found.cells[1].difference < found.cells[1].high
