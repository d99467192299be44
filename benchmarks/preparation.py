"""Tokenizing a corpus: time and memory at two sizes, against the bare tokenizer; and the cost of a late step."""

import itertools
import multiprocessing
import resource
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import typer

from raytrain.config.loading import job_from
from raytrain.pipeline.plan import make_plan
from raytrain.tasks.core.loading import resolve_model
from raytrain.training.data_loader import StepLoader, phases_of
from raytrain.training.run_spec import RunSpec

MODEL = "google/bert_uncased_L-2_H-128_A-2"


def job_in(folder: Path):
    data = {"train": str(folder / "corpus.txt"), "split": {"dev": 0.0005}, "max_length": 128}
    return job_from(
        {"task": "mlm", "model": MODEL, "storage": str(folder), "data": data, "train": {"steps": 2_000_000}}
    )


def generate(words: list[str], file: Path, megabytes: int) -> None:
    """Documents of 200 words, in runs of 20 from anywhere in the text."""
    runs, rng = [" ".join(words[n : n + 20]) for n in range(len(words) - 20)], np.random.default_rng(0)
    with file.open("w", encoding="utf-8") as stream:
        while stream.tell() < megabytes * 1e6:
            stream.writelines(
                " ".join(runs[n] for n in row) + "\n" for row in rng.integers(len(runs), size=(500, 10)).tolist()
            )


def bare(folder: Path) -> float:
    """Its fastest call, on lines that are already in memory. The ids are not even taken out."""
    tokenizer, seconds = resolve_model(job_in(folder)).task.tokenizer.pretrained.backend_tokenizer, 0.0
    with (folder / "corpus.txt").open(encoding="utf-8") as stream:
        while lines := list(itertools.islice(stream, 2000)):
            began = time.perf_counter()
            tokenizer.encode_batch_fast(lines, add_special_tokens=False)
            seconds += time.perf_counter() - began
    return seconds


def prepare(folder: Path) -> tuple[float, int, list[float]]:
    """Seconds; peak MB; and the milliseconds from opening the data to the batch of step 10, and of step 1,000,000."""
    resolve_model(job := job_in(folder))  # imports are not timed
    began = time.perf_counter()
    plan = make_plan(job)
    seconds, task = time.perf_counter() - began, plan.model_spec.task

    def first_batch(step: int) -> float:
        began = time.perf_counter()
        batch = StepLoader(
            task, phases_of(RunSpec(plan.job, plan.data.location, plan.data, plan.data.location), task, None), 0
        ).make(step)
        list(map(batch.micro_batch, range(len(batch.costs))))
        return 1000 * (time.perf_counter() - began)

    resumes = [statistics.median(first_batch(step + n) for n in range(50)) for step in (10, 1_000_000)]
    return seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10, resumes


def main(text: Path, megabytes: list[int]) -> None:
    """TEXT is any file of prose to draw words from. The bare tokenizer is timed on the first size."""
    words = text.read_text(encoding="utf-8").split()
    for size in megabytes:
        with (
            tempfile.TemporaryDirectory() as scratch,
            ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as fresh,
        ):
            generate(words, Path(scratch, "corpus.txt"), size)
            if size == megabytes[0]:
                rate = size / fresh.submit(bare, Path(scratch)).result()
            seconds, peak, (early, late) = fresh.submit(prepare, Path(scratch)).result()
        print(
            f"{size:,} MB: {seconds:.1f} s, {size / seconds / rate:.0%} of the bare tokenizer's {rate:.1f} MB/s, "
            f"peak {peak:,} MB; the batch of step 10 in {early:.1f} ms, and of step 1,000,000 in {late:.1f} ms",
            flush=True,
        )


if __name__ == "__main__":
    typer.run(main)
