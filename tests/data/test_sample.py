"""`data.limit`: a seeded, stratified sample of train, of which a smaller one is part of a larger."""

import random
from collections import Counter

import pytest

import raytrain
from raytrain import InputError
from raytrain.data.preparation.labelled import records_of
from raytrain.pipeline.plan import make_plan
from tests.rigs.project import changed, run
from tests.rigs.sweeps import sweep_of, tune

SIZES = {"common": 140, "usual": 50, "rare": 8, "lone": 2}
ROWS = [{"text": f"{label} {number}", "label": label} for label, size in SIZES.items() for number in range(size)]


def sample(job, split="train", **keys):
    plan = make_plan(changed(job, **keys))
    found = {record.text for record in records_of(plan.job.data, plan.task, ["train", split])}
    assert plan.data.summary.splits["train"].records == min(keys.get("data__limit", 200), 200)
    return found


def test_samples_are_nested_stratified_and_seeded(project):
    job = project.job(rows=[ROWS])
    samples = {limit: sample(job, data__limit=limit) for limit in (2, 4, 25, 26, 100, 500)}
    assert all(samples[small] < samples[large] for small, large in [(2, 4), (4, 25), (25, 26), (26, 100), (100, 500)])
    counts = {limit: Counter(text.split()[0] for text in texts) for limit, texts in samples.items()}
    assert counts[4] == dict.fromkeys(SIZES, 1) and counts[100] == {"common": 70, "usual": 25, "rare": 4, "lone": 1}
    assert sample(job, data__limit=25, data__split__seed=1) != samples[25] == sample(job, data__limit=25, train__seed=1)
    shuffled = project.job(rows=[random.Random(0).sample(ROWS, len(ROWS))])
    assert sample(shuffled, data__limit=25) == samples[25]
    assert "all of them are used" in raytrain.check(changed(job, data__limit=500)).warnings[0]


def test_the_held_out_splits_and_the_labels_stay_whole(project):
    job = project.job(rows=[ROWS], data__split={"dev": 0.2, "test": 0.2})
    whole, limited = (make_plan(changed(job, data__limit=limit)) for limit in (None, 2))
    assert whole.task.labels == limited.task.labels
    for split in ("dev", "test"):
        assert whole.data.summary.splits[split].content == limited.data.summary.splits[split].content


def test_what_is_left_out_can_be_a_students_pool(project, trained):
    job = project.job(data__limit=6, distill={"teacher": trained("classification"), "unlabeled": "train.jsonl"})
    assert make_plan(job).data.summary.pool == {"kept": 42, "held_out": 0, "repeated": 6}


def test_a_corpus_is_refused_and_so_is_another_limit_in_the_same_folder(project):
    with pytest.raises(InputError, match="is for labelled data"):
        raytrain.check(project.job("mlm", data__limit=5))
    run(job := project.job(data__limit=9, train__steps=1))
    with pytest.raises(InputError, match="9 records then, 12 now"):
        run(changed(job, data__limit=12))


def test_a_sweep_over_it_is_a_learning_curve(project):
    result = tune(sweep_of(project, project.job(train__steps=2), space={"data.limit": {"grid": [6, 24]}}))
    assert len(raytrain.compare([result.folder], rows=["data.limit"]).cells) == 2
