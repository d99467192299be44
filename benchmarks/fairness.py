"""The longest wait of small requests beside each of the worst requests that the default limits allow, with BERT-Tiny.

One replica's routes are served in a process of their own, without Ray. The models have had one step of training, so the
tagger finds an entity nearly everywhere and the summarizer never stops: both are at their worst. The regressor
reads whole documents in windows.
"""

import json
import multiprocessing
import re
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Annotated, Any

import psutil
import requests
import typer

from benchmarks.rig import BERT_TINY, scratch
from raytrain.process import collect_less_often
from tests.rigs.endpoints import running
from tests.rigs.project import Project, changed, run

LIMIT_SECONDS = 1
ROOM = (1 << 20) - 20_000
PROSE = "The patient, Mrs Alice Berg of Oslo, was given 20 mg on 3 May. "
FLAG = "\U0001f1f3\U0001f1f4"

ALWAYS = ("classification", "summarization")
SMALL = {
    "classification": {"inputs": PROSE},
    "ner": {"inputs": PROSE},
    "spans": {"inputs": PROSE},
    "regression": {"inputs": PROSE},
    "relations": {"inputs": {"text": PROSE, "entities": [[17, 27, "PER"], [31, 35, "LOC"]]}},
    "question_answering": {"inputs": {"question": "Who?", "context": PROSE}},
    "multiple_choice": {"inputs": {"text": PROSE, "choices": ["yes", "no"]}},
    "retrieval": {"inputs": PROSE},
    "extractive_summarization": {"inputs": PROSE * 2},
    "mlm": {"inputs": PROSE},
    "summarization": {"inputs": PROSE, "parameters": {"max_new_tokens": 8, "num_beams": 1}},
}


def filling(text: str, parts: int = 1) -> str:
    return text * (ROOM // parts // len(text.encode()))


def writing(inputs: Any, beams: int, tokens: int) -> dict[str, Any]:
    return {"inputs": inputs, "parameters": {"num_beams": beams, "min_new_tokens": tokens, "max_new_tokens": tokens}}


def worst() -> Iterator[tuple[str, str, dict[str, Any]]]:
    """A model, what it is sent, and the body."""
    texts = {"prose": PROSE, "dots": ".", "flags": FLAG, "one word": "a", "short sentences": "A b. "}
    for model in ("classification", "ner", "extractive_summarization"):
        yield from ((model, f"1 MB of {name}", {"inputs": filling(text)}) for name, text in texts.items())
    for model in ("classification", "ner", "retrieval"):
        yield model, "256 texts of 4 kB", {"inputs": [f"{n} {filling(PROSE, 256)}" for n in range(256)]}
    yield "ner", "200,000 words in a list", {"inputs": {"tokens": ["a"] * (ROOM // 5)}}
    yield "ner", "the largest small request", {"inputs": "." * 8000}
    for model in ("spans", "regression"):
        yield from ((model, f"1 MB of {name}", {"inputs": filling(texts[name])}) for name in ("prose", "dots"))
    for name, count in [("2,000 entities", 1000), ("the largest small request", 70)]:
        starts = range(0, count * len(PROSE), len(PROSE))
        entities = [
            [at + start, at + end, kind] for at in starts for start, end, kind in [(17, 27, "PER"), (31, 35, "LOC")]
        ]
        yield "relations", name, {"inputs": {"text": PROSE * count, "entities": entities}}
    most = {"top_k": 100, "max_answer_len": 512}
    for name, context in [("1 MB of prose", filling(PROSE)), ("1 MB of dots", filling(".")), ("8 kB", "." * 8000)]:
        body = {"inputs": {"question": "Who? " * 32, "context": context}, "parameters": most}
        yield "question_answering", f"{name}, 100 answers", body
    choices = {"text": "." * 600, "choices": list("abcdefghijklmnopqrstuvwxyz")}
    yield "multiple_choice", "256 questions of 26 choices", {"inputs": [choices] * 256}
    yield "mlm", "1 MB of prose", {"inputs": filling(PROSE)}
    yield "summarization", "1 MB of dots", {"inputs": filling(".")}
    yield "summarization", "the largest small request", writing("." * 8000, 4, 64)
    yield "summarization", "4 small prompts", writing(["a"] * 4, 1, 64)
    yield "summarization", "1 beam of 1,024 tokens", writing("a", 1, 1024)
    yield "summarization", "256 prompts, 16 beams of 32 tokens", writing(["a"] * 256, 16, 32)
    yield "summarization", "8 long prompts, 16 beams of 1,024 tokens", writing(["." * 600] * 8, 16, 1024)


def barely_trained(task: str, start: str, folder: Path) -> str:
    job = Project(folder / task, {"bert": start}).job(task, [8], "bert", data__max_length=512, train__steps=1)
    return str(run(changed(job, options__long_texts="windows") if task == "regression" else job).model)


def _serve(shelf: Path, models: dict[str, str], pipe: Connection) -> None:
    collect_less_often()
    with running(shelf, models, watch=0) as url:
        pipe.send(url)
        pipe.recv()


@contextmanager
def server(shelf: Path, models: dict[str, str]) -> Iterator[tuple[str, psutil.Process]]:
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("spawn").Process(target=_serve, args=(shelf, models, theirs))
    process.start()
    theirs.close()
    try:
        url = ours.recv()
        for model in models:
            wait_of(url, model, psutil.Process(process.pid))
        yield url, psutil.Process(process.pid)
    finally:
        process.kill()


def wait_of(url: str, model: str, process: psutil.Process) -> tuple[float, float, str]:
    """A small request's seconds, and the CPU seconds that the server spent meanwhile on all its work."""
    began, used = time.perf_counter(), sum(process.cpu_times()[:2])
    requests.post(f"{url}/models/{model}", json=SMALL[model], timeout=600).raise_for_status()
    return time.perf_counter() - began, sum(process.cpu_times()[:2]) - used, model


def main(
    seconds: Annotated[float, typer.Option(help="How long to follow a request that takes longer.")] = 60,
    only: Annotated[str, typer.Option(help="A pattern for the lines to run, such as 'ner: 1 MB'.")] = "",
    start: Annotated[str, typer.Option("--model", help="The encoder that the models are made of.")] = BERT_TINY,
) -> None:
    """Small requests go one after another, to a classifier, a summarizer and the busy model, until it has answered."""
    cases, longest = [case for case in worst() if re.search(only, f"{case[0]}: {case[1]}")], 0.0
    with scratch() as folder, ThreadPoolExecutor() as pool, ExitStack() as stack:
        tasks = dict.fromkeys([*ALWAYS, *(model for model, _, _ in cases)])
        models, url = {task: barely_trained(task, start, Path(folder)) for task in tasks}, None
        for model, name, body in cases:
            if url is None:
                url, process = stack.enter_context(server(Path(folder, "shelf"), models))
            began = time.perf_counter()
            large = pool.submit(requests.post, f"{url}/models/{model}", json.dumps(body, ensure_ascii=False).encode())
            waits: list[tuple[float, float, str]] = []
            while not waits or not (large.done() or time.perf_counter() - began > seconds):
                waits += [wait_of(url, each, process) for each in dict.fromkeys([*ALWAYS, model])]
                time.sleep(0.02)
            if large.done():
                large.result().raise_for_status()
                took = f"took {time.perf_counter() - began:.1f} s"
            else:
                took, url = f"was given up after {seconds:g} s", None
                stack.close()
            wait, _, held_up = max(waits)
            _, cpu, hit = max(waits, key=lambda each: each[1])
            print(
                f"{model}: {name} {took}. Longest of {len(waits):,} waits: {wait:.2f} s ({held_up}), "
                f"in CPU time {cpu:.2f} s ({hit}).",
                flush=True,
            )
            longest = max(longest, wait)
    print(f"The longest wait of all was {longest:.2f} s, and the limit is {LIMIT_SECONDS} s.")
    raise typer.Exit(int(longest > LIMIT_SECONDS))


if __name__ == "__main__":
    typer.run(main)
