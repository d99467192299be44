"""The student's loss, against the textbook formulas."""

import numpy as np
import pytest
import torch
from scipy.special import expit, logsumexp, rel_entr, softmax

from raytrain.config.job import Distill
from raytrain.data.records import Record
from raytrain.inference.saved_model import SavedModel
from raytrain.tasks.core.distillation import Distillation, hidden_distances, in_students_order

TEXTS = ["the loan", "a court case of the year"]


def loss_and_logits(folder, answer, soft, has_gold=(1, 0), **settings):
    trained = SavedModel.find(folder)
    task, model = trained.task, trained.torch_module("cpu")
    examples = [item.examples[0] for item in task.encode([Record(text, answer=answer) for text in TEXTS])]
    rows = zip(examples, np.float32(soft), has_gold, strict=True)
    objective = Distillation(task, Distill(teacher="any", **settings))
    batch = objective.collate([each | {"soft": row, "gold": np.array([flag])} for each, row, flag in rows], None)
    with torch.no_grad():
        return float(objective.loss(model, batch)), model(**batch.inputs).logits.numpy()


def test_soft_labels_at_a_temperature_with_gold_only_where_there_is_some(trained):
    teacher = np.array([[2.0, 0, -1], [0, 1, 3]])
    loss, logits = loss_and_logits(trained("classification"), "health", teacher, temperature=3, gold=0.4)
    soft = 9 * rel_entr(softmax(teacher / 3, axis=1), softmax(logits / 3, axis=1)).sum(axis=1)
    assert loss == pytest.approx(0.6 * soft[0] - 0.4 * np.log(softmax(logits[0])[1]) + soft[1], rel=1e-4)


def test_squared_error(trained):
    loss, logits = loss_and_logits(trained("classification"), "law", np.ones((2, 3)), loss="mse", has_gold=(0, 0))
    assert loss == pytest.approx(np.square(logits - 1).mean(axis=1).sum(), rel=1e-4)


def test_each_of_several_labels_is_its_own_choice(trained):
    teacher = np.array([[2.0, 0, -1], [0, 1, 3]])
    loss, logits = loss_and_logits(trained("multi_label"), [], teacher, temperature=1, has_gold=(0, 0))
    expected = rel_entr(expit(teacher), expit(logits)) + rel_entr(expit(-teacher), expit(-logits))
    assert loss == pytest.approx(expected.mean(axis=1).sum(), rel=1e-4)


def test_outputs_are_reordered_dropped_and_pooled():
    logits = torch.tensor([[1.0, 2, 3, 4]])
    assert in_students_order(logits, torch.tensor([2, -1, 0, 1])).tolist() == [[3, 4, 1]]
    assert in_students_order(logits, torch.tensor([1, 0, 1, -1]))[0].tolist() == pytest.approx([2, logsumexp([1, 3])])


def test_hidden_states_match_whatever_their_width_and_padding():
    torch.manual_seed(0)
    states, mask = torch.randn(2, 5, 4), torch.tensor([[1] * 5, [1, 1, 1, 0, 0]])
    wider = 3 * states @ torch.linalg.qr(torch.randn(8, 4))[0].T
    wider[1, 3:] = torch.randn(2, 8)
    other = torch.randn(2, 5, 8)
    assert hidden_distances([states, states], [other, other, wider], mask).max() < 1e-10
    assert hidden_distances([states, states], [wider, wider, other], mask).min() > 0.01
