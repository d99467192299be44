"""How much sooner Muon reaches the held-out loss of a tuned AdamW, from a random start."""

from pathlib import Path

import typer

from benchmarks.rig import scratch
from benchmarks.time_to_loss import Study

BATCH = {"batch_size": 32, "micro_batch": 32}
RATES = {"adamw": (2.5e-3, 5e-3, 1e-2), "muon": (5e-3, 1e-2, 2e-2)}


def main(text: Path, models: list[str], steps: int = 500, storage: str | None = None) -> None:
    """TEXT has a document on each line. MODELS are among gpt2, modernbert and bert. Both optimizers try three rates."""
    with scratch() as temporary:
        for model in models:
            study = Study(text, storage or temporary, model)
            adamw = study.run(steps, study.best(steps, [BATCH | {"lr": rate} for rate in RATES["adamw"]]))
            tuned = study.best(steps // 2, [BATCH | {"lr": rate, "optimizer": "muon"} for rate in RATES["muon"]])
            muon = study.reaching(adamw.loss, steps // 2, tuned)
            sooner = adamw.steps * adamw.step_seconds / (muon.steps * muon.step_seconds)
            print(
                f"{model}: a loss of {adamw.loss:.3f} takes AdamW {steps} steps of {adamw.step_seconds * 1e3:.0f} ms, "
                f"and Muon {muon.steps:.0f} of {muon.step_seconds * 1e3:.0f} ms: {sooner:.2f} times sooner"
            )


if __name__ == "__main__":
    typer.run(main)
