"""What the benchmarks share: their job, a run that lasts as long as a scenario, and its undisturbed twin."""

import json
import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any
from unittest import mock

from raytrain import Job, Result, Status, Stopped
from raytrain.config.loading import job_from
from raytrain.pipeline.launchers import Launcher, TrainFunction, in_this_process, on_ray
from raytrain.pipeline.runner import run_job
from raytrain.process import use_large_pages
from raytrain.runs.callbacks import Callback

BERT_TINY = "google/bert_uncased_L-2_H-128_A-2"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
ENDLESS = {"train.steps": 1_000_000, "train.schedule": "constant", "train.warmup": 20, "train.lr": 1e-4}


def scratch() -> AbstractContextManager[str]:
    return tempfile.TemporaryDirectory(prefix="raytrain-benchmark-")


def apart(measure: Callable[..., Any], *arguments: object) -> Any:
    """In a new process, since Ray reads its settings once."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(measure, *arguments).result()


def with_large_pages(measure: Callable[..., Any], *arguments: object) -> Any:
    with mock.patch.dict(os.environ):
        use_large_pages()
        return apart(measure, *arguments)


def clauses_job(data: Path, storage: str, name: str, overrides: dict[str, Any]) -> Job:
    """BERT-Tiny on the folder that `cuad_clauses` wrote."""
    tree = {"name": name, "storage": storage, "task": "classification", "model": BERT_TINY}
    files = {"root": data, "train": "train.jsonl", "max_length": 128}
    return job_from(tree | {"data": files, "train": {"lr": 5e-4}, "cluster": {"gpus": 0}}, overrides)


def run_here(storage: Path, name: str, keys: dict[str, Any]) -> Result:
    """Run a job in this process, with the threads that torch has."""
    import torch

    job = job_from(keys | {"name": name, "storage": storage, "cluster": {"threads": torch.get_num_threads()}})
    return run_job(job, Callback(), in_this_process)


def lines(job: Job, name: str = "metrics") -> list[dict[str, Any]]:
    return [json.loads(line) for line in Path(job.storage, job.name, f"{name}.jsonl").read_text().splitlines()]


def wait_until(condition: Callable[[], object], seconds: float = 600) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"nothing happened for {seconds} s")
        time.sleep(0.05)


class Observed(Callback):
    """A run that stops, with a save, when a condition holds."""

    def __init__(self, job: Job) -> None:
        self.job, self.latest = job, Status(job.name, 0)

    def on_status(self, status: Status) -> None:
        self.latest = status

    def workers(self) -> int:
        return self.latest.workers * (self.latest.state == "training" and self.latest.step > 0)

    def wait_for_steps(self, workers: int) -> None:
        wait_until(lambda: self.workers() == workers)
        step = self.latest.step
        wait_until(lambda: self.workers() == workers and self.latest.step > step + 5)

    def run(self, until: Callable[[], bool], launcher: Launcher = on_ray) -> None:
        @contextmanager
        def stoppable(job: Job, show_worker_output: bool) -> Iterator[tuple[Job, TrainFunction]]:
            with launcher(job, show_worker_output) as (fitted, train):
                yield (
                    fitted,
                    lambda run_spec, run_writer, stopping: train(run_spec, run_writer, lambda: stopping() or until()),
                )

        with suppress(Stopped):
            run_job(self.job, self, stoppable)

    def run_through(self, scenario: Callable[[], Any]) -> Any:
        with ThreadPoolExecutor(1) as pool:
            outcome = pool.submit(scenario)
            self.run(outcome.done)
            return outcome.result()


def same_as_undisturbed(stopped: Observed) -> bool:
    """Run the job again on one worker, to the same step. Compares every loss, the weights and Adam's moments."""
    twin = Observed(job_from(stopped.job, {"name": "undisturbed", "cluster.workers": 1}))
    twin.run(lambda: twin.latest.step + 1 >= stopped.latest.step, in_this_process)
    return _fingerprint(twin.job) == _fingerprint(stopped.job)


def _fingerprint(job: Job) -> list[Any]:
    manifest = json.loads(max(Path(job.storage, job.name).glob("checkpoints/*/manifest.json")).read_text())
    digests = [manifest["files"][f"{kind}.safetensors"] for kind in ("weights", "exp_avg", "exp_avg_sq")]
    return [manifest["step"], digests, [line["loss"] for line in lines(job)]]
