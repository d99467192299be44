"""Hugging Face Trainer on the examples that a job's steps draw."""

import time
from dataclasses import dataclass
from typing import Any

import torch
import transformers

from benchmarks.rig import with_large_pages
from raytrain import Job
from raytrain.models.hf import find_folder
from raytrain.pipeline.plan import make_plan, materialize
from raytrain.training.data_loader import phases_of
from raytrain.training.distill import training_examples

WARM_UP = 2
"""Steps that are not timed."""


@dataclass(frozen=True)
class Pace:
    examples_per_second: float
    loss: float
    """The mean over all steps."""


def batches_of(job: Job) -> tuple[Any, list[list[dict[str, Any]]]]:
    """Its task, and each step's rows as transformers takes them."""
    plan = make_plan(job)
    task, run_spec = plan.model_spec.task, materialize(plan)[0]
    (stretch,) = phases_of(run_spec, task, training_examples(run_spec, run_spec.data.open()))

    def row(example: Any) -> dict[str, Any]:
        ids = (
            task.tokenizer.add_special_tokens(example["input_ids"])["input_ids"]
            if job.task == "mlm"
            else example["input_ids"]
        )
        if job.task == "classification":
            return {"input_ids": ids.tolist(), "label": example["labels"].item()}
        return {"input_ids": ids.tolist()} | ({"labels": example["labels"].tolist()} if "labels" in example else {})

    return task, [[*map(row, stretch.examples.take(stretch.sampler.indices(step)))] for step in stretch.steps]


def grouped_by_length(batches: list[list[Any]]) -> list[list[Any]]:
    """The timed rows are sorted as a whole, which leaves less padding than Trainer's own sampler does."""
    rows = sorted((row for batch in batches[WARM_UP:] for row in batch), key=lambda row: len(row["input_ids"]))
    size = len(batches[0])
    return batches[:WARM_UP] + [rows[start : start + size] for start in range(0, len(rows), size)]


def trainers_pace(job: Job, group_by_length: bool = False, **settings: Any) -> Pace:
    """`settings` are Trainer's. All others are at their defaults, but for the job's rate and batch."""
    (task, batches), folder = batches_of(job), find_folder(job.model, weights=True)
    batches = grouped_by_length(batches) if group_by_length else batches
    tokenizer = task.tokenizer.pretrained
    model = getattr(transformers, task.head).from_pretrained(folder, dtype=torch.float32, **task.head_config())
    if job.task in ("mlm", "clm"):
        collate = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=job.task == "mlm")
    elif job.task == "classification":
        collate = transformers.DataCollatorWithPadding(tokenizer)
    else:
        collate = transformers.DataCollatorForSeq2Seq(tokenizer)
    ended = []

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            if torch.cuda.is_available() and len(ended) + 1 in (WARM_UP, len(batches)):
                torch.cuda.synchronize()
            ended.append(time.time())

    class InOrder(transformers.Trainer):
        def get_train_dataloader(self) -> Any:
            return self.accelerator.prepare(
                torch.utils.data.DataLoader(batches, 1, collate_fn=lambda one: collate(one[0]))
            )

    quiet = {"save_strategy": "no", "disable_tqdm": True, "report_to": "none", "use_cpu": not job.cluster.gpus}
    settings.setdefault("bf16", job.train.precision == "bf16")
    arguments = transformers.TrainingArguments(
        f"{job.storage}/trainer", num_train_epochs=1, learning_rate=job.train.lr, **quiet, **settings
    )
    trainer = InOrder(model, arguments, train_dataset=batches, callbacks=[Clock()])
    trainer.remove_callback(transformers.PrinterCallback)
    loss = trainer.train().training_loss
    return Pace(sum(map(len, batches[WARM_UP:])) / (ended[-1] - ended[WARM_UP - 1]), loss)


def tuned_pace(job: Job) -> Pace:
    """With rows grouped by length, and with the large pages that raytrain asks for."""
    return with_large_pages(trainers_pace, job, True)
