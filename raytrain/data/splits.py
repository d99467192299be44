"""Choosing the records to hold out, and finding texts that are in two splits. The index is on disk to save memory."""

import functools
import hashlib
import sqlite3
from collections.abc import Iterable, Iterator
from pathlib import Path

from raytrain.config.data import Split
from raytrain.data.records import Record

SPLITS = ("train", "dev", "test")
POOL = "pool"
"""The unlabelled texts of a distillation job are indexed as a split of this name."""


def text_hash(seed: int, text: str) -> int:
    """Return a hash that is the same for texts that differ only in letter case and spacing."""
    return _hash(seed, " ".join(text.casefold().split()))


def record_hash(record: Record, seed: int = 0) -> int:
    """Return a hash of a record's texts. With no spaces at all, a sentence split into words equals its raw form."""
    return _hash(seed, "".join(f"{record.text} \0 {record.pair or ''}".casefold().split()))


def _hash(seed: int, text: str) -> int:
    content = f"{seed}\0{text}".encode(errors="surrogatepass")
    return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest(), signed=True)


def stratify(groups: Iterable[tuple[int, int]], shares: dict[str, float]) -> Iterator[str]:
    """Yield the split of each (stratum, size) group. The groups come shuffled, with each stratum's together.

    A group goes to the split that is furthest behind its share, so every stratum is divided in proportion and what
    one cannot divide is carried into the next. The first group of a stratum trains, so that no label is only held out.
    """
    assigned = dict.fromkeys(shares, 0)
    total = 0
    previous_stratum = None
    for stratum, size in groups:
        total += size
        behind = {name: share * total - assigned[name] for name, share in shares.items()}
        empty = [name for name in shares if not assigned[name]]
        if stratum != previous_stratum:
            name = "train"
        elif empty:
            name = empty[0]
        else:
            name = max(behind, key=behind.__getitem__)
        assigned[name] += size
        previous_stratum = stratum
        yield name


class SplitIndex:
    """An SQLite table with each record's split and hashes, in reading order.

    Records with the same `unit` stay in one split. That is their group, or else their text.
    """

    def __init__(self, folder: Path, split: Split) -> None:
        self._split = split
        self._hash = functools.partial(_hash, split.seed)
        self._db = sqlite3.connect(folder / "index.sqlite")
        self._db.executescript(
            """PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF;
            CREATE TABLE records (split TEXT, text INTEGER, unit INTEGER, stratum INTEGER, bare INTEGER, draw INTEGER);
            CREATE TABLE assigned (unit INTEGER PRIMARY KEY, split TEXT);"""
        )

    def add(self, split: str, record: Record, stratum: str, group: str | None) -> None:
        words = f"{record.text} \0 {record.pair or ''}".casefold().split()
        text = self._hash(" ".join(words))
        bare = record_hash(record, self._split.seed)
        unit = text if group is None else self._hash(group)
        row = split, text, unit, self._hash(stratum), bare, self._hash(f"limit {text}")
        self._db.execute("INSERT INTO records VALUES (?, ?, ?, ?, ?, ?)", row)

    def hold_out(self) -> None:
        """Move whole groups from train to dev and test."""
        held_out = {name: share for name in ("dev", "test") if (share := getattr(self._split, name))}
        if not held_out:
            return
        # The hashes are seeded, so their order is the shuffle. A group of mixed labels counts under one of them.
        self._db.execute(
            """CREATE TABLE units AS SELECT unit, MIN(stratum) AS stratum, COUNT(*) AS size
            FROM records WHERE split = 'train' GROUP BY unit ORDER BY 2, 1"""
        )
        names = stratify(
            self._db.execute("SELECT stratum, size FROM units ORDER BY rowid"),
            {"train": 1 - sum(held_out.values())} | held_out,
        )
        units = (unit for (unit,) in self._db.execute("SELECT unit FROM units ORDER BY rowid"))
        self._db.executemany("INSERT INTO assigned VALUES (?, ?)", zip(units, names, strict=True))
        self._db.execute(
            "UPDATE records SET split = (SELECT split FROM assigned WHERE unit = records.unit) WHERE split = 'train'"
        )

    def limit(self, count: int) -> None:
        """Keep `count` training records, and mark the others as `left_out`. Call this after `hold_out`.

        All records stand in one order, so a smaller sample is part of a larger. Each stratum's first record comes at
        the start, and its others are spread evenly along the order. Where a record stands in its file does not count.
        """
        self._db.execute(
            """UPDATE records SET split = 'left_out' WHERE rowid IN (
                SELECT id FROM (
                    SELECT rowid AS id, draw, COUNT(*) OVER (PARTITION BY stratum) AS size,
                        ROW_NUMBER() OVER (PARTITION BY stratum ORDER BY draw, rowid) AS place
                    FROM records WHERE split = 'train')
                ORDER BY CASE place WHEN 1 THEN 0 ELSE (place - 0.5) / size END, size DESC, draw LIMIT -1 OFFSET ?)""",
            (count,),
        )

    def filter_pool(self) -> None:
        """Mark the pool's texts that are in dev or test as `held_out`, and repeats as `repeated`.

        Call this after `hold_out` and `limit`.
        """
        self._db.executescript(
            f"""UPDATE records SET split = 'held_out'
            WHERE split = '{POOL}' AND bare IN (SELECT bare FROM records WHERE split IN ('dev', 'test'));
            UPDATE records SET split = 'repeated'
            WHERE split = '{POOL}'
            AND rowid NOT IN (SELECT MIN(rowid) FROM records WHERE split != 'left_out' GROUP BY bare);"""
        )

    def splits(self) -> Iterator[str]:
        """Yield the split of each record, in the order in which they were added."""
        return (split for (split,) in self._db.execute("SELECT split FROM records ORDER BY rowid"))

    def overlap(self, name: str) -> int:
        """Count the records of a held-out split whose text is also in train, ignoring case and spacing."""
        query = """SELECT COUNT(*) FROM records
            WHERE split = ? AND text IN (SELECT text FROM records WHERE split = 'train')"""
        return int(self._db.execute(query, (name,)).fetchone()[0])

    def close(self) -> None:
        self._db.close()
