"""The files of jobs/health-graph.yaml: patients' messages with their diseases, a graph, and that graph shuffled."""

import json
import random
from collections import defaultdict
from pathlib import Path

import numpy as np
import typer
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import RidgeClassifier
from sklearn.model_selection import ShuffleSplit, cross_val_score
from sklearn.preprocessing import normalize

from raytrain.data.knowledge.graph import Graph


def main(chatdoctor: Path, triples: Path, output: Path) -> None:
    """CHATDOCTOR is chatdoctor5k.json, and TRIPLES is MindMap's train.txt. A language model wrote the messages."""
    graph = [line.split("\t") for line in triples.read_text().splitlines()]
    diseases = sorted({head for head, relation, _ in graph if relation == "has_symptom"})
    rows = {}
    for record in json.loads(chatdoctor.read_text()):
        named = [each for each in diseases if each.replace("_", " ").casefold() in record["output"].casefold()]
        # A message that names its own disease needs no knowledge.
        if len(named) == 1 and named[0].replace("_", " ").casefold() not in record["input"].casefold():
            rows[record["input"]] = named[0]
    output.mkdir(parents=True, exist_ok=True)
    (output / "messages.jsonl").write_text("".join(json.dumps({"text": t, "label": d}) + "\n" for t, d in rows.items()))
    (output / "graph.tsv").write_text("".join("\t".join(triple) + "\n" for triple in graph))
    (output / "shuffled.tsv").write_text("".join("\t".join(triple) + "\n" for triple in shuffled(graph)))
    print(f"{len(rows):,} messages about {len(set(rows.values()))} diseases")
    print(f"a linear probe on the words alone: {probe(rows, []):.3f}")
    for name, triples_given in (("graph", graph), ("shuffled graph", shuffled(graph))):
        print(f"with the neighbours of their entities in the {name}: {probe(rows, triples_given):.3f}")


def probe(rows: dict[str, str], triples: list[list[str]]) -> float:
    """Return the accuracy of ridge regression, which shows how much the graph has to give to so few labels."""
    features = [TfidfVectorizer(sublinear_tf=True, stop_words="english").fit_transform(rows).toarray()]
    if triples:
        graph = Graph().with_triples(triples)
        neighbours = np.zeros((len(graph.entities),) * 2)
        for head, _, tail in graph.triples:
            neighbours[head, tail] = neighbours[tail, head] = 1
        mentioned = ([*{each.entities[0] for each in graph.mentions_in(text, "english")}] for text in rows)
        features.append(normalize([normalize(neighbours)[entities].sum(axis=0) for entities in mentioned]))
    splits = ShuffleSplit(5, test_size=0.6, random_state=0)
    return float(cross_val_score(RidgeClassifier(0.3), np.hstack(features), list(rows.values()), cv=splits).mean())


def shuffled(graph: list[list[str]]) -> list[list[str]]:
    """Deal each relation's tails out anew. Renaming the entities would not do, since it keeps who shares what."""
    tails = defaultdict(list)
    for _, relation, tail in graph:
        tails[relation].append(tail)
    for own in tails.values():
        random.Random(0).shuffle(own)
    return [[head, relation, tails[relation].pop()] for head, relation, _ in graph]


if __name__ == "__main__":
    typer.run(main)
