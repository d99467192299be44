"""The time to score a task that writes, beside the same scoring by transformers' `generate` in even batches."""

import gzip
import itertools
import json
import statistics
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any
from unittest import mock

import typer

import raytrain
from benchmarks.rig import scratch
from raytrain.data.samplers import group_by_length
from raytrain.tasks.core import generation

T5 = "google-t5/t5-small"
TRANSLATING = {"task": "translation", "options.template": "translate English to German: {text}"}
SUMMING_UP = {"task": "summarization", "options.template": "summarize: {text}", "data.max_length": 192}
SUMMING_UP |= {"options.max_new_tokens": 48, "options.no_repeat_ngram_size": 3}


@contextmanager
def plainly() -> Iterator[None]:
    def even_batches(model: Any, examples: list[Any], size: int, *_: int) -> Any:
        return group_by_length([len(each["input_ids"]) for each in examples], size)

    with mock.patch.multiple(
        generation, can_search=lambda *_: False, encoding_once=nullcontext, fuller_batches=even_batches
    ):
        yield


def compare(title: str, keys: dict[str, Any], records: list[dict[str, Any]], rounds: int) -> None:
    model = raytrain.load(T5, overrides=keys)
    seconds, written = {"raytrain": [], "plain": []}, {}
    judge = generation.Generation.judge
    with scratch() as folder:
        (file := Path(folder, "test.jsonl")).write_text("\n".join(map(json.dumps, records)))
        for name in [*seconds] * rounds:
            with (
                plainly() if name == "plain" else nullcontext(),
                mock.patch.object(generation.Generation, "judge", autospec=True, side_effect=judge) as judged,
            ):
                began = time.perf_counter()
                model.evaluate(file)
                seconds[name].append(time.perf_counter() - began)
            written[name] = [call.args[2][0].text for call in judged.call_args_list]
    own, plain = map(statistics.median, seconds.values())
    same = sum(a == b for a, b in zip(*written.values(), strict=True))
    print(
        f"{title}: {own:.1f} s against {plain:.1f} s, {plain / own:.2f} times as fast; "
        f"{same} of {len(records)} texts are the same",
        flush=True,
    )


def main(multi30k: Path, scitldr: Path, sentences: int = 256, abstracts: int = 64, rounds: int = 1) -> None:
    """MULTI30K has test_2016_flickr.en.gz and .de.gz, and SCITLDR has test.jsonl."""
    sides = (gzip.decompress((multi30k / f"test_2016_flickr.{side}.gz").read_bytes()).decode() for side in ("en", "de"))
    pairs = [{"source": a, "target": b} for a, b in zip(*map(str.splitlines, sides), strict=True)][:sentences]
    with (scitldr / "test.jsonl").open() as file:
        papers = [json.loads(line) for line in itertools.islice(file, abstracts)]
    for beams in (1, 4):
        compare(f"translation, {beams} beams", TRANSLATING | {"options.num_beams": beams}, pairs, rounds)
        compare(f"summaries, {beams} beams", SUMMING_UP | {"options.num_beams": beams}, papers, rounds)


if __name__ == "__main__":
    typer.run(main)
