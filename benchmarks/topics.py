"""Topics against a column of labels that they never saw, beside the same topics dealt out to documents at random."""

import json
import random
from pathlib import Path

import typer
from sklearn.metrics import adjusted_mutual_info_score

from benchmarks.rig import run_here, scratch
from benchmarks.seeds import interval


def main(file: Path, text: str, label: str, seeds: int = 3) -> None:
    """TEXT and LABEL name two columns of FILE."""
    for method in ("lda", "hdp"):
        rows = []
        for seed in range(seeds):
            with scratch() as storage:
                data = {"train": file, "text": text, "label": label}
                result = run_here(Path(storage), "topics", {"data": data, "topics": {"method": method, "seed": seed}})
                found = json.loads(Path(result.folder, "topics.json").read_text())
                documents = [json.loads(line) for each in Path(result.output).iterdir() for line in each.open()]
            topics = random.Random(seed).sample([each["topic"] for each in documents], len(documents))
            shuffled = adjusted_mutual_info_score([each[label] for each in documents], topics)
            rows.append(
                [len(found["topics"]), found["coherence"], found["mutual_information"], shuffled, found["coverage"]]
            )
        names = ("topics", "coherence", "mutual information", "shuffled", "coverage")
        print(
            method,
            "; ".join(
                f"{name} {interval(list(own))}" for name, own in zip(names, zip(*rows, strict=True), strict=True)
            ),
        )


if __name__ == "__main__":
    typer.run(main)
