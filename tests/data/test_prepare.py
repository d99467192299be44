from collections import Counter

import numpy as np
import pytest

from raytrain import InputError
from raytrain.data import shards
from raytrain.data.samplers import ShuffleSampler
from raytrain.data.shards import Shards, ShardWriter
from raytrain.pipeline.plan import make_plan
from tests.rigs import corpora, models
from tests.rigs.project import changed


def held_out(job):
    data = make_plan(job).data.open()
    return {
        name: [item.record for chunk in range(data[name].chunks) for item in data[name].chunk(chunk)]
        for name in ("dev", "test")
    }


def splitting(project, rows, **split):
    return project.job(rows=[rows], data__split={"dev": 0.1, "test": 0.2} | split)


def test_splits_are_stratified_and_seeded(project):
    rows = [{"text": f"case {n}", "label": "rare" if n < 50 else "usual"} for n in range(500)]
    job = splitting(project, rows)
    found = held_out(job)
    assert Counter(record.answer for record in found["dev"]) == pytest.approx({"rare": 5, "usual": 45}, abs=1)
    assert Counter(record.answer for record in found["test"]) == pytest.approx({"rare": 10, "usual": 90}, abs=1)
    assert held_out(changed(job, train__seed=5, storage=project.folder / "elsewhere")) == found
    assert held_out(changed(job, data__split__seed=5)) != found


def test_duplicates_stay_on_one_side(project):
    rows = [{"text": form.format(n), "label": "ab"[n % 2]} for form in ("case {}", " Case  {}") for n in range(100)]
    splits = make_plan(splitting(project, rows)).data.summary.splits
    assert [(split.records, split.also_in_train) for split in splits.values()] == [(140, 0), (20, 0), (40, 0)]


def test_a_group_stays_on_one_side(project):
    rows = [{"text": f"{n // 5} {n}", "label": "ab"[n % 2], "patient": n // 5} for n in range(200)]
    for records in held_out(splitting(project, rows, group="patient")).values():
        assert set(Counter(record.text.split()[0] for record in records).values()) == {5}


def test_a_label_with_one_record_is_trained_on(project):
    rows = [*corpora.classification(30), *({"text": f"once {n}", "label": f"single {n}"} for n in range(10))]
    assert min(make_plan(splitting(project, rows)).data.summary.label_counts.values()) == 1


def test_a_split_that_would_be_empty_is_refused(project):
    with pytest.raises(InputError, match=r"data\.split\.dev comes out empty"):
        make_plan(splitting(project, [{"text": "same", "label": label} for label in "abab"]))


def test_the_cache_follows_content(project):
    job = project.job()
    first = make_plan(job).data.location
    written = {file: file.stat().st_mtime_ns for file in first.path.iterdir()}
    assert make_plan(changed(job, name="other", train__lr=1.0)).data.location == first
    assert {file: file.stat().st_mtime_ns for file in first.path.iterdir()} == written

    models.wordpiece(corpora.WORDS[::-1]).save_pretrained(project.folder / "reordered")
    others = [changed(job, tokenizer=project.folder / "reordered"), changed(job, data__max_length=16)]
    locations = [make_plan(other).data.location for other in others]
    file = project.folder / "train.jsonl"
    file.write_text(file.read_text().replace("loan", "bank", 1))
    assert len({first, *locations, make_plan(job).data.location}) == 4


def test_uneven_shards_read_as_one_sequence_without_reading_what_went_before(tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "SHARD_BYTES", 1)
    writer = ShardWriter(tmp_path, "train")
    for rows in (range(7), range(7, 107), range(107, 120)):
        writer.add([{"input_ids": np.full(row % 5 + 1, row, dtype=np.int32)} for row in rows])
    assert [shard.examples for shard in writer.shards] == [7, 100, 13]

    order, seen = ShuffleSampler(120, 8, 0), []
    for steps in np.array_split(np.arange(1, 16), 6):  # opened afresh, as after each of five kills
        data = Shards(tmp_path, writer.shards)
        seen += [int(data[index]["input_ids"][0]) for step in steps for index in order.indices(int(step))]
    assert sorted(seen) == list(range(120))

    (tmp_path / writer.shards[0].file).unlink()
    assert Shards(tmp_path, writer.shards)[119]["input_ids"].tolist() == [119] * 5
