"""Each task's scores for made-up model outputs, against scikit-learn, SciPy and seqeval."""

import numpy as np
import pytest
import seqeval.metrics
from scipy import special, stats
from sklearn import metrics

from raytrain.data.records import Record

pytestmark = pytest.mark.parametrize("seed", range(5))
LABELS = ["a", "b", "c", "d"]


def score(task, records, outputs):
    return task.score([task.judge(item, [output]) for item, output in zip(task.encode(records), outputs, strict=True)])


def test_classification(make_task, seed):
    rng = np.random.default_rng(seed)
    gold, logits = rng.choice(LABELS[:3], 15).tolist(), rng.normal(size=(15, 4))
    predicted = [LABELS[n] for n in logits.argmax(axis=1)]
    scores = score(make_task("classification", labels=LABELS), [Record("t", answer=g) for g in gold], logits)
    assert scores.metrics == pytest.approx(
        {
            "accuracy": metrics.accuracy_score(gold, predicted),
            "macro_f1": metrics.f1_score(gold, predicted, average="macro"),
            "matthews": metrics.matthews_corrcoef(gold, predicted),
            "loss": metrics.log_loss(gold, special.softmax(logits, axis=1), labels=LABELS),
        }
    )
    expected = metrics.precision_recall_fscore_support(gold, predicted, zero_division=0)
    assert pytest.approx(np.array(expected)) == np.array([list(row.values()) for row in scores.per_label.values()]).T


def test_multi_label(make_task, seed):
    rng = np.random.default_rng(seed)
    gold, logits = rng.random((20, 4)) < 0.4, rng.normal(size=(20, 4))
    records = [Record("t", answer=np.array(LABELS)[row].tolist()) for row in gold]
    assert score(make_task("multi_label", labels=LABELS), records, logits).metrics == pytest.approx(
        {
            "micro_f1": metrics.f1_score(gold, logits > 0, average="micro"),
            "macro_f1": metrics.f1_score(gold, logits > 0, average="macro"),
            "accuracy": metrics.accuracy_score(gold, logits > 0),
            "loss": metrics.log_loss(gold.ravel(), special.expit(logits.ravel())),
        }
    )


def test_regression(make_task, seed):
    rng = np.random.default_rng(seed)
    gold, predicted = rng.integers(5, size=20).astype(float), rng.normal(size=20)
    found = score(make_task("regression"), [Record("t", answer=g) for g in gold], predicted[:, None]).metrics
    assert [found[name] for name in ("pearson", "spearman", "mse", "mae")] == pytest.approx(
        [
            stats.pearsonr(gold, predicted).statistic,
            stats.spearmanr(gold, predicted).statistic,
            metrics.mean_squared_error(gold, predicted),
            metrics.mean_absolute_error(gold, predicted),
        ]
    )


def test_entities(make_task, seed):
    rng, task = np.random.default_rng(seed), make_task("ner", labels=["LOC", "PER"])
    gold = [rng.choice(task.tags, 8).tolist() for _ in range(12)]
    predicted = [[tag if rng.random() < 0.7 else str(rng.choice(task.tags)) for tag in tags] for tags in gold]
    records = [task.parse({"text": ["the"] * 8, "answer": tags}, labelled=True) for tags in gold]
    logits = [np.eye(5)[[0, *map(task.tags.index, tags), 0]] for tags in predicted]
    found = score(task, records, logits).metrics
    assert [found[name] for name in ("f1", "precision", "recall", "macro_f1")] == pytest.approx(
        [
            seqeval.metrics.f1_score(gold, predicted),
            seqeval.metrics.precision_score(gold, predicted),
            seqeval.metrics.recall_score(gold, predicted),
            seqeval.metrics.f1_score(gold, predicted, average="macro"),
        ]
    )
