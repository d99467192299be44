"""Examples a second, beside Hugging Face Trainer with its defaults, on the same batches and cores."""

import statistics
import time
from pathlib import Path
from typing import Any

import torch
import transformers
import typer

import raytrain
from benchmarks.rig import clauses_job, lines, scratch
from raytrain.config.loading import job_from
from raytrain.pipeline.plan import make_plan
from raytrain.tasks.pretrained import find_folder
from raytrain.training.workload import order_of

WARM_UP = 5


def ours(job: raytrain.Job) -> float:
    """The whole product, on Ray. Its start-up, like Trainer's, is not timed."""
    raytrain.run(job)
    steps = lines(job)
    return float(sum(line["examples"] for line in steps[WARM_UP:]) / (steps[-1]["time"] - steps[WARM_UP - 1]["time"]))


def trainers(job: raytrain.Job) -> float:
    plan, folder = make_plan(job), find_folder(job.model, weights=True)
    examples, order = plan.data.training_examples(plan.blueprint.task), order_of(job, plan.data)
    rows = examples.take([index for step in range(1, plan.steps + 1) for index in order.indices(step)])
    dataset = [{"input_ids": row["input_ids"].tolist()} for row in rows]
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    if job.task == "mlm":
        model = transformers.AutoModelForMaskedLM.from_pretrained(folder)
        dataset = [
            {"input_ids": plan.blueprint.task.tokenizer.frame(row["input_ids"])["input_ids"].tolist()} for row in rows
        ]
        collator = transformers.DataCollatorForLanguageModeling(tokenizer)
    else:
        labels = len(plan.data.summary.label_counts)
        model = transformers.AutoModelForSequenceClassification.from_pretrained(folder, num_labels=labels)
        collator = transformers.DataCollatorWithPadding(tokenizer)
        dataset = [inputs | {"label": row["labels"].item()} for inputs, row in zip(dataset, rows, strict=True)]
    ended = []

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            ended.append(time.time())

    class InOrder(transformers.Trainer):
        def _get_train_sampler(self, *_: Any) -> Any:
            return torch.utils.data.SequentialSampler(dataset)

    settings = {"per_device_train_batch_size": job.train.batch_size, "learning_rate": job.train.lr, "use_cpu": True}
    quiet = {"save_strategy": "no", "disable_tqdm": True, "report_to": "none"}
    arguments = transformers.TrainingArguments(f"{job.storage}/trainer", num_train_epochs=1, **settings, **quiet)
    trainer = InOrder(model, arguments, collator, dataset, callbacks=[Clock()])
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()
    return (len(dataset) - WARM_UP * job.train.batch_size) / (ended[-1] - ended[WARM_UP - 1])


def main(data: Path, steps: int = 30, rounds: int = 2) -> None:
    """DATA is the folder that benchmarks.cuad_clauses wrote. The two take turns, so that drift hits both."""
    cases = {
        "MiniLM-L6, classification": {"model": "sentence-transformers/all-MiniLM-L6-v2", "data.max_length": 256},
        "BERT-Tiny, masked LM": {"task": "mlm"},
    }
    for title, keys in cases.items():
        with scratch() as storage:
            job = clauses_job(data, storage, "job", keys | {"train.steps": steps, "train.lr": 5e-5})
            job = job_from(job, {"cluster.threads": torch.get_num_threads()})
            pairs = [(ours(job_from(job, {"name": f"round-{number}"})), trainers(job)) for number in range(rounds)]
        rates = "; ".join(f"{mine:.1f} against {theirs:.1f}" for mine, theirs in pairs)
        ratio = statistics.median(mine / theirs for mine, theirs in pairs)
        print(f"{title}, {job.cluster.threads} threads: {ratio:.2f} times Trainer ({rates} examples/s)", flush=True)


if __name__ == "__main__":
    typer.run(main)
