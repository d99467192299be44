"""Each task's summed loss, against the mean that transformers or torch computes."""

import numpy as np
import pytest
import torch
import transformers
from sklearn.utils.class_weight import compute_class_weight

from raytrain.data.records import Record
from tests.rigs import corpora

TEXTS = [row["text"] for row in corpora.language(6)]


def load(task, folder):
    return getattr(transformers, task.head).from_pretrained(folder, **task.head_config()).eval()


def collate(task, records):
    examples = [example for item in task.encode(records) for example in item.examples]
    return task.collate(examples, np.random.default_rng(0))


def mean_loss(task, model, batch):
    return task.loss(model, batch).item() / batch.targets


@pytest.mark.parametrize("name", ["classification", "multi_label", "regression", "ner"])
def test_labelled_tasks(make_task, models, name):
    task = make_task(name, labels=corpora.NAMES if name == "ner" else list(corpora.TOPICS))
    task = task.with_labels(dict.fromkeys(task.labels, 1))
    cells = [dict(zip(("text", "answer"), row.values(), strict=True)) for row in corpora.BY_TASK[name](6)]
    cells = [row | {"answer": str(row["answer"])} if name == "regression" else row for row in cells]
    model, batch = load(task, models["bert"]), collate(task, [task.parse(row, labelled=True) for row in cells])
    expected = model(**batch.inputs, labels=batch.answers["labels"]).loss.item()
    assert mean_loss(task, model, batch) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("weights", ["balanced", {"b": 3.0}])
def test_class_weights(make_task, models, weights):
    gold = list("aaaabc")
    task = make_task("classification", labels={"a": 4, "b": 1, "c": 1}, class_weights=weights)
    model = load(task, models["bert"])
    batch = collate(task, [Record(text, answer=label) for text, label in zip(TEXTS, gold, strict=True)])
    reference = torch.tensor(compute_class_weight(weights, classes=np.array(list("abc")), y=gold), dtype=torch.float32)
    expected = torch.nn.functional.cross_entropy(model(**batch.inputs).logits, batch.answers["labels"], reference)
    assert mean_loss(task, model, batch) == pytest.approx(expected.item(), rel=1e-5)


@pytest.mark.parametrize("kind", ["bert", "roberta", "albert", "distilbert"])
def test_projecting_only_masked_positions_changes_nothing(make_task, models, kind):
    task = make_task("mlm", kind)
    model, batch = load(task, models[kind]), collate(task, list(map(Record, TEXTS)))
    labels = torch.full_like(batch.inputs["input_ids"], -100)
    labels.view(-1)[batch.answers["positions"]] = batch.answers["labels"]
    expected = model(**batch.inputs, labels=labels).loss.item()
    assert mean_loss(task, model, batch) == pytest.approx(expected, rel=1e-5)


def test_causal(make_task, models):
    task = make_task("clm", "gpt2")
    model, batch = load(task, models["gpt2"]), collate(task, list(map(Record, TEXTS)))
    labels = batch.inputs["input_ids"].masked_fill(batch.inputs["attention_mask"] == 0, -100)
    assert mean_loss(task, model, batch) == pytest.approx(model(**batch.inputs, labels=labels).loss.item(), rel=1e-5)


@pytest.mark.parametrize("lengths", [(3, 40), (40, 3), (40, 30), (20, 20)])
def test_a_pair_is_cut_as_transformers_cuts_it(make_task, lengths):
    task, texts = make_task("regression"), ("the " * lengths[0], "case " * lengths[1])
    [item] = task.encode([Record(*texts)])
    expected = task.tokenizer.pretrained(*texts, truncation=True, max_length=32)["input_ids"]
    assert item.truncated and item.examples[0]["input_ids"].tolist() == expected
