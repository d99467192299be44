"""Models that were adapted on generated pairs from half of COVID-QA's papers, on experts' questions about the rest."""

import json
import random
from pathlib import Path
from typing import Any

import numpy as np
import typer

import raytrain
from benchmarks.rig import BERT_TINY, run_here
from raytrain.data.io.whole_documents import Document
from raytrain.metrics.text import answer_match
from raytrain.questions.passages import passages_of

READER = "distilbert/distilbert-base-cased-distilled-squad"
RETRIEVER = "sentence-transformers/all-MiniLM-L6-v2"


def main(covid_qa: Path, squad: Path, writer: str, storage: Path) -> None:
    """WRITER is the model of the first stage of jobs/health-covid-questions.yaml. Runs in STORAGE are resumed."""
    papers = [paragraph for article in json.loads(covid_qa.read_text())["data"] for paragraph in article["paragraphs"]]
    random.Random(0).shuffle(papers)
    half = len(papers) // 2
    storage.mkdir(parents=True, exist_ok=True)
    file = storage / "papers.jsonl"
    file.write_text("".join(json.dumps({"text": paper["context"]}) + "\n" for paper in papers[:half]))
    stage = {"data": {"train": file}, "questions": {"writer": writer, "reader": READER}}
    pairs = run_here(storage, "pairs", stage)
    print(pairs.summary.partition(";")[0], pairs.report, flush=True)
    passages, questions = experts_questions(papers[half:])
    print(f"{len(questions):,} experts' questions about {len(papers) - half} papers of {len(passages):,} passages")

    def trained(name: str, task: str, model: str, train: object, lr: float, epochs: int, **data: Any) -> str:
        keys = {"task": task, "model": model, "data": {"train": train, "max_length": 256} | data}
        return run_here(storage, name, keys | {"train": {"epochs": epochs, "lr": lr, "micro_batch": 16}}).model

    for name, task, score in (("retriever", "retrieval", reciprocal_ranks), ("reader", "question_answering", f1s)):
        tiny = trained(f"tiny-{name}", task, BERT_TINY, squad, 5e-4, 2)
        strong = RETRIEVER if task == "retrieval" else READER
        for size, model, lr, epochs in (("tiny", tiny, 3e-4, 2), ("strong", strong, 3e-5, 1)):
            adapted = trained(f"{size}-{name}-adapted", task, model, pairs.output, lr, epochs)
            before, after = (score(each, passages, questions) for each in (model, adapted))
            gains = np.random.default_rng(0).choice(after - before, (2000, len(before))).mean(axis=1)
            low, high = np.percentile(gains, [2.5, 97.5])
            print(f"{size} {name}: {before.mean():.3f} before, {after.mean():.3f} after", end="")
            print(f" (95% interval of the gain {low:+.3f} to {high:+.3f})", flush=True)
    control = trained("control", "retrieval", RETRIEVER, squad, 3e-5, 1, limit=pairs.report["kept"])
    print(f"strong retriever, on as many of SQuAD's pairs: {reciprocal_ranks(control, passages, questions).mean():.3f}")


def experts_questions(papers: list[dict[str, Any]]) -> tuple[list[str], list[tuple[str, str, int]]]:
    """Return the papers' passages, and each question whose answer lies within one, with that answer and passage."""
    passages: list[str] = []
    questions = []
    for paper in papers:
        text = paper["context"]
        own = [each.text for each in passages_of(Document("", "", text), 120, with_title=False)]
        for qa in paper["qas"]:
            answer, start = qa["answers"][0]["text"].strip(), qa["answers"][0]["answer_start"]
            for number, passage in enumerate(own, len(passages)):
                if answer in passage and -5 <= start - text.find(passage) < len(passage):
                    questions.append((qa["question"], answer, number))
                    break
        passages += own
    return passages, questions


def reciprocal_ranks(model: str, passages: list[str], questions: list[tuple[str, str, int]]) -> np.ndarray:
    retriever = raytrain.load(model, overrides={"data.max_length": 256})
    texts = [*passages, *(question for question, _, _ in questions)]
    vectors = np.array([each["embedding"] for each in retriever.predict(texts)])
    scores = vectors[len(passages) :] @ vectors[: len(passages)].T
    right = scores[np.arange(len(questions)), [number for _, _, number in questions]]
    return np.asarray(1 / (scores >= right[:, None]).sum(axis=1))


def f1s(model: str, passages: list[str], questions: list[tuple[str, str, int]]) -> np.ndarray:
    """Each reader is given the right passage, and has to answer."""
    use = {"data.max_length": 256, "options.unanswerable": False, "options.max_answer_length": 64}
    found = raytrain.load(model, overrides=use).predict((question, passages[n]) for question, _, n in questions)
    return np.array([answer_match(each["answer"], [own[1]])[1] for each, own in zip(found, questions, strict=True)])


if __name__ == "__main__":
    typer.run(main)
