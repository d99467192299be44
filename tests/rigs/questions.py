"""A questions stage over made-up documents, with a tiny writer and a tiny reader."""

import json
import random
from pathlib import Path

from tests.rigs import corpora
from tests.rigs.project import changed


def made_up_documents(count):
    """Each is one sentence with one person's name, which is what the reader has learnt to find."""
    rng, rows = random.Random(0), []
    for number in range(count):
        words = [*rng.choices(corpora.FILLERS[:12], k=4), rng.choice(corpora.NAMES["PER"])]
        text = " ".join([*words, *rng.choices(corpora.FILLERS[:12], k=3)])
        rows.append({"title": "Who was the first?" if number % 2 else f"Report {number}", "text": text})
    return rows


def questions_job(project, trained, documents=80, **keys):
    file = project.write("documents.jsonl", made_up_documents(documents))
    questions = {"writer": trained("question_generation"), "reader": trained("question_answering")}
    tree = {"name": "run", "storage": str(project.folder / "runs"), "data": {"train": str(file)}}
    return changed(tree | {"questions": questions}, **keys)


def pairs_of(result):
    """Each pair of a stage's output, with its context."""
    articles = [each for file in sorted(Path(result.output).iterdir()) for each in json.loads(file.read_text())["data"]]
    paragraphs = [paragraph for article in articles for paragraph in article["paragraphs"]]
    return [qa | {"context": paragraph["context"]} for paragraph in paragraphs for qa in paragraph["qas"]]
