"""Peak memory of the driver and the worker for a corpus, and for one ten times its size."""

import itertools
import json
import subprocess
import sys
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil
import typer

from benchmarks.rig import clauses_job, scratch
from raytrain.config.loading import dump_job


def peak_megabytes(job_file: Path) -> Counter[str]:
    """Anonymous memory. Mapped shards are left out: they are file cache, which the system takes back at will."""
    peaks: Counter[str] = Counter()
    with psutil.Popen([sys.executable, "-m", "raytrain", "run", job_file], stdout=subprocess.DEVNULL) as driver:
        while driver.poll() is None:
            with suppress(psutil.Error):
                workers = [
                    each for each in driver.children(recursive=True) if "RayTrainWorker" in "".join(each.cmdline())
                ]
                for role, process in [("driver", driver), *(("worker", worker) for worker in workers)]:
                    memory = process.memory_info()
                    peaks[role] = max(peaks[role], (memory.rss - memory.shared) // 1_000_000)
            time.sleep(0.1)
    if driver.returncode:
        raise typer.Exit(driver.returncode)
    return peaks


def main(data: Path, megabytes: int = 15) -> None:
    """DATA is the folder that benchmarks.cuad_clauses wrote. Its texts are numbered and repeated to make a corpus."""
    texts = [json.loads(line)["text"] for line in (data / "train.jsonl").read_text().splitlines()]
    for size in (megabytes, 10 * megabytes):
        with scratch() as storage:
            with Path(storage, "corpus.txt").open("w") as corpus:
                for number, text in enumerate(itertools.cycle(texts)):
                    if number % 1000 == 0 and corpus.tell() > size * 1_000_000:
                        break
                    print(number, text, file=corpus)
            keys = {"task": "mlm", "data.train": "corpus.txt", "data.split.dev": 0.015 / size, "train.steps": 30}
            Path(storage, "job.yaml").write_text(dump_job(clauses_job(Path(storage), storage, "job", keys)))
            peaks = peak_megabytes(Path(storage, "job.yaml"))
        print(f"{size} MB, {number:,} lines: driver {peaks['driver']} MB, worker {peaks['worker']} MB", flush=True)


if __name__ == "__main__":
    typer.run(main)
