"""Filtering and deduplicating a corpus, one partition at a time.

Each step leaves a file for each partition, so a stage that is interrupted repeats nothing that it had finished:

    N.hashes   the hash of each document that passes the filters
    N.firsts   a byte for each of those, which is 1 unless an equal document came earlier in the corpus
    N.json     the counts, which are written once the partition's output is in place
"""

import functools
import itertools
import json
import math
import sqlite3
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from raytrain.config.stage_sections import Corpus
from raytrain.data.corpus.partitions import Partition
from raytrain.data.corpus.tldr import post_and_summary
from raytrain.data.executor import Executor, process_remaining
from raytrain.data.io.reading import ReadReport, sample_evenly
from raytrain.data.io.sources import STAGE_OUTPUT_SUFFIX
from raytrain.data.labels import comparable_values
from raytrain.data.records import Column
from raytrain.data.splits import text_hash
from raytrain.storage import Location

if TYPE_CHECKING:
    from raytrain.data.corpus.topics import TopicModel

_SAMPLED_PARTITIONS = 16
_CHUNK_DOCUMENTS = 2000

Document = dict[str, Any]


@dataclass(frozen=True)
class CorpusCleaner:
    """The work of a corpus stage, which writes the documents that it keeps to `output` as JSON Lines."""

    settings: Corpus
    group: str | None
    """The name of a column to copy to the output."""
    work_dir: Location
    """The folder for the files that record progress."""
    output: Location

    def run(
        self,
        partitions: Sequence[Partition],
        topics: "TopicModel | None",
        executor: Executor,
        progress: Callable[[str], None],
    ) -> tuple[Counter[str], ReadReport]:
        """Clean the corpus, and count the documents that were read, kept, and left out for each reason."""
        total = len(partitions)

        def run_step(doing: str, suffix: str, work: Callable[[tuple[int, Partition]], bool]) -> None:
            def remaining() -> list[tuple[int, Partition]]:
                stored = set(self.work_dir.files())
                done = {number for number in range(total) if f"{number}.{suffix}" in stored}
                if suffix == "json":  # a driver may have died while it moved the output into place
                    written = set(self.output.files())
                    done = {number for number in done if _output_name(number) in written}
                return [(number, partition) for number, partition in enumerate(partitions) if number not in done]

            def report_progress(count: int) -> None:
                progress(f"{doing}: {total - count} of {total} partitions")

            process_remaining(lambda: work, remaining, executor, report_progress)

        if self.settings.deduplicate:
            run_step("finding duplicates", "hashes", self._hash)
            self._mark_repeats(total, progress)
        run_step("choosing documents", "json", functools.partial(self._write, topics))
        counts: Counter[str] = Counter()
        report = ReadReport()
        for number in range(total):
            result = (self.work_dir / f"{number}.json").read_json()
            counts.update(result["counts"])
            report.merge(ReadReport(**result["leftovers"]))
        return counts, report

    def sample(self, partitions: Sequence[Partition], size: int) -> list[str]:
        """Return up to `size` distinct texts, drawn evenly from some of the partitions."""
        chosen = partitions[:: math.ceil(len(partitions) / _SAMPLED_PARTITIONS)]
        texts = (each["text"] for partition in chosen for each in self._filtered(partition, Counter(), ReadReport()))
        return list(dict.fromkeys(sample_evenly(texts, size)))

    def _filtered(self, partition: Partition, counts: Counter[str], report: ReadReport) -> Iterator[Document]:
        """Yield the documents that pass the filters which need no other document."""
        for document, is_wanted in documents_in(partition, self.settings, self.group, report):
            counts["read"] += 1
            text = document["text"]
            if self.settings.tldr and (pair := post_and_summary(text)):
                document["text"], document["target"] = pair
            words = len(document["text"].split())
            if not is_wanted:
                counts["filtered_out"] += 1
            elif self.settings.tldr and not pair:
                counts["no_summary"] += 1
            elif words < max(self.settings.min_words, 1):
                counts["too_short"] += 1
            elif self.settings.max_words and words > self.settings.max_words:
                counts["too_long"] += 1
            else:
                yield document
        report.refuse_bad_rows(partition.reading)

    def _hash(self, item: tuple[int, Partition]) -> bool:
        number, partition = item
        if partition.is_reachable:
            hashes = (text_hash(0, each["text"]) for each in self._filtered(partition, Counter(), ReadReport()))
            (self.work_dir / f"{number}.hashes").write(np.fromiter(hashes, "<i8").tobytes())
        return partition.is_reachable

    def _mark_repeats(self, total: int, progress: Callable[[str], None]) -> None:
        """Mark the first of equal texts to be kept. The hashes that were seen are on disk, so memory stays flat."""
        if (self.work_dir / f"{total - 1}.firsts").is_file():
            return
        with (
            tempfile.TemporaryDirectory(prefix="raytrain-") as folder,
            closing(sqlite3.connect(f"{folder}/seen")) as seen,
        ):
            seen.executescript("PRAGMA journal_mode = OFF; CREATE TABLE seen (hash INTEGER PRIMARY KEY);")
            for number in range(total):
                progress(f"comparing: {number} of {total} partitions")
                hashes = np.frombuffer((self.work_dir / f"{number}.hashes").read() or b"", "<i8").tolist()
                firsts = (seen.execute("INSERT OR IGNORE INTO seen VALUES (?)", (each,)).rowcount for each in hashes)
                (self.work_dir / f"{number}.firsts").write(bytes(firsts))

    def _write(self, topics: "TopicModel | None", item: tuple[int, Partition]) -> bool:
        number, partition = item
        firsts = (self.work_dir / f"{number}.firsts").read()
        if not partition.is_reachable or (self.settings.deduplicate and firsts is None):
            return False
        counts: Counter[str] = Counter()
        report = ReadReport()
        is_first = itertools.chain(firsts or (), itertools.repeat(1))
        marked = zip(self._filtered(partition, counts, report), is_first, strict=False)
        with tempfile.TemporaryDirectory(prefix="raytrain-") as folder:
            file = Path(folder, "part")
            with file.open("w", encoding="utf-8") as lines:
                while chunk := list(itertools.islice(marked, _CHUNK_DOCUMENTS)):
                    distinct = [document for document, first in chunk if first]
                    kept = distinct
                    if topics and distinct:
                        kept = list(itertools.compress(distinct, topics.keeps([each["text"] for each in distinct])))
                    counts.update(
                        repeated=len(chunk) - len(distinct), off_topic=len(distinct) - len(kept), kept=len(kept)
                    )
                    lines.writelines(json.dumps(document, ensure_ascii=False) + "\n" for document in kept)
            (self.output / _output_name(number)).upload(file)
        (self.work_dir / f"{number}.json").write_json({"counts": counts, "leftovers": asdict(report)})
        return True


def documents_in(
    partition: Partition, settings: Corpus, group: str | None, report: ReadReport
) -> Iterator[tuple[Document, bool]]:
    """Yield each document with the cells that are kept, and whether it passes `settings.where`."""
    groups = [Column("data.split.group", (group,))] if group else []
    kept = [Column("corpus.keep", (name,)) for name in settings.keep]
    wanted = {Column("corpus.where", (name,)): comparable_values(values) for name, values in settings.where.items()}
    columns = [*groups, *kept, *wanted]
    for text, cells in partition.rows(report, columns, may_be_empty=True):
        found = dict(zip(columns, cells, strict=True))
        document: Document = {"text": text} | {column.names[0]: found[column] for column in kept}
        document |= {column.names[0]: str(found[column]) if found[column] else None for column in groups}
        document["text"] = text
        yield document, all(values.intersection(comparable_values(found[column])) for column, values in wanted.items())


def _output_name(number: int) -> str:
    return f"part-{number:05d}{STAGE_OUTPUT_SUFFIX}"
