"""Scores see words in any script, and English scores as published."""

import unicodedata

import pytest
import sacrebleu
from rouge_score.rouge_scorer import RougeScorer

import raytrain
from raytrain.data.records import Record
from raytrain.data.sentences import sentence_spans
from raytrain.metrics import text as text_metrics
from raytrain.tasks.core.generation import Generated
from raytrain.tasks.extractive_summarization import oracle
from tests.rigs.project import Recorder, run


@pytest.mark.parametrize(
    ("given", "reference", "rouge1"),
    [
        ("Врач назначил лечение.", "врач отменил лечение", 2 / 3),
        ("法院驳回上诉。", "法院支持上诉", 4 / 6),
        ("ไม่ดี", "ดีมาก", 2 * 1 / (3 + 4)),
        ("बैंक ने दर घटाई।", "बैंक ने दर बढ़ाई।", 3 / 4),
        ("là où", "lè oú", 0),
        (unicodedata.normalize("NFD", "Décision rejetée"), "décision rejetée", 1),
    ],
)
def test_rouge(given, reference, rouge1):
    assert text_metrics.rouge(given, [reference])[0] == pytest.approx(rouge1)
    assert text_metrics.rouge(reference, [reference]) == [1, 1, 1, 1]


def test_english_scores_are_those_of_the_libraries():
    given = "The banks\u2019 earnings_per_share rose 3.5% \u2014 to $1,200\u2122 per m\u00b2; running COVID-19 trials."
    reference = "The bank's earning per share rose 3.5% to $1,200 as it runs \u201cCOVID-19\u201d trials."
    expected = RougeScorer(list(text_metrics.ROUGE), use_stemmer=True).score(reference, given)
    assert text_metrics.rouge(given, [reference]) == [expected[name].fmeasure for name in text_metrics.ROUGE]
    counts = text_metrics.bleu_counts(given, [reference], None, lowercase=False)
    assert text_metrics.corpus_bleu([counts]) == pytest.approx(sacrebleu.corpus_bleu([given], [[reference]]).score)
    assert text_metrics.answer_match("1990\u20132000", ["19902000"]) == (0, 0)


def test_bleu_and_exact_match_of_a_task(make_task):
    def scores(given, reference, rules=2, **options):
        task = make_task("seq2seq", "t5", **options)
        task = type(task)(task.tokenizer, task.options, data_rules=rules)
        (item,) = task.encode([Record("a", answer=[reference])])
        return task.score([task.judge(item, [Generated(given, 1, True, (1.0, 1))])]).metrics

    given, reference = "法院今天驳回了上诉。", "法院昨天驳回了上诉。"
    expected = sacrebleu.corpus_bleu([given], [[reference]], tokenize="zh").score
    assert scores(given, reference)["bleu"] == pytest.approx(expected) and expected > 50
    assert scores(given, reference, bleu_tokenizer="13a")["bleu"] == 0
    assert [scores(given, reference, rules=1)[name] for name in ("bleu", "rouge1")] == [0, 0]
    assert [scores("\u00e9", "e\u0301", rules)["exact_match"] for rules in (1, 2)] == [0, 1]


def test_answers_to_questions():
    assert text_metrics.answer_match("北京。", ["北京"]) == text_metrics.answer_match("«Москва»", ["Москва"]) == (1, 1)
    assert text_metrics.answer_match("北京大学", ["北京"]) == (0, pytest.approx(2 / 3))
    assert text_metrics.answer_match("北京大学", ["北京"], rules=1) == (0, 0)


@pytest.mark.parametrize(
    ("sentences", "summary"),
    [
        (["天气很好。", "法院驳回了上诉。"], "上诉被驳回"),
        (["मौसम अच्छा था।", "बैंक ने दर घटाई।"], "दर घटाई"),
        (["날씨가 좋았다.", "은행이 금리를 내렸다."], "금리를 내렸다"),
    ],
)
def test_sentences_and_the_oracle(sentences, summary):
    text = " ".join(sentences)
    assert [text[start:end] for start, end in sentence_spans(text)] == sentences
    assert oracle(sentences, [summary], 1) == [1]


@pytest.mark.parametrize(("rules", "rouge"), [(1, 0), (2, 1)])
def test_a_run_of_the_first_rules_keeps_its_rouge_with_a_warning(project, rules, rouge):
    rows, callback = [{"text": "Банк дал кредит.", "target": "Банк дал кредит."}], Recorder()
    result = run(project.job("extractive_summarization", [rows, rows], train__steps=1, data__rules=rules), callback)
    evaluation = raytrain.load(result.model).evaluate(project.folder / "dev.jsonl")
    assert result.metrics["dev"]["rouge1"] == evaluation.metrics["rouge1"] == rouge
    for warnings in (callback.warnings, evaluation.warnings):
        assert any(text_metrics.UNSEEN in each for each in warnings) == (rules == 1)
