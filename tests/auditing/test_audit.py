"""An audit finds labels that were swapped on purpose, and its figures agree with independent ones."""

import json
import random
import shutil
from pathlib import Path

import numpy as np
import pandas
import pytest
import torch
from scipy.stats import binomtest
from torchmetrics.functional.classification import binary_calibration_error

import raytrain
from raytrain import InputError
from raytrain.auditing import judges
from raytrain.auditing.reliability import calibration_of, threshold_for
from raytrain.inference.saved_model import SavedModel
from raytrain.inference.seen import is_held_out_file
from tests.rigs import corpora
from tests.rigs.project import Project, changed, run

MEMORISE = {"steps": 250, "batch_size": 32, "micro_batch": 32, "lr": 1e-2}
NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}


def read(file):
    return [json.loads(line) for line in Path(file).read_text().splitlines()]


def with_swaps(rows, count):
    """Return the numbers, from 1, of the rows that now have a wrong answer. Entities are dropped and added by turns."""
    numbers = random.Random(0).sample(range(len(rows)), count)
    for turn, row in enumerate(rows[number] for number in numbers):
        if "tags" in row and turn % 2:
            row["tags"][0] = "B-PER"
        elif "tags" in row:
            row["tags"][-1] = "O"
        elif "labels" in row:
            row["labels"] = sorted(set(row["labels"]) ^ {"law"})
        else:
            row["label"] = "law" if row["label"] != "law" else "health"
    return {number + 1 for number in numbers}


def first_found(file, swapped):
    return len({row["record"] for row in read(file)[: len(swapped)]} & swapped) / len(swapped)


@pytest.fixture(scope="module")
def memorised(tmp_path_factory, models):
    """A job, whose model has learnt most of the 8 wrong labels among its 160, and the numbers of those."""
    rows = corpora.classification(160)
    swapped = with_swaps(rows, 8)
    job = Project(tmp_path_factory.mktemp("memorised"), models).job(
        rows=[rows, 0, 30], train=MEMORISE, config=NO_DROPOUT
    )
    return job, run(job).model, Path(job.data.root, "train.jsonl"), swapped


def test_training_data_is_not_judged_by_the_model_that_memorised_it(memorised, tmp_path, command):
    _, model, file, swapped = memorised
    assert raytrain.audit(model, file, seen=False).disputed <= 4
    status, out, err = command("audit", model, file, "-o", tmp_path / "out.jsonl")
    rows = read(tmp_path / "out.jsonl")
    assert status == 0 and first_found(tmp_path / "out.jsonl", swapped) == 1 and len(rows) == 160
    assert all(row.items() >= read(file)[row["record"] - 1].items() for row in rows)
    assert all(row["label"] != row["predicted"] for row in rows[:8]) and {row["judge"] for row in rows} == {"tf-idf"}
    assert "add --retrain" in out and not any(row["text"] in out + err for row in rows)


def test_seen_texts_are_known_in_any_file_and_through_any_child(memorised, tmp_path):
    job, model, file, _ = memorised
    rows = [row | {"text": row["text"].upper()} for row in read(file)[:60]] + corpora.classification(40, 9)
    pandas.DataFrame(rows).to_csv(tmp_path / "mixed.csv", sep=";", index=False)
    child = run(changed(job, name="child", model=model, data__train="test.jsonl", data__test=[], train__steps=1))
    raytrain.promote(child.folder, tmp_path / "production")
    (checkpoint,) = Path(model, "../checkpoints").iterdir()
    for each in (model, child.folder, tmp_path / "production", checkpoint):
        assert raytrain.audit(each, tmp_path / "mixed.csv").judges == {"tf-idf": 60, "model": 40}
    with pytest.raises(InputError, match="had already learnt some of these labels"):
        raytrain.audit(child.folder, tmp_path / "mixed.csv", retrain=True)


def test_the_held_out_part_of_a_split_file_scores_the_model(project):
    job = project.job(rows=[90], data__split={"test": 0.3})
    result = run(job)
    found = raytrain.audit(result.model, project.folder / "train.jsonl")
    assert found.judges == {"tf-idf": 63, "model": 27} and found.metrics == pytest.approx(result.metrics["test"])


def test_once_the_training_data_has_changed_only_the_jobs_own_test_file_counts_as_unseen(project):
    model = run(project.job()).model
    copy = shutil.copy(project.folder / "train.jsonl", project.folder / "copy.jsonl")
    project.write("train.jsonl", corpora.classification(10, 5))
    found = raytrain.audit(model, copy)
    assert found.judges == {"tf-idf": 48} and "cannot be told" in found.warnings[0]
    assert raytrain.audit(model, project.folder / "test.jsonl").judges == {"model": 18}


@pytest.mark.parametrize("task", ["classification", "multi_label", "ner", "domain_ner"])
def test_held_out_data_is_judged_by_the_model_with_the_scores_of_evaluate(project, trained, task):
    rows = [row | {"desk": f"=desk {number % 2}"} for number, row in enumerate(corpora.BY_TASK[task](80, 7))]
    swapped = with_swaps(rows, 6) if task != "domain_ner" else set()
    file, model = project.write("new.jsonl", rows), raytrain.load(trained(task))
    out, errors = project.folder / "out.jsonl", project.folder / "errors.csv"
    found = raytrain.audit(trained(task), file, out, errors=errors, by=["desk"], seen=False)
    assert found.metrics == pytest.approx(model.evaluate(file).metrics, abs=1e-5)
    assert not swapped or first_found(out, swapped) > 0.8
    for group in found.groups["desk"]:
        own = project.write("own.jsonl", [row for row in rows if row["desk"] == group.value])
        assert group.metrics == pytest.approx(model.evaluate(own).metrics, abs=1e-5)
    if swapped:
        table = pandas.read_csv(errors)
        assert len(table) == found.disputed and table["score"].is_monotonic_decreasing and table["desk"][0][0] == "'"
    assert found.threshold is None or found.threshold.precision >= 0.95


@pytest.mark.parametrize("task", ["ner", "multi_label"])
def test_entities_are_judged_by_retraining_and_a_fold_is_trained_once(project, task, monkeypatch):
    rows = corpora.BY_TASK[task](200)
    swapped = with_swaps(rows, 8)
    model = run(project.job(task, [rows], train=MEMORISE | {"steps": 50})).model
    file, out = project.folder / "train.jsonl", project.folder / "out.jsonl"
    found = raytrain.audit(model, file, out, folds=2 if task == "ner" else None)
    assert list(found.judges) == ["retrained" if task == "ner" else "tf-idf"] and first_found(out, swapped) > 0.8
    monkeypatch.setattr(judges, "run_job", lambda *_: pytest.fail("it trained again"))
    assert raytrain.audit(model, file, folds=2 if task == "ner" else None) == found


def test_calibration_and_thresholds_against_torchmetrics_and_a_search():
    rng = np.random.default_rng(0)
    scores = rng.uniform(0.2, 1, 500).round(2) - 0.001
    right = rng.uniform(size=500) < scores**2
    expected = binary_calibration_error(torch.tensor(scores), torch.tensor(right), n_bins=10)
    assert calibration_of(scores.tolist(), right.tolist()).error == pytest.approx(float(expected))
    found = threshold_for(0.8, scores.tolist(), right.tolist(), gold=600)
    assert found.probability == min(each for each in scores if right[scores >= each].mean() >= 0.8)
    kept = right[scores >= found.probability]
    bound = binomtest(int(kept.sum()), len(kept), alternative="greater").proportion_ci().low
    assert (found.answers, found.recall, found.at_least) == (len(kept), kept.sum() / 600, pytest.approx(bound))
    assert threshold_for(0.9, [0.9, 0.9], [True, False], 2) is None


def test_text_is_only_in_the_files_that_were_asked_for_and_stays_text_there(project, trained, command):
    hostile = "<script>alert(1)</script> fever dose"
    file = project.write("new.jsonl", [*corpora.classification(20, 7), {"text": hostile, "label": "unheard of"}])
    before = set(project.folder.rglob("*"))
    for flags in ([], ["--json"], ["--report", project.folder / "audit.html"]):
        status, out, err = command("audit", trained("classification"), file, "--unseen", *flags)
        assert status == 0 and "fever" not in out + err and "does not know 1 of the labels" in out + err
    assert set(project.folder.rglob("*")) - before == {project.folder / "audit.html"}
    page = (project.folder / "audit.html").read_text()
    assert hostile not in page and "&lt;script&gt;alert(1)&lt;/script&gt; fever dose" in page


def test_refusals(project, trained, monkeypatch):
    file, model = project.write("new.jsonl", corpora.classification(9, 7)), trained("classification")
    for arguments, options, message in [
        ((trained("regression"), file), {}, "audit is for labels and entities"),
        ((model, file, file), {}, "is the input itself"),
        ((model, file, "out.json"), {}, "End the name in .jsonl"),
        ((model, file), {"report": file}, "End its name in .html"),
        ((model, file), {"by": ["desk"]}, "no 'desk' among"),
        ((model, file), {"precision": 95}, "such as 0.95"),
        ((model, file), {"seen": True}, "5 folds need 20 distinct texts"),
    ]:
        with pytest.raises(InputError, match=message):
            raytrain.audit(*arguments, **options)
    monkeypatch.setattr("raytrain.auditing.audit.MAX_RECORDS", 8)
    with pytest.raises(InputError, match="takes 1 to 8 records"):
        raytrain.audit(model, file)


def test_a_file_that_was_moved_or_a_parent_that_was_replaced_does_not_pass_for_unseen(project):
    first, second = (project.write(f"parts/{seed}.jsonl", corpora.classification(30, seed)) for seed in (5, 6))
    job = project.job(data__train="parts", train__steps=5, train__schedule="wsd")
    parent = run(job)
    child = run(changed(job, name="child", model=parent.folder, data__train="dev.jsonl"))
    run(changed(job, train__steps=6))
    found = raytrain.audit(child.model, first)
    assert (found.judges, found.warnings) == ({"tf-idf": 30}, [])
    second = second.rename(project.folder / "moved.jsonl")
    assert "has changed since" in raytrain.audit(parent.model, second).warnings[0]
    shutil.rmtree(parent.folder)
    run(job)
    found = raytrain.audit(child.model, second)
    assert found.judges == {"tf-idf": 30} and "is another model now" in found.warnings[0]


def test_a_training_file_whose_name_ends_as_the_test_files_is_not_held_out(project):
    job = project.job(train__steps=1)
    files = [project.write(f"{name}.jsonl", corpora.classification(12, n)) for n, name in enumerate(["latest", "test"])]
    job = changed(job, data__train="latest.jsonl", data__dev=[], data__test="test.jsonl")
    model = SavedModel.find(run(job).model)
    assert [is_held_out_file(model, str(file)) for file in files] == [False, True]
