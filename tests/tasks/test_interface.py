"""The shape of `Task` and its capabilities."""

import inspect
import json
import typing

import pytest

from raytrain.config.job import Distill
from raytrain.errors import InputError
from raytrain.inference.batching import outcomes_for
from raytrain.tasks import BUILT_IN, task_class
from raytrain.tasks.core import capabilities
from raytrain.tasks.core.distillation import distillation_for
from raytrain.tasks.core.hooks import unused_hooks
from raytrain.tasks.core.task import Task
from tests.tasks.test_hooks import ready, subclassed


def test_the_core_stays_small():
    members = {name for name in (*dir(Task), *Task.__annotations__) if not name.startswith("_")}
    assert len(members) <= 32, "a member that only some tasks need belongs in a capability"


@pytest.mark.parametrize("name", BUILT_IN)
def test_options_are_annotated_with_the_tasks_own_class(name):
    cls = task_class(name)
    assert not inspect.isabstract(cls)
    annotated = typing.get_type_hints(cls)["options"]
    assert annotated is cls.Options or (name == "ner" and issubclass(cls.Options, annotated))


@pytest.mark.parametrize("name", ["classification", "domain_ner", "question_answering", "relations", "retrieval"])
def test_outcomes_are_plain_json_values(project, name):
    task, model, items = ready(project, name)
    outcomes = outcomes_for(task, model, items, 4)
    assert all(type(outcome) is list for outcome in outcomes), "a subclass may add to one with +"
    stored = json.loads(json.dumps(outcomes))
    assert task.score(capabilities.settle(task, stored)) == task.score(capabilities.settle(task, outcomes))


def test_mass_reads_a_corpus_only_without_languages(make_task):
    assert capabilities.trains_on_a_corpus(make_task("mass"))
    assert not capabilities.trains_on_a_corpus(make_task("mass", languages=["en", "de"]))
    assert not capabilities.trains_on_a_corpus(make_task("classification"))


def test_a_method_of_a_capability_that_was_not_subclassed_is_named(make_task):
    (warning,) = unused_hooks(subclassed(make_task("multiple_choice"), reply=lambda *_: 0), distilling=False)
    assert "Own.reply" in warning and "raytrain.CustomReplies" in warning
    assert not unused_hooks(subclassed(make_task("classification"), reply=lambda *_: 0), distilling=False)
    (warning,) = unused_hooks(subclassed(make_task("ner"), uses_pooler=False), distilling=False)
    assert "TaskProperties" in warning


@pytest.mark.parametrize(
    ("name", "options", "settings", "reason"),
    [
        ("back_translation", {}, {}, "back_translation task cannot be distilled"),
        ("electra", {}, {}, "electra task cannot be distilled"),
        ("relations", {}, {}, "relations task cannot be distilled"),
        ("sentscore", {}, {}, "can teach, but not be taught"),
        ("mlm_nsp", {}, {}, "Only the masked tokens"),
        ("spans", {}, {}, "has no `logits`"),
        ("multiple_choice", {}, {}, "has no `logits`"),
        ("extractive_summarization", {}, {}, "has no `logits`"),
        ("question_answering", {"empty_windows": 1}, {}, "learns from every window"),
        ("retrieval", {}, {"hidden": 1}, "distill.hidden cannot"),
        ("summarization", {}, {"hidden": 1}, "distill.hidden cannot"),
        ("permutation", {}, {"hidden": 1}, "distill.hidden cannot"),
    ],
)
def test_a_task_that_cannot_be_such_a_student_says_why(make_task, name, options, settings, reason):
    with pytest.raises(InputError, match=reason):
        distillation_for(make_task(name, **options), Distill(teacher="any", **settings)).check(name)
