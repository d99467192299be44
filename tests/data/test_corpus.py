"""Corpora, in partitions of a few hundred bytes."""

import gzip
import json
import random
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from raytrain import InputError
from raytrain.config.data import ReadOptions
from raytrain.data.corpus.partitions import partition_sources
from raytrain.data.executor import map_serially
from raytrain.data.io.reading import ReadReport
from raytrain.data.io.sources import find_sources
from raytrain.data.preparation.corpus import PrepareOptions
from raytrain.data.samplers import MixtureSampler
from raytrain.pipeline.plan import make_plan
from raytrain.storage import locate
from raytrain.storage.s3 import S3Location
from raytrain.training.data_loader import StepLoader, phases_of
from raytrain.training.run_spec import RunSpec
from tests.rigs import corpora
from tests.rigs.project import Killed, changed, losses, run

TEXTS = [" ".join(random.Random(n).choices(corpora.WORDS, k=4 + n % 9)) for n in range(300)]


@pytest.fixture(autouse=True)
def _small_partitions(monkeypatch):
    monkeypatch.setattr("raytrain.data.corpus.partitions.PARTITION_BYTES", 1500)
    monkeypatch.setattr("raytrain.data.corpus.partitions._PEEK_BYTES", 8)


def on_lines(project, task="mlm", texts=TEXTS, **keys):
    return project.job(task, (), data__train=project.write("corpus.txt", "\n".join(texts)), **keys)


def feed_of(plan):
    run_spec = RunSpec(plan.job, None, plan.data, None)
    return StepLoader(plan.model_spec.task, phases_of(run_spec, plan.model_spec.task, None), 0)


@pytest.mark.parametrize(
    ("name", "content", "reading", "several"),
    [
        ("a.txt", "\ufeff" + "\r\n\r\n".join(TEXTS), {}, True),
        ("a.txt", "\r".join(TEXTS), {}, True),
        ("a.txt", "\r\n \r\n\n".join(text.replace(" ", "\n", 2) for text in TEXTS), {"unit": "paragraph"}, True),
        ("a.jsonl", [{"Text": text} for text in TEXTS], {}, True),
        ("a.csv", "Title\nid;text\n" + "".join(f'1;"{text}\n"\n' for text in TEXTS), {}, False),
        ("a.txt", "\n".join(TEXTS).encode("utf-16"), {"encoding": "utf-16"}, False),
        ("a.txt.gz", gzip.compress("\n".join(TEXTS).encode()), {}, False),
    ],
    ids=["crlf", "cr", "paragraphs", "jsonl", "csv", "utf-16", "gzip"],
)
def test_the_partitions_hold_each_document_once(project, name, content, reading, several):
    partitions = partition_sources(find_sources([str(project.write(name, content))]), ReadOptions(**reading))
    assert [
        " ".join(text.split()) for partition in partitions for text, _ in partition.documents(ReadReport())
    ] == TEXTS
    assert (len(partitions) > 5) == several


@pytest.mark.parametrize("task", ["mlm", "clm"])
def test_blocks_are_full_and_lose_no_token(project, task):
    plan = make_plan(on_lines(project, task, data__max_length=16))
    tokenizer, blocks = plan.model_spec.task.tokenizer, plan.data.training_examples(plan.model_spec.task)
    rows = [example["input_ids"].tolist() for example in blocks.take(range(len(blocks)))]
    whole = Counter(
        token
        for text in TEXTS
        for token in (*tokenizer.pretrained.encode(text, add_special_tokens=False), tokenizer.end_id)
    )
    partitions, found = (
        len(plan.data.summary.corpora[0]),
        Counter(token for row in rows for token in row[task == "clm" :]),
    )
    assert not found - whole and (whole - found).total() == partitions * (task == "clm")
    assert sum(len(row) != (14 if task == "mlm" else 16) for row in rows) <= partitions
    assert blocks.lengths(range(len(blocks))) == [*map(len, rows)]


def test_held_out_text_is_whole_documents_that_are_not_trained_on(project):
    plan = make_plan(on_lines(project, texts=[*TEXTS, *map(str.upper, TEXTS)], data__split={"dev": 0.1, "test": 0.2}))
    held = {name: Counter(each.text.lower() for each in split.records()) for name, split in plan.data.open().items()}
    assert [len(each) for each in held.values()] == pytest.approx([30, 60], rel=0.35)
    assert {*held["dev"].values(), *held["test"].values()} == {2} and not held["dev"] & held["test"]
    blocks = plan.data.training_examples(plan.model_spec.task)
    tokens = [token for each in blocks.take(range(len(blocks))) for token in each["input_ids"]]
    trained = [each.strip() for each in plan.model_spec.task.tokenizer.pretrained.decode(tokens).split("[SEP]")[:-1]]
    assert Counter(trained) + held["dev"] + held["test"] == Counter(TEXTS * 2)


def test_a_small_corpus_gets_its_shares_exactly_and_keeps_groups_together(project):
    rows = [{"text": f"{n // 3} {n}", "paper": n // 3} for n in range(30)]
    plan = make_plan(project.job("mlm", [rows], data__split={"dev": 0.01, "test": 0.2, "group": "paper"}))
    papers = [Counter(each.text.split()[0] for each in split.records()) for split in plan.data.open().values()]
    assert [list(each.values()) for each in papers] == [[3], [3, 3]]


def test_dev_documents_that_are_in_train_and_bad_rows_are_counted(project):
    rows = [{"text": text} for text in TEXTS]
    job = project.job("mlm", ([*rows, {"body": "a"}], [*rows[::100], {"text": "new"}]))
    with pytest.raises(InputError, match=r"train\.jsonl from byte \d+:\d+: no 'text'"):
        make_plan(job)
    summary = make_plan(changed(job, data__bad_rows="skip")).data.summary
    assert (summary.splits["dev"].also_in_train, summary.leftovers.bad_count) == (3, 1)


def test_preparation_goes_on_where_it_was_cut_and_serves_any_objective(project):
    done = []

    def counting(make, items):
        for result in map_serially(make, items):
            done.append(result)
            if len(done) == 4:
                raise Killed
            yield result

    job = on_lines(project)
    with pytest.raises(Killed):
        make_plan(job, PrepareOptions(counting))
    resumed = make_plan(job, PrepareOptions(counting)).data.summary
    assert len(done) == len(resumed.corpora[0]) > 6
    assert resumed == make_plan(changed(job, storage=project.folder / "unbroken")).data.summary
    make_plan(changed(job, task="mlm_nsp", data__max_length=20), PrepareOptions(counting))
    assert len(done) == len(resumed.corpora[0])
    (project.folder / "runs/.cache/tokens" / f"{resumed.corpora[0][2].name}.tokens").unlink()
    assert make_plan(job, PrepareOptions(counting)).data.summary == resumed and len(done) == len(resumed.corpora[0]) + 1


def test_from_s3_to_s3_a_worker_reads_only_its_own_blocks(project, bucket, monkeypatch):
    job = on_lines(project, train__exact=True)
    (locate(bucket) / "corpus.txt").upload(project.folder / "corpus.txt")
    remote = changed(job, storage=f"{bucket}/runs", data__train=f"{bucket}/corpus.txt")
    run(job), run(remote)
    assert losses(job) == losses(remote)

    plan, read, read_part = make_plan(changed(remote, train__steps=1)), [], S3Location.read_part
    monkeypatch.setattr(S3Location, "read_part", lambda *given: read.append(given) or read_part(*given))
    monkeypatch.setattr("raytrain.data.corpus.blocks.TokenReader.copy_in_background", lambda _: None)
    feed_of(plan).get(1, rank=0, paces=[1] * 4)
    assert [end - start for _, start, end in read] == [60, 60]


def test_a_batch_is_drawn_from_all_partitions_at_any_step(project):
    plan = make_plan(on_lines(project, train={"steps": 2_000_000, "batch_size": 16}))
    (stretch,), partitions = (
        phases_of(RunSpec(plan.job, None, plan.data, None), plan.model_spec.task, None),
        plan.data.summary.corpora[0],
    )
    late = 100_000 * stretch.sampler.steps_per_epoch + 1
    assert (
        len({index * len(partitions) // len(stretch.examples) for index in stretch.sampler.indices(late)})
        > len(partitions) / 2
    )
    assert feed_of(plan).make(late).micro_batch(0).targets


@given(st.lists(st.tuples(st.integers(1, 30), st.floats(0.01, 5)), min_size=1, max_size=4), st.integers(1, 20))
def test_a_mixture_keeps_its_weights_and_repeats_nothing_early(corpora, batch_size):
    sizes, weights = zip(*corpora, strict=True)
    batches = [MixtureSampler(sizes, weights, batch_size, 0).indices(step) for step in range(1, 21)]
    assert {*map(len, batches)} == {batch_size}
    seen = Counter(index for batch in batches for index in batch)
    for number, (size, weight) in enumerate(corpora):
        counts = [seen[sum(sizes[:number]) + index] for index in range(size)]
        assert sum(counts) == pytest.approx(20 * batch_size * weight / sum(weights), abs=2)
        assert max(counts) - min(counts) <= 1


def test_corpora_in_different_formats_are_mixed_by_weight(project):
    project.write("law.csv", "body\n" + "court judge\n" * 20)
    project.write("general/news.jsonl", "".join(json.dumps({"text": "the old"}) + "\n" for _ in range(900)))
    mix = {"law": {"train": "law.csv", "text": "body", "weight": 3}, "news": {"train": "general", "weight": 1}}
    job = project.job("clm", (), data__mix=mix, train={"steps": 3, "batch_size": 8, "micro_batch": 8})
    plan = make_plan(job)
    for step in (1, 2, 3):
        rows = feed_of(plan).make(step).micro_batch(0).inputs["input_ids"].tolist()
        assert sum("judge" in plan.model_spec.task.tokenizer.text(row) for row in rows) == 6
    run(job)
    with pytest.raises(InputError, match=r"data\.mix\.law\.weight was 3"):
        run(changed(job, data__mix__law__weight=1))
    with pytest.raises(InputError, match="is for pretraining"):
        make_plan(changed(job, task="classification"))


def test_a_part_of_a_file_knows_its_folder(project):
    partitions = partition_sources(
        find_sources([str(project.write("cardiology/notes.txt", "\n".join(TEXTS)))]), ReadOptions()
    )
    assert {group for partition in partitions for _, group in partition.documents(ReadReport(), "folder")} == {
        "cardiology"
    }
