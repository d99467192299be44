"""Choosing a corpus's documents, piece by piece. What is done of it is in storage, and is not done again."""

import functools
import itertools
import json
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
from raytrain.data.executor import Executor, work_through
from raytrain.data.io.reading import ReadReport, sample_evenly
from raytrain.data.io.sources import OWN_ENDING
from raytrain.data.labelled.splits import text_hash
from raytrain.storage import Location

if TYPE_CHECKING:
    from raytrain.data.corpus.topics import TopicModel

_SAMPLED_PIECES = 16
_AT_A_TIME = 2000

Document = dict[str, Any]


@dataclass(frozen=True)
class Cleaning:
    settings: Corpus
    group: str | None
    """A column to carry along."""
    notes: Location
    output: Location

    def run(
        self, pieces: Sequence[Partition], topics: "TopicModel | None", spread: Executor, heard: Callable[[str], None]
    ) -> tuple[Counter[str], ReadReport]:
        """How many documents were read, were kept, and were left out for each reason."""

        def through(doing: str, ending: str, work: Callable[[tuple[int, Partition]], bool]) -> None:
            def left() -> list[tuple[int, Partition]]:
                stored, written = set(self.notes.files()), set(self.output.files())
                done = {n for n in range(len(pieces)) if f"{n}.{ending}" in stored}
                # A driver may have died while it moved the output into place.
                done = {n for n in done if ending != "json" or _part(n) in written}
                return [(number, piece) for number, piece in enumerate(pieces) if number not in done]

            work_through(
                lambda: work, left, spread, lambda n: heard(f"{doing}: {len(pieces) - n} of {len(pieces)} pieces")
            )

        if self.settings.deduplicate:
            through("finding duplicates", "hashes", self._hash)
            self._mark_repeats(len(pieces), heard)
        through("choosing documents", "json", functools.partial(self._write, topics))
        counts, leftovers = Counter[str](), ReadReport()
        for note in ((self.notes / f"{number}.json").read_json() for number in range(len(pieces))):
            counts.update(note["counts"])
            leftovers.take_in(ReadReport(**note["leftovers"]))
        return counts, leftovers

    def sample(self, pieces: Sequence[Partition], size: int) -> list[str]:
        """Distinct texts, drawn evenly from some of the pieces."""
        chosen = pieces[:: -(-len(pieces) // _SAMPLED_PIECES)]
        texts = (each["text"] for piece in chosen for each in self._passing(piece, Counter(), ReadReport()))
        return list(dict.fromkeys(sample_evenly(texts, size)))

    def _passing(self, piece: Partition, counts: Counter[str], leftovers: ReadReport) -> Iterator[Document]:
        """Those that pass the tests which need no other document."""
        for text, group in piece.documents(leftovers, self.group, may_be_empty=True):
            counts["read"] += 1
            document: Document = {"text": text} | ({self.group: group} if self.group else {})
            if self.settings.tldr and (pair := post_and_summary(text)):
                document["text"], document["target"] = pair
            words = len(document["text"].split())
            if self.settings.tldr and "target" not in document:
                counts["no_summary"] += 1
            elif words < max(self.settings.min_words, 1):
                counts["too_short"] += 1
            elif words > (self.settings.max_words or words):
                counts["too_long"] += 1
            else:
                yield document
        leftovers.refuse_bad_rows(piece.reading)

    def _hash(self, task: tuple[int, Partition]) -> bool:
        number, piece = task
        if piece.is_in_reach:
            hashes = (text_hash(0, each["text"]) for each in self._passing(piece, Counter(), ReadReport()))
            (self.notes / f"{number}.hashes").write(np.fromiter(hashes, "<i8").tobytes())
        return piece.is_in_reach

    def _mark_repeats(self, pieces: int, heard: Callable[[str], None]) -> None:
        """The first of equal texts stays. What has been seen is kept on disk, so that memory stays flat."""
        if (self.notes / f"{pieces - 1}.firsts").is_file():
            return
        with (
            tempfile.TemporaryDirectory(prefix="raytrain-") as folder,
            closing(sqlite3.connect(f"{folder}/seen")) as seen,
        ):
            seen.executescript("PRAGMA journal_mode = OFF; CREATE TABLE seen (hash INTEGER PRIMARY KEY);")
            for number in range(pieces):
                heard(f"comparing: {number} of {pieces} pieces")
                hashes = np.frombuffer((self.notes / f"{number}.hashes").read() or b"", "<i8").tolist()
                firsts = (seen.execute("INSERT OR IGNORE INTO seen VALUES (?)", (each,)).rowcount for each in hashes)
                (self.notes / f"{number}.firsts").write(bytes(firsts))

    def _write(self, topics: "TopicModel | None", task: tuple[int, Partition]) -> bool:
        (number, piece), counts, leftovers = task, Counter[str](), ReadReport()
        firsts = (self.notes / f"{number}.firsts").read()
        if not piece.is_in_reach or (self.settings.deduplicate and firsts is None):
            return False
        marked = zip(
            self._passing(piece, counts, leftovers), itertools.chain(firsts or (), itertools.repeat(1)), strict=False
        )
        with tempfile.TemporaryDirectory(prefix="raytrain-") as folder:
            with (file := Path(folder, "part")).open("w", encoding="utf-8") as lines:
                while chunk := list(itertools.islice(marked, _AT_A_TIME)):
                    distinct = [document for document, first in chunk if first]
                    kept: Any = distinct
                    if topics and distinct:
                        kept = list(itertools.compress(distinct, topics.keeps([each["text"] for each in distinct])))
                    counts.update(
                        repeated=len(chunk) - len(distinct), off_topic=len(distinct) - len(kept), kept=len(kept)
                    )
                    lines.writelines(json.dumps(document, ensure_ascii=False) + "\n" for document in kept)
            (self.output / _part(number)).upload(file)
        (self.notes / f"{number}.json").write_json({"counts": counts, "leftovers": asdict(leftovers)})
        return True


def _part(number: int) -> str:
    return f"part-{number:05d}{OWN_ENDING}"
