"""How many of an audit's first findings are labels that were swapped on purpose, in the model's own training data."""

import json
import random
import re
import time
from pathlib import Path
from typing import Any

import typer

import raytrain
from benchmarks.rig import BERT_TINY, run_here, scratch
from raytrain.config.data import ReadOptions
from raytrain.data.io.reading import ReadReport, read_records
from raytrain.data.io.sources import find_sources
from raytrain.tasks import task_class

JUDGES: dict[str, dict[str, Any]] = {"the model itself": {"seen": False}, "default": {}, "--retrain": {"retrain": True}}


def main(
    file: str,
    task: str = "classification",
    label: str | None = None,
    seeds: int = 3,
    epochs: int = 4,
    share: float = 0.05,
    retrain: bool = True,
) -> None:
    """A share of FILE's records get another label at random or, for `ner`, one mistake in their entities."""
    parser = task_class(task)(None, task_class(task).Options())
    records = [
        record for record, _ in read_records(find_sources([file]), parser, ReadOptions(label=label), ReadReport())
    ]
    labels = sorted({each for record in records for each in parser.labels_in(record)})
    for seed in range(seeds):
        rng = random.Random(seed)
        rows = [{"text": record.text, "label": record.answer} for record in records]
        swapped = rng.sample([number for number, row in enumerate(rows) if row["label"]], round(share * len(rows)))
        for row in (rows[number] for number in swapped):
            if task == "ner":
                row["label"] = with_a_mistake(row["label"], row["text"], rng)
            else:
                row["label"] = rng.choice([each for each in labels if each != row["label"]])
        with scratch() as folder:
            data, output = Path(folder, "swapped.jsonl"), Path(folder, "findings.jsonl")
            data.write_text("".join(json.dumps(row) + "\n" for row in rows))
            keys = {"task": task, "model": BERT_TINY, "data": {"train": data, "max_length": 128}}
            train = {"epochs": epochs, "lr": 1e-3, "micro_batch": 16, "seed": seed}
            model = run_here(Path(folder), "audited", keys | {"train": train}).model
            for name, options in JUDGES.items():
                if "retrain" in options and (task == "ner" or not retrain):
                    continue
                began = time.monotonic()
                raytrain.audit(model, data, output, **options)
                first = [json.loads(line)["record"] - 1 for line in output.read_text().splitlines()[: len(swapped)]]
                found = len(set(first) & set(swapped)) / len(swapped)
                print(f"seed {seed}, {name}: {found:.1%} of the first {len(swapped)}", end="")
                print(f" in {time.monotonic() - began:.0f} s", flush=True)


def with_a_mistake(entities: list[list[Any]], text: str, rng: random.Random) -> list[list[Any]]:
    """Drop an entity, widen one by a word, or mark a word that is none. Each is as likely, where it is possible."""
    words = [match.span() for match in re.finditer(r"[^\W\d]+", text)]
    free = [(start, end) for start, end in words if not any(a < end and start < b for a, b, _ in entities)]
    chosen = rng.choice(entities)
    others = [entity for entity in entities if entity is not chosen]
    beside = [(start, end) for start, end in free if end + 1 == chosen[0] or chosen[1] + 1 == start]
    mistake = rng.choice(["drop", "widen", "add"])
    if mistake == "widen" and beside:
        start, end = rng.choice(beside)
        return [*others, [min(start, chosen[0]), max(end, chosen[1]), chosen[2]]]
    return [*entities, [*rng.choice(free), chosen[2]]] if mistake == "add" and free else others


if __name__ == "__main__":
    typer.run(main)
