"""Seconds from a command to the end of its first step, beside a bare script that loads the model and takes a step."""

import json
import os
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

import typer

from benchmarks.rig import BERT_TINY, clauses_job, scratch
from raytrain.cluster.local.cluster import LocalCluster
from raytrain.cluster.local.node_supervisor import FORK_WORKERS

BARE = f"""
import time, torch, transformers
tokenizer = transformers.AutoTokenizer.from_pretrained("{BERT_TINY}")
model = transformers.AutoModelForSequenceClassification.from_pretrained("{BERT_TINY}").train()
optimizer = torch.optim.AdamW(model.parameters())
model(**tokenizer(["a clause " * 30] * 32, return_tensors="pt"), labels=torch.zeros(32).long()).loss.backward()
optimizer.step()
print(time.time())
"""


def bare_seconds() -> float:
    began = time.time()
    return float(subprocess.run([sys.executable, "-c", BARE], check=True, capture_output=True).stdout) - began


def seconds_to_start(data: Path, **environment: str) -> tuple[float, float]:
    """Return the seconds to the first stage's step, and from that stage's result to the second stage's step."""
    with scratch() as storage:
        job = clauses_job(data, storage, "job", {"train.steps": 1})
        tree: dict[str, Any] = job.model_dump(mode="json", exclude_unset=True)
        (file := Path(storage, "job.yaml")).write_text(json.dumps(tree | {"stages": {"a": {}, "b": {}}}))
        began = time.time()
        command = [sys.executable, "-m", "raytrain", "run", file]
        subprocess.run(command, env=os.environ | environment, check=True, capture_output=True)
        first, second = (json.loads(Path(storage, "job", name, "metrics.jsonl").read_text())["time"] for name in "ab")
        return first - began, second - Path(storage, "job", "a", "result.json").stat().st_mtime


def main(data: Path, rounds: int = 3) -> None:
    """DATA is the folder that benchmarks.cuad_clauses wrote. Its tokenizing is counted."""
    seconds = defaultdict(list)
    for _ in range(rounds):
        seconds["a bare script"].append(bare_seconds())
        found = {"an embedded cluster": seconds_to_start(data)}
        found["the same, with no forking"] = seconds_to_start(data, **{FORK_WORKERS: "off"})
        with LocalCluster(cpus=1) as cluster:
            time.sleep(10)  # for its fork server's imports
            found["a cluster that is up"] = seconds_to_start(data, RAY_ADDRESS=cluster.address)
        for name, (first, later) in found.items():
            seconds[name].append(first)
            seconds[f"{name}, a later stage"].append(later)
    for name, own in seconds.items():
        ratio = statistics.median(own) / statistics.median(seconds["a bare script"])
        print(
            f"{name}: {statistics.median(own):.1f} s ({min(own):.1f} to {max(own):.1f}), {ratio:.1f} times the script"
        )


if __name__ == "__main__":
    typer.run(main)
