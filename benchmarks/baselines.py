"""A run's score on test, beside what plain methods get on the same records."""

import dataclasses
import statistics
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import typer
from rank_bm25 import BM25Okapi

from raytrain import Job
from raytrain.config.loading import job_from
from raytrain.data.io.collection import PASSAGE
from raytrain.data.io.reading import ReadReport, read_records
from raytrain.data.io.sources import find_sources
from raytrain.data.records import Record
from raytrain.data.sentences import sentence_spans
from raytrain.inference.batching import BATCH_SIZE, outcomes_for
from raytrain.inference.saved_model import SavedModel
from raytrain.metrics import text as text_metrics
from raytrain.metrics.ranking import rank_scores
from raytrain.pipeline.plan import make_plan
from raytrain.runs.result import read_result
from raytrain.storage import locate
from raytrain.tasks.core import capabilities

Figures = Iterator[tuple[str, dict[str, float]]]


@dataclasses.dataclass(frozen=True)
class Setting:
    job: Job
    test: list[Record]
    train: list[Record]
    """The training file's records that are not in test."""

    def untrained(self, shots: Iterable[Record] = (), **use: object) -> dict[str, float]:
        keys = {"task": self.job.task, "options": self.job.options, "data.max_length": self.job.data.max_length}
        model = SavedModel.find(self.job.model, keys | use)
        task = model.task.with_shots(list(shots)) if shots else model.task
        return task.score(
            capabilities.settle(task, outcomes_for(task, model.module(), task.encode(self.test), BATCH_SIZE))
        ).metrics


def sentences_of(text: str) -> list[str]:
    return [text[start:end] for start, end in sentence_spans(text)]


def labelling(setting: Setting) -> Figures:
    ((commonest, _),) = Counter(record.answer for record in setting.train).most_common(1)
    yield "majority", {"accuracy": statistics.fmean(record.answer == commonest for record in setting.test)}


def prompting(setting: Setting) -> Figures:
    yield from labelling(setting)
    yield "untrained, no shots", setting.untrained()
    shots = {record.answer: record for record in reversed(setting.train)}.values()
    yield "untrained, a shot for each label", setting.untrained(shots, **{"data.max_length": 512})


def tagging(setting: Setting) -> Figures:
    """The longest run of words that was an entity in the domain's train data gets its last type there."""
    known = {(each.pair, each.text[a:b]): kind for each in setting.train for a, b, kind in each.answer}
    counts: dict[str | None, np.ndarray] = {}
    for record in setting.test:
        found, free_from = set(), 0
        for start, _ in record.extra:
            ends = [end for _, end in record.extra if (record.pair, record.text[start:end]) in known]
            if start >= free_from and ends:
                found.add((start, free_from := ends[-1], known[record.pair, record.text[start:free_from]]))
        gold = {tuple(entity) for entity in record.answer}
        counts[record.pair] = counts.get(record.pair, 0) + np.array([2 * len(found & gold), len(found) + len(gold)])
    yield "dictionary", {"f1, the mean of the domains": statistics.fmean(a / b for a, b in counts.values())}


def answering(setting: Setting) -> Figures:
    def scores(answers: Iterable[str]) -> dict[str, float]:
        rows = [
            text_metrics.answer_match(a, each.answer["texts"]) for a, each in zip(answers, setting.test, strict=True)
        ]
        return dict(zip(("exact_match", "f1"), np.mean(rows, axis=0), strict=True))

    def best_sentence(record: Record) -> str:
        sentences = sentences_of(record.pair or "")
        index = BM25Okapi([text_metrics.answer_words(sentence) for sentence in sentences])
        return sentences[index.get_scores(text_metrics.answer_words(record.text)).argmax()]

    yield "never answering", scores("" for _ in setting.test)
    yield "BM25's best sentence", scores(map(best_sentence, setting.test))


def retrieving(setting: Setting) -> Figures:
    passages = list({record.text: None for record in setting.test if record.extra == PASSAGE})
    index, rows = BM25Okapi([text_metrics.answer_words(passage) for passage in passages]), []
    for record in (record for record in setting.test if record.extra != PASSAGE):
        ranks = (-index.get_scores(text_metrics.answer_words(record.text))).argsort().argsort() + 1
        texts, gains = zip(*record.answer, strict=True)
        rows.append(rank_scores(ranks[[passages.index(text) for text in texts]], np.array(gains)))
    yield "BM25", dict(zip(("ndcg_10", "mrr", "recall_1", "recall_10", "recall_100"), np.mean(rows, 0), strict=True))
    yield "untrained", setting.untrained()


def extracting(setting: Setting) -> Figures:
    count = setting.job.options.get("sentences", 3)
    leads = (each.text[: each.extra[:count][-1][1]] for each in setting.test)
    yield (
        f"lead-{count}",
        text_metrics.mean_rouge([*map(text_metrics.rouge, leads, (each.answer for each in setting.test))]),
    )


def summarizing(setting: Setting) -> Figures:
    yield "untrained", setting.untrained()


def translating(setting: Setting) -> Figures:
    counts = [text_metrics.bleu_counts(each.text, each.answer, "13a", lowercase=True) for each in setting.test]
    yield "the source, copied", {"bleu": text_metrics.corpus_bleu(counts)}


BY_TASK = {
    "classification": labelling,
    "multiple_choice": labelling,
    "prompted": prompting,
    "completion": summarizing,
    "ner": tagging,
    "domain_ner": tagging,
    "question_answering": answering,
    "retrieval": retrieving,
    "extractive_summarization": extracting,
    "summarization": summarizing,
    "translation": translating,
}


def main(runs: list[Path]) -> None:
    """Each of RUNS is the folder of a finished run, or of one stage."""
    for run in runs:
        plan, result = make_plan(job_from(run / "job.yaml")), read_result(locate(run))
        data, test = plan.job.data, list(plan.data.open()["test"].records())
        rows = read_records(find_sources(data.train, data.root), plan.model_spec.task, data, ReadReport())
        held_out = {record.text for record in test}
        setting = Setting(plan.job, test, [record for record, _ in rows if record.text not in held_out])
        print(f"{plan.job.path}, on {sum(record.extra != PASSAGE for record in test):,} records")
        for name, scores in [("trained", result.metrics["test"]), *BY_TASK[plan.job.task](setting)]:
            print(f"  {name}: " + ", ".join(f"{key} {value:.3f}" for key, value in scores.items()), flush=True)


if __name__ == "__main__":
    typer.run(main)
