"""Search by keywords, by vectors and by both, with filters and a cross-encoder."""

import math
from collections import Counter

import numpy as np
import pytest

import raytrain
from raytrain import InputError
from raytrain.data.keywords import Keywords
from tests.rigs.endpoints import ask, running
from tests.rigs.project import run

ROWS = [
    {"text": "loan bank profit in case 1:19-cv-0042", "year": "2019", "desk": "Finance"},
    {"text": "loans and more loans in case 1:42-cv-0019", "year": "2020.0", "desk": "Finance"},
    {"text": "fever cough dose of the clinic", "year": "2020", "desk": "Health"},
    {"text": "court judge tort appeal and a loan", "year": "2021", "desk": ""},
]
TEXTS = [row["text"] for row in ROWS]


@pytest.fixture
def index(project, trained):
    def index(name="index", reader=None, rows=ROWS, **settings):
        file = project.write("papers.jsonl", rows)
        made = raytrain.index(
            file, trained("retrieval"), reader, project.folder / name, keep=["year", "desk"], **settings
        )
        return made.folder

    return index


def search(folder, query, **options):
    model = raytrain.load(folder, overrides={f"options.{key}": value for key, value in options.items()})
    return {TEXTS.index(each["passage"]): each["score"] for each in model.predict([query])[0]["passages"]}


def test_bm25_and_rank_fusion_against_their_formulas(index):
    folder, bags = index(), [Counter(Keywords("english").terms(text)) for text in TEXTS]
    mean, expected = np.mean([bag.total() for bag in bags]), {}
    for number, bag in enumerate(bags):
        if count := bag["loan"]:
            expected[number] = math.log(1 + 1.5 / 3.5) * count / (count + 1.5 * (0.25 + 0.75 * bag.total() / mean))
    keywords, dense = (search(folder, "The LOANS", ranking=each) for each in ("keywords", "dense"))
    assert keywords == pytest.approx(expected)
    ranks = [[1 / (61 + list(each).index(n)) for each in (keywords, dense) if n in each] for n in range(4)]
    assert search(folder, "The LOANS") == pytest.approx(dict(enumerate(map(sum, ranks))))
    assert next(iter(search(folder, "1:42-CV-0019", ranking="keywords"))) == 1
    assert search(folder, "the", ranking="keywords") == {} != search(folder, "the")


def test_filters_and_the_endpoint(project, index):
    folder = index()
    assert set(search(folder, "loan", filter={"YEAR": 2020})) == {1, 2}
    with running(project.folder / "shelf", {"it": folder}) as url:
        wanted = {"query": "loan", "filter": {"year": [2020, 2021], "desk": "finance"}}
        (found,) = ask(url, "it", wanted).json()
        assert len(ask(url, "it", "loan", parameters={"top_k": 2}).json()) == 2
        refused = ask(url, "it", {"query": "loan", "filter": {"secret": 1}})
    assert (found["passage"], found["columns"]) == (TEXTS[1], {"year": "2020.0", "desk": "Finance"})
    assert refused.status_code == 422 and "year, desk" in refused.text and "secret" not in refused.text


def test_a_reader_reads_only_what_passes_the_filter(index, trained):
    rows = [ROWS[0] | {"text": "the old case of bruno"}, ROWS[2] | {"text": "the old case of alice"}]
    model = raytrain.load(index(reader=trained("question_answering"), rows=rows))
    found = model.predict([{"question": "the first", "filter": {"year": year}} for year in (2019, 2020, 1999)])
    assert [(each["answer"], each.get("columns", {}).get("year")) for each in found] == [
        ("bruno", "2019"),
        ("alice", "2020"),
        ("", None),
    ]


def test_a_cross_encoder_puts_the_first_passages_in_its_order(project, index, trained):
    pairs = [{"query": "loan", "text": text, "target": -number} for number, text in enumerate(TEXTS)]
    reranker = run(project.job("regression", [pairs], data__text="query", data__text_pair="text", train__steps=2)).model
    scores = [each["value"] for each in raytrain.load(reranker).predict([("loan", text) for text in TEXTS])]
    plain, folder = list(search(index("plain"), "loan")), index(reranker=reranker)
    found = search(folder, "loan", rerank=3)
    assert list(found) == [*sorted(plain[:3], key=lambda number: -scores[number]), plain[3]]
    assert list(found.values())[:3] == pytest.approx(
        sorted((scores[each] for each in plain[:3]), reverse=True), abs=1e-5
    )
    with pytest.raises(InputError, match="not trained on pairs"):
        index("other", reranker=trained("regression"))


def test_dense_search_is_scored_as_its_retriever_is_and_a_long_document_counts_once(project, index, trained):
    pairs = project.write(
        "pairs.jsonl", [{"query": query, "positive": text} for query, text in zip("abcd", TEXTS, strict=True)]
    )
    dense = raytrain.load(index(), overrides={"options.ranking": "dense"})
    assert dense.evaluate(pairs).metrics == pytest.approx(raytrain.load(trained("retrieval")).evaluate(pairs).metrics)
    long = raytrain.load(
        index("long", rows=[*ROWS, ROWS[0] | {"text": "cough " * 400}]), overrides={"options.ranking": "keywords"}
    )
    found = long.evaluate(project.write("b.jsonl", [{"query": "cough", "positive": [TEXTS[2], "unheard of"]}]))
    assert (found.metrics["mrr"], found.metrics["recall_100"]) == (
        0.5,
        0.5,
    ) and "no document of the index" in found.warnings[0]


def test_refusals_leave_nothing(project, index):
    for overrides, message in [
        ({"options.filter": {"court": 1}}, "only the columns"),
        ({"options.language": "x"}, "no stemmer"),
    ]:
        with pytest.raises(InputError, match=message):
            index(overrides=overrides)
        assert not (project.folder / "index").exists()
    by_cls = index("cls", overrides={"options.pooling": "cls", "options.ranking": "dense"})
    assert search(by_cls, TEXTS[2])[2] == pytest.approx(1)
    with pytest.raises(InputError, match="pooling cannot be changed"):
        search(by_cls, "loan", pooling="mean")
    with pytest.raises(InputError, match="fixed when an index is made"):
        raytrain.load(index(), overrides={"options.language": "german"})
