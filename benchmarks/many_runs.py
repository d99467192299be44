"""`raytrain list` and each page of the console, for a small storage and for one of 1,000 runs with a very long one."""

import json
import random
import shutil
import subprocess
import sys
import time
from pathlib import Path

import typer
from playwright.sync_api import Page, sync_playwright

import raytrain
from benchmarks.long_logs import write_logs
from benchmarks.rig import clauses_job, scratch
from raytrain.pipeline.launchers import in_this_process
from raytrain.pipeline.runner import run_job
from raytrain.runs.callbacks import Callback
from raytrain.service.queue import Queue
from raytrain.storage import locate
from raytrain.sweep.state import Metric, SweepState

COMMAND = [sys.executable, "-m", "raytrain"]
PAGES = ["/", "/?span=week&sort=name&page=2", "/runs/long", "/runs/run-1", "/runs/sweep"]
PAGES += ["/compare?run=long&run=run-1&run=sweep", "/submit", "/api/runs"]
WEIGHTS = shutil.ignore_patterns("model", "checkpoints")


def fill(storage: Path, original: Path, runs: int, steps: int) -> None:
    """Copy a real run. One copy gets a long log, a tenth wait in the queue, and a sweep has a fifth as many trials."""
    queue = Queue(locate(storage))
    for number in range(runs - 2):
        shutil.copytree(original, storage / f"run-{number}", ignore=WEIGHTS)
        if number % 10 == 9:
            (storage / f"run-{number}" / "result.json").unlink()
            queue.enter(f"run-{number}", "legal", 0)
    shutil.copytree(original, storage / "long", ignore=WEIGHTS)
    write_logs(locate(storage / "long"), steps)

    sweep = SweepState("sweep", {"space.train.lr": {"loguniform": [1e-5, 1e-2]}}, {"": Metric("accuracy", False)})
    rng = random.Random(0)
    for _ in range(runs // 5):
        trial = sweep.add_setting("", {"train.lr": 10 ** rng.uniform(-5, -2)}).add_trial(0)
        trial.status, trial.step, trial.dev = "finished", 200, rng.random()
        shutil.copytree(original, storage / "sweep" / "trials" / trial.name, ignore=WEIGHTS)
    sweep.write(locate(storage / "sweep"))

    now = time.time()
    (storage / ".queue" / "usage").mkdir(parents=True, exist_ok=True)
    for moment in range(int(now) - 600 * runs, int(now), 30):  # a week for 1,000 runs, with a change every 30 s
        held = [[f"run-{run}", f"owner-{run % 6}", rng.randint(1, 4)] for run in range(16)]
        with (storage / ".queue" / "usage" / time.strftime("%Y-%m-%d.jsonl", time.gmtime(moment))).open("a") as log:
            print(json.dumps({"time": moment, "unit": "GPUs", "total": 64, "held": held}), file=log)


def measure(storage: Path, page: Page) -> dict[str, float]:
    """Time each command whole, and each page until the browser has drawn its charts. Nothing is asked for twice."""
    seconds = {}
    for arguments in (["list"], ["list", "--json"]):
        began = time.perf_counter()
        subprocess.run([*COMMAND, *arguments, storage], check=True, stdout=subprocess.DEVNULL)
        seconds[" ".join(arguments)] = time.perf_counter() - began
    with subprocess.Popen([*COMMAND, "console", storage, "--port=0"], stdout=subprocess.PIPE, text=True) as console:
        assert console.stdout
        try:
            url = console.stdout.readline().split()[-1]
            for path in PAGES:
                page.goto("about:blank")
                began = time.perf_counter()
                answer = page.goto(url + path)
                assert answer and answer.ok
                page.locator(".chart:not(:has(.main-svg))").first.wait_for(state="detached")
                seconds[path] = time.perf_counter() - began
        finally:
            console.terminate()
    return seconds


def main(data: Path) -> None:
    with scratch() as folder, sync_playwright() as playwright:
        job = clauses_job(
            data, folder, "original", {"train.steps": 200, "train.eval_every": 20, "data.dev": "dev.jsonl"}
        )
        raytrain.submit(job)
        run_job(job, Callback(), in_this_process)
        offline = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        page = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=[offline]).new_page()
        found = []
        for runs, steps in ((10, 1000), (1000, 1_000_000)):
            fill(Path(folder, str(runs)), Path(folder, "original"), runs, steps)
            found.append(measure(Path(folder, str(runs)), page))
    few, many = found
    print("| | 10 runs | 1,000 runs | ratio |")
    for name in few:
        print(f"| `{name}` | {few[name]:.2f} s | {many[name]:.2f} s | {many[name] / few[name]:.1f} |")


if __name__ == "__main__":
    typer.run(main)
