"""A task that was written against the first release does all that it did then, with no capability class."""

import sys

import pytest

import raytrain
from raytrain import InputError
from raytrain.tasks.ner import EntityRecognition
from tests.rigs import corpora
from tests.rigs.endpoints import ask, running
from tests.rigs.project import Project, changed, run, weights

TOPICS = "tests.tasks.release_style:Topics"
TEXTS = ["the loan of the bank", "a fever and a cough", "court appeal"]
EXPECTED = [{"topic": "finance"}, {"topic": "health"}, {"topic": "law"}]


def job_for(project, task, **keys):
    job = project.job("classification", (240, 24), train={"steps": 40, "batch_size": 24, "lr": 1e-2, "exact": True})
    return changed(job, task=task, options={"smoothing": 0.1}, **keys)


def export_job(project, name, model):
    job = project.job("classification", (24, 24), name=name, export={"model": model, "max_drop": 1})
    return changed(job, task=TOPICS)


@pytest.fixture(scope="module")
def topics(tmp_path_factory, models):
    return run(job_for(Project(tmp_path_factory.mktemp("topics"), models), TOPICS))


def test_it_learns_predicts_and_is_served(project, topics):
    assert topics.metrics["dev"]["errors"] < 0.1
    model = raytrain.load(topics.model)
    assert model.predict(TEXTS) == EXPECTED
    assert model.evaluate(project.write("dev.jsonl", corpora.classification(24, 1))).metrics == topics.metrics["dev"]
    with running(project.folder / "shelf", {"it": topics.model}) as url:
        assert ask(url, "it", TEXTS).json() == EXPECTED
        assert ask(url, "it", TEXTS[0]).json() == EXPECTED[0]
        assert ask(url, "it", TEXTS, parameters={"top_k": 1}).status_code == 422


@pytest.mark.parametrize("method", ["regmean", "fisher"])
def test_it_is_merged(project, topics, method):
    other_job = job_for(project, TOPICS, model=topics.model, train__steps=2, train__lr=1e-4)
    merge = {"models": [topics.model, run(other_job).model], "method": method, "examples": 48}
    merged = run(changed({"name": "merged", "storage": other_job.storage, "merge": merge}))
    assert raytrain.load(merged.model).predict(TEXTS) == EXPECTED


def test_it_is_exported_unless_it_has_its_own_infer(project, topics):
    exported = run(export_job(project, "exported", topics.model))
    assert raytrain.load(exported.model).predict(TEXTS) == EXPECTED
    own = run(job_for(project, f"{TOPICS}WithInfer", train__steps=1))
    with pytest.raises(InputError, match="cannot be exported"):
        run(export_job(project, "refused", own.model))


def test_it_is_distilled_if_it_defines_logits_and_row_losses(project, topics):
    teaching = {"teacher": topics.model, "gold": 0}
    student = run(job_for(project, f"{TOPICS}WithLogits", distill=teaching))
    assert raytrain.load(student.model).predict(TEXTS) == EXPECTED
    with pytest.raises(InputError, match="has no `logits`"):
        run(job_for(project, TOPICS, name="refused", distill=teaching))


class OwnEntityOptions(raytrain.Section):
    overlap: float = 0.25


class TaggerWithOwnOptions(EntityRecognition):
    """It replaces the options of the first release, and has an attribute whose name raytrain might have wanted."""

    Options = OwnEntityOptions
    rules = ("upper case",)

    def decode(self, item, outputs):
        return super().decode(item, outputs) | {"rule": self.rules[0]}


def test_a_subclass_with_options_and_attributes_of_its_own_gives_the_built_in_model(project, monkeypatch):
    monkeypatch.setitem(sys.modules, "own_tagger", sys.modules[__name__])
    plain = project.job("ner", train__steps=2, train__exact=True)
    own = changed(plain, name="own", task="own_tagger:TaggerWithOwnOptions")
    run(plain)
    model = raytrain.load(run(own).model)
    assert weights(own) == weights(plain)
    assert model.predict(["Alice went to Oslo."])[0]["rule"] == "upper case"
