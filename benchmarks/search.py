"""Cranfield's 225 queries by keywords, by vectors, by both and with a cross-encoder. No model is trained on them."""

import time
from pathlib import Path

import numpy as np
import typer

import raytrain
from benchmarks.rig import MINILM, scratch
from raytrain.data.io.reading import ReadReport
from raytrain.inference.batching import BATCH_SIZE, outcomes_for
from raytrain.inference.files import labelled_records
from raytrain.inference.saved_model import SavedModel

RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
WAYS = {
    "hybrid": {"options.rerank": 0},
    "keywords": {"options.rerank": 0, "options.ranking": "keywords"},
    "dense": {"options.rerank": 0, "options.ranking": "dense"},
    "hybrid, reranked": {},
}


def main(cranfield: Path) -> None:
    """CRANFIELD has cran.all.1400, cran.qry and cranqrel. Intervals are from resampling the queries."""
    corpus = str(cranfield / "cran.all.1400")
    collection = {"corpus": corpus, "queries": str(cranfield / "cran.qry"), "format": "smart", "by_position": True}
    reading = {"data.collection": collection | {"gains": {1: 4, 2: 3, 3: 2, 4: 1, -1: 0}}}
    scores = {}
    with scratch() as folder:
        index = raytrain.index(corpus, MINILM, None, f"{folder}/index", ["data.format=smart"], reranker=RERANKER).folder
        for name, overrides in WAYS.items():
            model, report, began = SavedModel.find(index, overrides), ReadReport(), time.monotonic()
            records = [each for each in labelled_records(model, cranfield / "cranqrel", reading, report) if each.answer]
            outcomes = outcomes_for(model.task, model.module(), model.task.encode(records), BATCH_SIZE)
            scores[name] = np.array(model.task.settle(outcomes))[:, 0]
            gains = np.random.default_rng(0).choice(scores[name] - scores["hybrid"], (2000, len(records))).mean(axis=1)
            low, high = np.percentile(gains, [2.5, 97.5])
            print(f"{name}: nDCG@10 {scores[name].mean():.3f}, less hybrid {low:+.3f} to {high:+.3f}", end="")
            print(f", {(time.monotonic() - began) / len(records):.2f} s a query", *report.repairs, flush=True)


if __name__ == "__main__":
    typer.run(main)
