"""The code and the job in docs/new-task.md, run as a reader would run them."""

import inspect
import re
import sys
from pathlib import Path

import pytest

import raytrain
from raytrain.config.stages import jobs_from
from tests.rigs import corpora
from tests.rigs.endpoints import ask, running
from tests.rigs.project import Project, changed, run, stopping_when, weights

PAGE = (Path(__file__).parents[2] / "docs" / "new-task.md").read_text()
RATING_OF_TOPIC = {"finance": 1, "health": 3, "law": 5}
TEXTS = ["the loan of the bank", "a fever and a cough", "the court and the appeal"]


def file_in_the_page(name):
    """Its blocks of code each start with a comment that names it."""
    blocks = re.findall(rf"```\w+\n *# {re.escape(name)}.*?\n(.*?)```", PAGE, re.DOTALL)
    assert blocks
    return "\n".join(blocks)


@pytest.fixture(scope="module")
def reader(tmp_path_factory, models):
    project = Project(tmp_path_factory.mktemp("guide"), models)
    for name in ("ratings.py", "ratings.yaml", "smoothed.py"):
        project.write(name, file_in_the_page(name))
    rows = [f"{row['text']},{RATING_OF_TOPIC[row['label']]}\n" for row in corpora.classification(300)]
    project.write("reviews.csv", "text,rating\n" + "".join(rows))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "path", sys.path.copy())  # loading the job adds its folder
        yield project
    for name in ("ratings", "smoothed"):
        sys.modules.pop(name, None)


@pytest.fixture(scope="module")
def job(reader):
    tiny = {"model": str(reader.models["bert"]), "storage": str(reader.folder / "runs"), "data.max_length": 32}
    quick = {"train.epochs": 5, "train.lr": 1e-2, "train.batch_size": 24, "train.exact": True}
    return jobs_from(reader.folder / "ratings.yaml", tiny | quick)


@pytest.fixture(scope="module")
def result(job):
    return run(job)


def test_check_passes_and_names_a_bad_rating(reader, job):
    assert not raytrain.check(job).warnings
    bad = reader.write(
        "bad.jsonl", [{"text": f"a {n}", "rating": 1 + n % 5} for n in range(20)] + [{"text": "b", "rating": 6}]
    )
    with pytest.raises(raytrain.InputError, match=r"(?s)21.*not a whole number from 1 to 5"):
        raytrain.check(changed(job, data__train=str(bad)))


def test_it_learns_predicts_and_is_served(reader, result):
    assert result.metrics["dev"]["mae"] < 0.2
    expected = [{"rating": rating} for rating in RATING_OF_TOPIC.values()]
    assert raytrain.load(result.model).predict(TEXTS) == expected
    with running(reader.folder / "shelf", {"ratings": result.model}) as url:
        assert ask(url, "ratings", TEXTS[1]).json() == expected[1]


def test_a_stopped_run_resumes_to_the_same_bytes(job, result):
    again = changed(job, name="again")
    with pytest.raises(raytrain.Stopped):
        run(again, launcher=stopping_when(lambda status: status.step >= 7))
    assert run(again).metrics == result.metrics and weights(again) == weights(job)


def test_the_capabilities_take_effect(reader, job, result):
    pool = reader.write("pool.csv", "text\n" + "".join(f"{row['text']}\n" for row in corpora.classification(30, 5)))
    teaching = {"teacher": result.model, "unlabeled": str(pool), "gold": 0}
    student = changed(
        job, name="student", task="ratings:FullRatings", model=str(reader.models["albert"]), distill=teaching
    )
    taught = run(student)
    assert taught.metrics["dev"]["mae"] < 0.2
    assert {gold for gold, _, _ in taught.confusions["dev"]} == {"1", "3", "5"}
    with running(reader.folder / "shelf", {"full": taught.model}) as url:
        assert ask(url, "full", TEXTS).json() == [1, 3, 5]
        assert ask(url, "full", TEXTS[1], parameters={"as_stars": True}).json() == "***"


def test_the_subclass_changes_what_is_learnt(reader, job):
    plain = reader.job("classification", (16,), name="plain", train__steps=2, train__exact=True)
    smoothed = changed(plain, name="smoothed", task="smoothed:Smoothed")
    run(plain)
    run(smoothed)
    assert weights(smoothed) != weights(plain)


def test_the_tables_name_real_members_and_every_public_capability():
    supported, _, rest = PAGE.partition("## Supported members")[2].partition("## Capabilities")
    listed = {
        name for cell in re.findall(r"^\| (`.*?) \|", supported, re.MULTILINE) for name in re.findall(r"\w+", cell)
    }
    assert listed <= {*dir(raytrain.Task), *raytrain.Task.__annotations__} and len(listed) > 18
    rows = dict(re.findall(r"^\| [^|]+ \| `(\w+)` \| (.*) \|$", rest, re.MULTILINE))
    public = {name: getattr(raytrain, name) for name in raytrain.__all__}
    tasks = {name for name, each in public.items() if inspect.isclass(each) and issubclass(each, raytrain.Task)}
    assert rows.keys() == tasks - {"Task"}
    for name, methods in rows.items():
        abstract = public[name].__abstractmethods__ - raytrain.Task.__abstractmethods__
        assert abstract <= set(re.findall(r"`(\w+)`", methods))
