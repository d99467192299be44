import numpy as np
import pytest
import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss
from sklearn.metrics import ndcg_score

import raytrain
from raytrain.metrics.ranking import rank_scores
from tests.rigs import corpora
from tests.rigs.project import lines, run
from tests.rigs.threads import ThreadCluster

NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
PAIRS = list({row["query"]: row for row in corpora.retrieval(40, seed=4)}.values())[:12]


def first_step(project, rows, workers=1, micro_batch=2):
    train = {"steps": 1, "batch_size": len(rows), "micro_batch": micro_batch, "lr": 1e-30}
    job = project.job("retrieval", [rows], train=train, config=NO_DROPOUT, cluster__workers=workers)
    return run(job, launcher=ThreadCluster(workers)).model, lines(job)[0]


@pytest.mark.parametrize(
    ("workers", "micro_batch", "hard"), [(1, 12, False), (1, 1, True), (3, 2, False), (2, 5, True)]
)
def test_negatives_come_from_the_whole_batch(project, workers, micro_batch, hard):
    rows = [row | ({"negative": f"{row['query']} oslo"} if hard else {}) for row in PAIRS]
    folder, step = first_step(project, rows, workers, micro_batch)
    model = SentenceTransformer(folder, device="cpu")
    loss = MultipleNegativesRankingLoss(model)([model.preprocess([row[key] for row in rows]) for key in rows[0]], None)
    loss.backward()
    norm = torch.nn.utils.get_total_norm([each.grad for each in model.parameters() if each.grad is not None])
    assert [step["loss"], step["grad_norm"]] == pytest.approx([loss.item(), norm.item()], rel=1e-4)


def test_a_passage_that_is_right_for_a_query_is_never_its_negative(project):
    rows = [{"query": row["query"], "positive": ["loan", "bank"]} for row in PAIRS[:3]]
    assert first_step(project, rows)[1]["loss"] == 0


def test_a_query_may_have_a_row_for_each_of_its_passages(project):
    rows = [{"query": "loan", "positive": row["positive"]} for row in PAIRS[:3]]
    folder, step = first_step(project, rows)
    found = raytrain.load(folder).evaluate(project.folder / "train.jsonl").metrics
    assert (step["loss"], found["mrr"], found["ndcg_10"]) == (0, 1, 1)


@pytest.mark.parametrize("pooling", ["mean", "cls"])
def test_sentence_transformers_and_raytrain_open_each_others_models(project, pooling):
    ours = run(project.job("retrieval", options={"pooling": pooling}, train__steps=2)).model
    theirs, texts = SentenceTransformer(ours, device="cpu"), ["loan", "the old case " * 40]
    theirs.save(str(project.folder / "theirs"), create_model_card=False)
    for folder in (ours, project.folder / "theirs"):
        found = [each["embedding"] for each in raytrain.load(folder).predict(texts)]
        assert np.abs(found - theirs.encode(texts)).max() < 1e-5


@pytest.mark.parametrize("seed", range(5))
def test_ranking_scores(seed):
    rng = np.random.default_rng(seed)
    gains = rng.integers(1, 5, 150) * (rng.random(150) < 0.15)
    ranks = np.flatnonzero(gains) + 1
    recalls = [np.count_nonzero(gains[:depth]) / len(ranks) for depth in (1, 10, 100)]
    expected = [ndcg_score([gains], [-np.arange(150)], k=10), 1 / ranks[0], *recalls]
    assert rank_scores(ranks[::-1], gains[gains > 0][::-1]) == pytest.approx(expected)


def test_a_query_is_ranked_against_the_whole_collection(project):
    passages = [*(row["positive"] for row in PAIRS), *(row["text"] for row in corpora.classification(30))]
    project.write("corpus.jsonl", [{"_id": f"d{n}", "title": "", "text": text} for n, text in enumerate(passages)])
    project.write("queries.jsonl", [{"_id": n, "text": row["query"]} for n, row in enumerate(PAIRS)])
    gains = np.eye(12, 42) * 2 + np.eye(12, 42, 20)
    judged = "".join(f"{query}\td{passage}\t{gains[query, passage]:g}\n" for query, passage in np.argwhere(gains))
    project.write("qrels.tsv", f"query-id\tcorpus-id\tscore\n{judged}")
    collection = {"corpus": "corpus.jsonl", "queries": "queries.jsonl"}
    keys = {"data__train": "qrels.tsv", "data__test": "qrels.tsv", "data__collection": collection}
    result = run(project.job("retrieval", (), **keys))
    model = SentenceTransformer(result.model, device="cpu")
    cosines = model.encode([row["query"] for row in PAIRS]) @ model.encode(passages).T
    assert result.metrics["test"]["ndcg_10"] == pytest.approx(ndcg_score(gains, cosines, k=10))
    files = {f"data.collection.{key}": str(project.folder / name) for key, name in collection.items()}
    again = raytrain.load(result.model).evaluate(project.folder / "qrels.tsv", files)
    assert (again.examples, again.metrics) == (12, pytest.approx(result.metrics["test"]))
