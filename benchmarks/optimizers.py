"""How much sooner Muon reaches the held-out loss of a tuned AdamW, from a random start."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import typer

from benchmarks.rig import scratch
from benchmarks.time_to_loss import Study

BATCH = {"batch_size": 32, "micro_batch": 16}
RATES = {"adamw": 5e-3, "muon": 1e-2}
BLOCKS = {"gpt2": "transformer.h", "modernbert": "model.layers", "bert": "bert.encoder"}


def best_rate(study: Study, steps: int, rate: float, at: Callable[[float], dict[str, Any]]) -> dict[str, Any]:
    """Double or halve the rate until the settings `at` it are better than those at both its neighbours."""
    while True:
        best = min([rate, rate / 2, rate * 2], key=lambda each: study.run(steps, at(each)).loss)
        if best == rate:
            return at(rate)
        rate = best


def tuned(study: Study, steps: int, optimizer: str, blocks: str) -> dict[str, Any]:
    """Return the best rate, then the better of two warm-ups, and then the best rate for the blocks alone."""
    first = best_rate(
        study, steps, RATES[optimizer], lambda rate: BATCH | {"lr": rate, "optimizer": optimizer, "warmup": steps // 5}
    )
    train = study.best(steps, [first, first | {"warmup": 20}])

    def with_blocks_at(rate: float) -> dict[str, Any]:
        return train if rate == train["lr"] else train | {"parts": {blocks: {"lr": rate}}}

    return best_rate(study, steps, train["lr"], with_blocks_at)


def main(text: Path, models: list[str], steps: int = 500, seeds: int = 1, storage: str | None = None) -> None:
    """TEXT has a document on each line. MODELS are among gpt2, modernbert and bert."""
    with scratch() as temporary:
        for model in models:
            study = Study(text, storage or temporary, model, seeds)
            adamw = tuned(study, steps, "adamw", BLOCKS[model])
            muon = tuned(study, steps // 2, "muon", BLOCKS[model])
            loss = study.run(steps, adamw).loss
            fewer = study.reaching(loss, steps // 2, muon).steps
            theirs, own = study.step_seconds(adamw, muon)
            print(
                f"{model}: a loss of {loss:.3f} takes AdamW {steps} steps of {theirs * 1e3:.0f} ms, and Muon "
                f"{fewer:.0f} of {own * 1e3:.0f} ms: {steps * theirs / (fewer * own):.2f} times sooner",
                flush=True,
            )


if __name__ == "__main__":
    typer.run(main)
