import json
import random
from pathlib import Path

import pytest

import raytrain
from raytrain import InputError, Stopped
from raytrain.cli import tables
from raytrain.config.stages import jobs_from
from raytrain.data.corpus.tldr import post_and_summary
from raytrain.pipeline.launchers import in_this_process
from raytrain.pipeline.multi_stage import run_jobs
from raytrain.runs.callbacks import Callback
from tests.rigs import corpora
from tests.rigs.project import Recorder, changed, run

POST = "The bank lost my loan papers twice this year."
BY_TOPIC = [
    (topic, " ".join(random.Random(n).choices(words, k=12)))
    for n, (topic, words) in enumerate([*corpora.TOPICS.items()] * 30)
]


@pytest.fixture(autouse=True)
def _small_partitions(monkeypatch):
    monkeypatch.setattr("raytrain.data.corpus.partitions.PARTITION_BYTES", 1000)


def cleaning(project, texts, **settings):
    return project.job("mlm", [[{"text": text} for text in texts]], corpus=settings)


def kept(result):
    return [json.loads(line)["text"] for file in sorted(Path(result.output).iterdir()) for line in file.open()]


@pytest.mark.parametrize(
    "text",
    [
        *(f"{POST}\n\n{marker} Bank lost it." for marker in ("TL;DR:", "tldr -", "**Tl;dr**", "tl, dr", "TL/DR;")),
        f"{POST} Too long; didn't read: Bank lost it.\n\nEdit: thanks all",
        f"{POST} tl dr Bank lost it.",
        f"# TL;DR\r\nBank lost it.\r\n\r\n{POST}",
    ],
)
def test_the_spellings_and_places_of_a_tldr(text):
    assert post_and_summary(text) == (POST, "Bank lost it.")


@pytest.mark.parametrize(
    "text",
    [
        POST,
        f"{POST} TL;DR: no",
        f"{POST} I wrote no tldr for this",
        f"Short. TL;DR: {POST}",
        f"{POST} tldr: a b. tldr: c d",
    ],
)
def test_what_is_no_summary(text):
    assert post_and_summary(text) is None


def test_repeats_and_lengths_across_partitions_and_across_a_stop(project):
    texts = [text for _, text in BY_TOPIC]
    job = cleaning(project, [*texts, "loan", "", *map(str.upper, texts[:9]), "loan " * 13], min_words=2, max_words=12)

    class Stopping(Callback):
        def on_status(self, status):
            if status.message.startswith("choosing documents: 3"):
                raise Stopped

    with pytest.raises(Stopped):
        run(job, Stopping())
    (lost,) = project.folder.glob("runs/run/.drafts/*/output/part-00001.*")
    lost.unlink()  # as when a driver dies while it moves the output
    result = run(job, callback := Recorder())
    assert next(each.message for each in callback.statuses if each.message).startswith("choosing documents: 3")
    assert kept(result) == texts
    assert result.corpus["documents"] == {"read": 102, "kept": 90, "repeated": 9, "too_short": 2, "too_long": 1}
    with pytest.raises(InputError, match="keeps no document: 102 read, 102 too short"):
        run(changed(job, name="none", corpus={"min_words": 99}))


def test_seed_words_name_the_topics_to_keep(project, capsys):
    job = cleaning(project, [text for _, text in BY_TOPIC], topics={"seeds": ["Loan", "judge", "zebra"], "count": 3})
    result = run(job, callback := Recorder())
    assert kept(result) == [text for topic, text in BY_TOPIC if topic != "health"] and "zebra" in callback.warnings[0]
    found = {frozenset(each["words"][:5]): each["kept"] for each in result.corpus["topics"]}
    assert found == {frozenset(words): topic != "health" for topic, words in corpora.TOPICS.items()}
    tables.show_result(result)
    assert "tumour" in capsys.readouterr().out
    with pytest.raises(InputError, match="too rare"):
        run(changed(job, name="other", corpus__topics__seeds="zebra"))


def test_later_stages_read_what_is_mined_whatever_the_posts_were_saved_as(project):
    table = "body;author\n" + "".join(
        f"{text} é. TLDR: {topic} case;{n % 9}\nnone;0\n" for n, (topic, text) in enumerate(BY_TOPIC)
    )
    reading = {"data__text": "body", "data__encoding": "latin-1", "data__split": {"dev": 0.1, "group": "author"}}
    job = project.job(
        "summarization", (), data__train=project.write("posts.csv", table.encode("latin-1")), train__steps=1, **reading
    )
    keys = project.staged(job, mine={"corpus": {"tldr": True}}, learn={"data": {"train": "@mine"}})
    tables.show_check(raytrain.check(keys))
    result = run_jobs(jobs_from(keys), Callback(), in_this_process)
    assert result.stages["mine"].corpus["documents"] == {"read": 180, "kept": 90, "no_summary": 90}
    assert result.provenance["inputs"]["records"] == {"train": 80, "dev": 10}
    with pytest.raises(InputError, match="model names the stage mine, which makes a corpus"):
        jobs_from(keys, {"stages.learn.model": "@mine"})
