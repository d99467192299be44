"""Examples a second, beside Hugging Face Trainer, on the same examples and hardware. Start-up is not timed."""

import functools
import statistics
from pathlib import Path
from typing import Annotated, Any

import torch
import typer

from benchmarks.rig import MINILM, clauses_job, lines, scratch, with_large_pages
from benchmarks.trainer import WARM_UP, Pace, trainers_pace, tuned_pace
from raytrain import Job
from raytrain.config.loading import job_from
from raytrain.pipeline.launchers import Launcher, in_this_process, on_ray
from raytrain.pipeline.runner import run_job
from raytrain.runs.callbacks import Callback

BERT_BASE = "google-bert/bert-base-uncased"
PEERS = {"defaults": trainers_pace, "tuned": tuned_pace}
BF16 = {
    "bf16": functools.partial(trainers_pace, bf16=True),
    "bf16, compiled": functools.partial(trainers_pace, bf16=True, torch_compile=True),
}
BF16_GROUPED = {"bf16, grouped by length": functools.partial(trainers_pace, bf16=True, group_by_length=True)}
ON_A_CPU = {
    "minilm": ({"model": MINILM, "data.max_length": 256}, PEERS),
    "masked": ({"task": "mlm"}, PEERS),
    "causal": ({"task": "clm", "model": "distilbert/distilgpt2", "train.batch_size": 8}, PEERS),
    "t5": ({"task": "seq2seq", "model": "google-t5/t5-small", "train.batch_size": 16}, PEERS),
}
ON_A_GPU = {
    "masked": ({"task": "mlm", "model": BERT_BASE, "data.max_length": 512, "train.batch_size": 64}, BF16),
    "causal": ({"task": "clm", "model": "openai-community/gpt2", "data.max_length": 1024}, BF16),
    "mixed": (
        {"model": BERT_BASE, "data.max_length": 256, "train.batch_size": 256, "train.micro_batch": 128},
        BF16 | BF16_GROUPED,
    ),
    "small": ({"task": "mlm", "model": BERT_BASE, "train.batch_size": 8, "train.compile": "graphs"}, BF16),
}


def our_pace(job: Job, launcher: Launcher) -> Pace:
    run_job(job, Callback(), launcher)
    steps = lines(job)
    seconds, timed = steps[-1]["time"] - steps[WARM_UP - 1]["time"], steps[WARM_UP:]
    if "ideal_seconds" in steps[-1]:
        print(f"MFU {sum(line['ideal_seconds'] for line in timed) / seconds:.1%}")
    return Pace(sum(line["examples"] for line in timed) / seconds, statistics.fmean(line["loss"] for line in steps))


def pace_with_no_ray(job: Job) -> Pace:
    """Shows what Ray's idle processes take from the cores that train."""
    return with_large_pages(our_pace, job_from(job, {"name": f"{job.name}-no-ray"}), in_this_process)


def show(title: str, paces: dict[str, list[Pace]]) -> None:
    for name, own in paces.items():
        ratios = [a.examples_per_second / b.examples_per_second for a, b in zip(paces["raytrain"], own, strict=True)]
        rate = statistics.median(each.examples_per_second for each in own)
        verdict = f"; raytrain is {statistics.median(ratios):.2f} times that ({min(ratios):.2f} to {max(ratios):.2f})"
        print(
            f"{title}, {name}: {rate:.1f} examples/s, loss {own[0].loss:.3f}{verdict * (name != 'raytrain')}",
            flush=True,
        )


def main(
    data: Path,
    cases: Annotated[list[str] | None, typer.Argument()] = None,
    steps: int = 10,
    rounds: int = 3,
    ray: bool = True,
    bf16: bool = typer.Option(False, help="For a CPU that has it. A GPU uses it anyway."),
) -> None:
    """DATA is the folder that benchmarks.cuad_clauses wrote. All take turns, so that drift hits each."""
    on_gpu = torch.cuda.is_available()
    known: dict[str, Any] = ON_A_GPU if on_gpu else ON_A_CPU
    for title in cases or known:
        keys, peers = known[title]
        shared = {"train.steps": steps, "train.lr": 5e-5, "train.warmup": 0, "cluster.threads": torch.get_num_threads()}
        if bf16:
            shared |= {"train.precision": "bf16"}
        if on_gpu:
            shared |= {"cluster.gpus": 1, "train.compile": True, "train.micro_batch": keys.get("train.batch_size", 32)}
        measures = {"raytrain": functools.partial(our_pace, launcher=on_ray if ray else in_this_process)}
        measures |= {"raytrain with no Ray": pace_with_no_ray} if ray and title == "minilm" else {}
        measures |= {f"Trainer, {name}": each for name, each in peers.items()}
        paces: dict[str, list[Pace]] = {name: [] for name in measures}
        with scratch() as storage:
            job = clauses_job(data, storage, "job", shared | keys)
            for number in range(rounds):
                for name, measure in measures.items():
                    paces[name].append(measure(job_from(job, {"name": f"round-{number}"})))
        show(title, paces)


if __name__ == "__main__":
    typer.run(main)
