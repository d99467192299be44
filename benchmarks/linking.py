"""A trained linker beside its parts, and how well it says "no match" once concepts are taken out of its dictionary."""

import dataclasses
import random
from pathlib import Path

import typer

import raytrain
from raytrain.data.io.reading import ReadReport
from raytrain.data.knowledge.dictionary import Dictionary
from raytrain.inference.batching import BATCH_SIZE, outputs_for, with_index
from raytrain.inference.files import labelled_records
from raytrain.inference.saved_model import SavedModel


def main(run: str, test: Path) -> None:
    """RUN is that of jobs/health-linking.yaml, and TEST its test file."""
    for name, weight in (("both", 0.25), ("spelling alone", 1), ("vectors alone", 0)):
        model = raytrain.load(run, overrides={"options.spelling_weight": weight, "options.threshold": 0})
        print(name, {key: round(value, 3) for key, value in model.evaluate(test).metrics.items()}, flush=True)

    saved = SavedModel.find(run)
    whole = saved.task.knowledge
    records = labelled_records(saved, test, (), ReadReport())
    used = sorted({each for record in records for mention in record.answer for own in mention for each in own})
    removed = set(random.Random(0).sample(used, len(used) // 4))
    kept = {old: new for new, old in enumerate(sorted(set(range(len(whole.concepts))) - removed))}
    mentions = [[name, kept[concept], count] for name, concept, count in whole.mentions if concept in kept]
    smaller = dataclasses.replace(
        saved.task, knowledge=Dictionary([whole.concepts[old] for old in kept], mentions), index=None
    )
    module = saved.module()
    task = with_index(smaller, module)
    items = task.encode(list(labelled_records(dataclasses.replace(saved, task=task), test, (), ReadReport())))
    outputs = outputs_for(task, module, items, BATCH_SIZE)
    for threshold in (0, 0.4, 0.6, 0.7, 0.8, 0.9):
        strict = dataclasses.replace(task, options=task.options.model_copy(update={"threshold": threshold}))
        metrics = strict.score(list(map(strict.judge, items, outputs))).metrics
        print(f"a quarter removed, threshold {threshold}", {key: round(value, 3) for key, value in metrics.items()})


if __name__ == "__main__":
    typer.run(main)
