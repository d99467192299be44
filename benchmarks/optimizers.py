"""How much sooner Muon reaches the held-out loss of a tuned AdamW, from a random start."""

from pathlib import Path
from typing import Any

import typer

from benchmarks.rig import scratch
from benchmarks.time_to_loss import Study

BATCH = {"batch_size": 32, "micro_batch": 16}
RATES = {"adamw": (2.5e-3, 5e-3, 1e-2), "muon": (5e-3, 1e-2, 2e-2)}
BLOCKS = {"gpt2": "transformer.h", "modernbert": "model.layers", "bert": "bert.encoder"}


def tuned(study: Study, steps: int, optimizer: str, blocks: str) -> dict[str, Any]:
    """Return the best of three rates, then of two warm-ups, and then of three rates for the blocks alone."""
    train = study.best(
        steps, [BATCH | {"lr": rate, "optimizer": optimizer, "warmup": steps // 5} for rate in RATES[optimizer]]
    )
    train = study.best(steps, [train, train | {"warmup": 20}])
    apart = [train | {"parts": {blocks: {"lr": train["lr"] * factor}}} for factor in (0.5, 2)]
    return study.best(steps, [train, *apart])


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
