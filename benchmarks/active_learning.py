"""How many labels each strategy of the labelling page needs, with BANKING77's own labels replayed as the annotator."""

import csv
import statistics
from pathlib import Path
from typing import get_args

import numpy as np
import typer

from benchmarks.rig import scratch
from raytrain.labelling.creation import Request, open_project
from raytrain.labelling.learner import BATCH, Learner
from raytrain.labelling.project import Project
from raytrain.labelling.strategies import Strategy
from raytrain.storage import locate

LABELS = 1000


def main(banking77: Path, seeds: int = 5) -> None:
    """The pool is train.csv. After each batch, the page's head is scored on test.csv, which is never asked about."""
    train, test = (read(banking77 / name) for name in ("train.csv", "test.csv"))
    gold = train | test
    curves: dict[str, list[np.ndarray]] = {strategy: [] for strategy in reversed(get_args(Strategy))}
    with scratch() as folder:
        pool = Path(folder, "pool.csv")
        with pool.open("w", newline="") as stream:
            csv.writer(stream).writerows([["text"], *([text] for text in gold)])
        whole = Project(
            open_project(locate(folder), Request(str(pool), labels=sorted(set(gold.values()))), print, print)
        )
        is_test = np.array([item.text in test for item in whole.items])
        for seed in range(seeds):
            order = [*np.flatnonzero(is_test), *np.random.default_rng(seed).permutation(np.flatnonzero(~is_test))]
            for strategy, own in curves.items():
                project = Project(whole.folder)
                project.items = [whole.items[number] for number in order]
                project.vectors = {"texts": whole.vectors["texts"][order]}
                changes = {"strategy": strategy, "seed": seed, "test": int(is_test.sum())}
                project.settings = whole.settings.model_copy(update=changes)
                own.append(replay(project, gold))
    wanted = statistics.fmean(curve[-1] for curve in curves["random"])
    print(f"{LABELS:,} random labels give {wanted:.3f}")
    for strategy, own in curves.items():
        mean = np.mean(own, axis=0)
        print(
            f"{strategy}: {needed(mean, wanted)} labels; by seed {[needed(curve, wanted) for curve in own]}; ", end=""
        )
        print(", ".join(f"{mean[count // BATCH - 1]:.3f} at {count:,}" for count in (200, 500, LABELS)))


def read(file: Path) -> dict[str, str]:
    with file.open(newline="", encoding="utf-8") as stream:
        return {row["text"]: row["category"] for row in csv.DictReader(stream)}


def replay(project: Project, gold: dict[str, str]) -> np.ndarray:
    """Return the accuracy after each batch."""
    learner = Learner(project)
    test = range(project.settings.test)
    right = np.array([gold[project.items[item].text] for item in test])
    answers: dict[int, str] = {}
    accuracies = []
    fit = learner.fit(answers, {})
    while len(answers) < LABELS:
        answers |= {item: gold[project.items[item].text] for item in fit.order[:BATCH]}
        fit = learner.fit(answers, {})
        accuracies.append(np.mean(np.array(fit.head.predict(test)) == right))
    return np.array(accuracies)


def needed(curve: np.ndarray, wanted: float) -> int | None:
    reached = np.flatnonzero(curve >= wanted - 1e-9)
    return int(reached[0] + 1) * BATCH if reached.size else None


if __name__ == "__main__":
    typer.run(main)
