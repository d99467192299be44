"""Requests a second at 32 connections, beside a plain Ray Serve deployment; then growth, a swap, overload, a kill."""

import asyncio
import itertools
import json
import time
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import aiohttp
import numpy as np
import psutil
import requests
import typer
import uvloop

import raytrain
from benchmarks.plain_serve import plain
from benchmarks.rig import apart, scratch
from raytrain.config.loading import job_from
from raytrain.data.io.reading import ReadReport
from raytrain.inference.files import labelled_records
from raytrain.inference.saved_model import SavedModel

CONNECTIONS = 32


@dataclass
class Load:
    statuses: Counter[Any] = field(default_factory=Counter)
    hashes: set[str] = field(default_factory=set)
    latencies: list[float] = field(default_factory=list)
    seconds: float = 0

    @property
    def rate(self) -> float:
        return self.statuses[200] / self.seconds

    def __str__(self) -> str:
        p50, p99, worst = np.percentile(self.latencies, [50, 99, 100]) * 1000
        latency = f"p50 {p50:,.0f} ms, p99 {p99:,.0f} ms, worst {worst:,.0f} ms"
        return f"{self.rate:,.1f} requests/s, {latency}, {dict(self.statuses)}"


def load(url: str, texts: list[str], seconds: float, connections: int = CONNECTIONS, midway: Any = None) -> Load:
    """Each connection sends one text at a time. Requests that are under way at the end are waited for, and count."""
    found, bodies = (
        Load(),
        itertools.cycle([json.dumps({"inputs": text, "parameters": {"top_k": 1}}) for text in texts]),
    )

    async def client(session: aiohttp.ClientSession, end: float) -> None:
        while (began := time.perf_counter()) < end:
            try:
                async with session.post(url, data=next(bodies)) as reply:
                    await reply.read()
            except aiohttp.ClientError as error:
                found.statuses[type(error).__name__] += 1
                continue
            found.statuses[reply.status] += 1
            if reply.status == 200:
                found.latencies.append(time.perf_counter() - began)
                found.hashes.add(reply.headers.get("X-Model-Hash", ""))

    async def all_clients() -> None:
        if midway:
            asyncio.get_running_loop().call_later(seconds / 4, midway)
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
            began = time.perf_counter()
            await asyncio.gather(*(client(session, began + seconds) for _ in range(connections)))
            found.seconds = time.perf_counter() - began

    uvloop.run(all_clients())
    return found


def warm(url: str, texts: list[str], seconds: float) -> Load:
    load(url, texts, 3)
    return load(url, texts, seconds)


def theirs(model: str, texts: list[str], seconds: float) -> Load:
    with plain(model) as url:
        return warm(url, texts, seconds)


def ours(models: dict[str, str], texts: list[str], seconds: float) -> dict[str, Load]:
    with raytrain.serve(models, port=0) as url:
        return {name: warm(f"{url}/models/{name}", texts, seconds) for name in models}


def faults(old: str, new: str, texts: list[str], seconds: float) -> dict[str, str]:
    def swap() -> None:
        Path(folder, "next").symlink_to(new)
        Path(folder, "next").replace(Path(folder, "live"))

    def kill() -> None:
        next(each for each in psutil.Process().children(True) if "ServeReplica" in "".join(each.cmdline())).kill()

    with scratch() as folder:
        Path(folder, "live").symlink_to(old)
        with raytrain.serve({"m": f"{folder}/live"}, port=0, replicas=[1, 2], max_queue=64, watch=1) as url:
            grown = load(f"{url}/models/m", texts, 2 * seconds)
            replicas = requests.get(f"{url}/metrics", timeout=30).text.count("raytrain_requests_held{")
            swapped = load(f"{url}/models/m", texts, seconds, midway=swap)
            return {
                f"growing from 1 replica to {replicas}": str(grown),
                "a swap": f"{swapped}, from {len(swapped.hashes)} versions",
                "512 connections for 128 places": str(load(f"{url}/models/m", texts, seconds, connections=512)),
                "one of two replicas killed": str(load(f"{url}/models/m", texts, seconds, midway=kill)),
            }


def main(run: Path, file: Path, seconds: float = 20) -> None:
    """RUN is the folder of jobs/finance-distil.yaml, and FILE its test.csv, whose texts are the requests."""
    teacher, student, release = (str(run.absolute() / stage / "model") for stage in ("teacher", "student", "release"))
    texts = [record.text for record in labelled_records(SavedModel.find(teacher), file, (), ReadReport())]
    np.random.default_rng(0).shuffle(texts)
    with scratch() as storage:
        keys = {"storage": storage, "export": {"model": teacher}, "data.test": None}
        exported = raytrain.run(job_from(run / "teacher" / "job.yaml", keys)).model
        baseline = apart(theirs, teacher, texts, 2 * seconds)
        print(f"plain Ray Serve, teacher: {baseline}", flush=True)
        models = {"teacher": teacher, "teacher-int8": exported, "student": student, "student-int8": release}
        for name, found in apart(ours, models, texts, seconds).items():
            print(f"raytrain, {name}: {found.rate / baseline.rate:.1f} times; {found}", flush=True)
    for title, said in apart(faults, student, release, texts, seconds).items():
        print(f"{title}: {said}", flush=True)


if __name__ == "__main__":
    typer.run(main)
