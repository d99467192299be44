"""A user's `logits` and `row_losses` take effect in every task, or `check` says that they do not."""

import dataclasses

import numpy as np
import pytest
import torch

from raytrain.inference.batching import outputs_for
from raytrain.pipeline.plan import make_plan, materialize
from raytrain.tasks import task_class
from raytrain.tasks.core.generation import Generated
from raytrain.tasks.core.hooks import unused_hooks
from raytrain.tasks.core.loading import build_model
from tests.rigs import corpora
from tests.rigs.project import examples_in

WITH_LOGITS = [
    name for name in corpora.BY_TASK if name not in ("retrieval", "spans", "linking", "link_prediction", "kepler")
]


def subclassed(task, **methods):
    cls = type("Own", (type(task),), methods | {"__module__": __name__})
    return cls(**{each.name: getattr(task, each.name) for each in dataclasses.fields(task)})


def ready(project, name):
    plan = make_plan(project.job(name, (8, 2)))
    run_spec, task = materialize(plan)[0], plan.model_spec.task
    return task, build_model(plan.job, task, run_spec.model.fetch()).eval(), run_spec.data.open()["dev"].chunk(0)


@pytest.mark.parametrize("name", WITH_LOGITS)
def test_both_hooks_change_the_loss_and_logits_change_what_is_predicted(project, name):
    (task, model, items), widths = ready(project, name), []
    plain = type(task)

    def sharper(self, model, batch):
        widths.append((logits := plain.logits(self, model, batch)).numel())
        return 50 * logits

    def loss_of(each):
        torch.manual_seed(0)
        examples = examples_in(task, items)
        return each.loss(model, each.collate(examples, np.random.default_rng(0))).item()

    same = subclassed(task, row_losses=lambda *given: plain.row_losses(*given))
    doubled = subclassed(task, row_losses=lambda *given: 2 * plain.row_losses(*given))
    assert loss_of(same) == pytest.approx(loss_of(task), rel=1e-4)
    if name == "preference":  # its loss is of the difference between two replies' rows, which may have either sign
        assert loss_of(doubled) != pytest.approx(loss_of(task), rel=0.02)
    else:
        assert loss_of(doubled) > 1.02 * loss_of(task)
    assert loss_of(subclassed(task, logits=sharper)) != pytest.approx(loss_of(task), rel=1e-4)
    assert min(widths) > 1, "it is handed logits, and not a loss"

    before, after = (outputs_for(each, model, items, 4)[0][0] for each in (task, subclassed(task, logits=sharper)))
    if isinstance(after, Generated):
        assert after.loss != before.loss
    else:
        assert np.shape(after) == np.shape(before) and not np.allclose(after, before)


def test_logits_that_read_the_gold_answer_count_in_training_alone(project):
    task, model, items = ready(project, "classification")

    def with_a_margin(self, model, batch):
        logits = type(task).logits(self, model, batch)
        return logits - torch.nn.functional.one_hot(batch.answers["labels"], logits.shape[1])

    found = (outputs_for(each, model, items, 4) for each in (task, subclassed(task, logits=with_a_margin)))
    assert np.array_equal(*found)


def test_under_the_first_rules_predictions_stay_and_there_is_a_warning(project):
    task, model, items = ready(project, "classification")
    old = dataclasses.replace(subclassed(task, logits=lambda *given: -type(task).logits(*given)), data_rules=1)
    assert np.array_equal(outputs_for(old, model, items, 4), outputs_for(task, model, items, 4))
    assert "does not change predictions" in unused_hooks(old, distilling=False)[0]


def test_a_hook_that_cannot_take_effect_is_named(make_task):
    retrieval = subclassed(make_task("retrieval"), row_losses=lambda *_: None)
    student = subclassed(make_task("classification"), loss=task_class("classification").loss)
    assert "Own.row_losses is never called" in unused_hooks(retrieval, distilling=False)[0]
    assert "Own.loss is never called" in unused_hooks(student, distilling=True)[0]
    assert not unused_hooks(student, distilling=False)
