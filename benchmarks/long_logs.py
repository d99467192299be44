"""The time to resume and the memory to report, for a short run's logs and for a long one's."""

import json
import resource
import time
from contextlib import closing
from pathlib import Path

import typer

from benchmarks.rig import apart, scratch
from raytrain.config.loading import dump_job, job_from
from raytrain.runs.callbacks import Callback
from raytrain.runs.events import Resumed, StepMetrics
from raytrain.runs.writer import RunWriter
from raytrain.storage import Location, locate

JOB = {"name": "run", "task": "classification", "model": "bert", "data": {"train": "train.csv"}}
JOB_KEYS = {"train.metric": "accuracy"}
SAVE_EVERY, REDONE = 1000, 500


def step(number: int) -> dict[str, float]:
    line = {"step": number, "loss": 2 + 1 / number, "time": 1.8e9 + number / 7, "workers": 8, "lr": 1e-4 / 3}
    return line | {"grad_norm": 1 / 3, "epoch": number / 30_001, "examples": 256, "tokens": 32_768}


def write_logs(run: Location, steps: int) -> None:
    """With no totals in the events, as the first release wrote them."""
    with run.writing() as folder, (folder / "metrics.jsonl").open("w") as metrics:
        metrics.writelines(json.dumps(step(number)) + "\n" for number in range(1, steps + 1))
        metrics.flush()
        events = (
            {"time": 1.8e9, "step": number, "event": kind, "metrics": {"accuracy": 0.5}}
            for number in range(SAVE_EVERY, steps, SAVE_EVERY)
            for kind in ("evaluated", "saved")
        )
        (folder / "events.jsonl").write_text("".join(json.dumps(line) + "\n" for line in events))
        (folder / "job.yaml").write_text(dump_job(job_from(JOB, JOB_KEYS)))
    (run / "status.json").write_json({"name": "run", "total_steps": steps, "step": steps, "goodput": 1.0})


def seconds_to_resume(address: str) -> float:
    """From opening the logs until the first new step is stored."""
    import tensorboardX  # noqa: F401 - its import is not what is measured

    job, run = job_from(JOB, JOB_KEYS), locate(address)
    run.is_file()
    began = time.perf_counter()
    with closing(RunWriter(job, run, 10**7, Callback())) as run_writer:
        run_writer.record(Resumed(step=run_writer.status.step - REDONE))
        run_writer.record(StepMetrics(**step(run_writer.status.step + 1)))
        run_writer.abandon("stopped", "")
    return time.perf_counter() - began


def cost_of_a_report(address: str, page: Path) -> tuple[float, float]:
    from raytrain.report.page import write_report

    began = time.perf_counter()
    write_report(address, page)
    return time.perf_counter() - began, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def main(short: int = 20_000, long: int = 2_000_000, storage: str | None = None) -> None:
    """With --storage, such as s3://bucket/prefix, the runs are made there and removed afterwards."""
    with scratch() as folder:
        figures = []
        for steps in (short, long):
            run = locate(storage or folder) / f"long-logs-{steps}"
            apart(write_logs, run, steps)
            first, later = (apart(seconds_to_resume, str(run)) for _ in range(2))
            figures.append([first, later, *apart(cost_of_a_report, str(run), Path(folder, "page.html"))])
            run.delete()
    names = ["first resume of logs with no totals, s", "later resume, s", "report, s", "report, peak MB"]
    for name, small, large in zip(names, *figures, strict=True):
        print(f"{name}: {small:,.2f} at {short:,} steps, {large:,.2f} at {long:,} ({large / small:.1f}x)")


if __name__ == "__main__":
    typer.run(main)
