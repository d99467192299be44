"""Two sharded replicas of two workers on Ray: their losses, the loss of a node, and each worker's memory."""

import json
import os
import re
import threading
import time
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

import psutil
import typer

import raytrain
from benchmarks.rig import SMOLLM, Observed, lines, scratch, wait_until
from raytrain.cluster.connection import attached
from raytrain.cluster.local.cluster import LocalCluster
from raytrain.cluster.local.node_supervisor import FORK_WORKERS
from raytrain.commands.drill import stalls_after
from raytrain.config.loading import job_from
from raytrain.pipeline.launchers import in_this_process


def watch_memory(peaks: dict[int, int], over: threading.Event) -> None:
    """Note each worker's most anonymous memory. Pages of files are left out, since the kernel can drop those."""
    while not over.is_set():
        workers = []
        for process in psutil.Process().children(recursive=True):
            with suppress(psutil.Error):
                workers += [process.pid] if "RayTrainWorker" in " ".join(process.cmdline()) else []
        for _ in range(100):
            time.sleep(0.02)
            for pid in workers:
                with suppress(OSError, TypeError):
                    found = re.search(r"RssAnon:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())
                    peaks[pid] = max(peaks[pid], 1024 * int(found[1]))


def main(chatdoctor: Path, model: str = SMOLLM) -> None:
    """CHATDOCTOR is chatdoctor5k.json. The model learns in full on short examples, so its state fills the memory."""
    os.environ[FORK_WORKERS] = "off"  # or a worker's figure would depend on what it shares with its parent
    with scratch() as storage, LocalCluster(cpus=0) as cluster, attached(cluster.address):
        records = [each | {"instruction": "Answer."} for each in json.loads(chatdoctor.read_text())[:400]]
        Path(storage, "train.json").write_text(json.dumps([each for each in records if len(each["input"]) < 110]))
        train = {"steps": 1000, "batch_size": 4, "micro_batch": 1, "schedule": "constant", "warmup": 0, "shard": True}
        keys = {"name": "sharded", "storage": storage, "task": "chat", "model": model, "train": train}
        keys["data"] = {"train": f"{storage}/train.json", "max_length": 72}
        job = job_from(keys | {"cluster": {"workers": [2, 4], "replica": 2, "gpus": 0, "threads": 1}})
        estimate = sum(raytrain.check(job).memory["host"].values())
        first, _ = (cluster.add_node(2).wait_until_up() for _ in range(2))
        run, peaks, over = Observed(job), defaultdict(int), threading.Event()
        threading.Thread(target=watch_memory, args=[peaks, over], daemon=True).start()

        def two_steps_with(workers: int) -> None:
            wait_until(lambda: run.workers() == workers)
            step = run.latest.step
            wait_until(lambda: run.workers() == workers and run.latest.step >= step + 2)

        def scenario() -> float:
            two_steps_with(4)
            killed_at = time.time()
            first.kill()
            two_steps_with(2)
            cluster.add_node(2)
            two_steps_with(4)
            return killed_at

        killed_at = run.run_through(scenario)
        over.set()
        (stall,) = stalls_after([killed_at], f"{storage}/sharded")
        alone = {"workers": 1, "replica": 1, "threads": 2}
        twin = Observed(job_from(job, {"name": "whole", "train.shard": False, "cluster": alone}))
        twin.run(lambda: twin.latest.step + 1 >= run.latest.step, in_this_process)
        pairs = list(zip(lines(job), lines(twin.job), strict=True))
    print(f"workers in each step: {[ours['workers'] for ours, _ in pairs]}; steps redone: {run.latest.steps_redone}")
    print(f"the first step after the kill ended {stall:.1f} s after it")
    print(f"largest difference from the unsharded losses: {max(abs(a['loss'] - b['loss']) for a, b in pairs):.1e}")
    print(f"check's estimate: {estimate / 1e9:.2f} GB; peaks: {', '.join(f'{n / 1e9:.2f}' for n in peaks.values())}")


if __name__ == "__main__":
    typer.run(main)
