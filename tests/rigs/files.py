"""Files that are read as a task would read them, with no model, and files that are past a limit."""

import csv
import gzip
import io

from raytrain.config.data import ReadOptions
from raytrain.data.io.reading import ReadReport, read_records
from raytrain.data.io.sources import find_sources
from raytrain.data.records import Column


class Reader:
    """`read("a.csv", content, task)` gives records. `notes` and `kept` are then those of that file."""

    def __init__(self, project):
        self._project, self.notes, self.kept = project, [], []

    def __call__(self, name, content=None, task="classification", rules=2, labelled=True, keep=(), **keys):
        from raytrain.tasks import task_class

        path = self._project.folder / name if content is None else self._project.write(name, content)
        cls, reading, leftovers = task_class(task), ReadOptions(**keys), ReadReport()
        also = [Column("--keep", (name,)) for name in keep]
        parser = cls(None, cls.Options(), data_rules=rules)
        found = list(read_records(find_sources([str(path)]), parser, reading, leftovers, labelled, also))
        leftovers.refuse_bad_rows(reading)
        self.notes, self.kept = leftovers.notes, [cells for _, cells in found]
        return [record for record, _ in found]

    def answers(self, *given, **keys):
        return [record.answer for record in self(*given, **keys)]


def table(*rows):
    text = io.StringIO()
    csv.writer(text).writerows(rows)
    return text.getvalue()


def labelled_table(*cells, column="label"):
    return table(("text", column), *((f"case {number}", cell) for number, cell in enumerate(cells)))


def packed(head, body, megabytes, tail=""):
    """Gzip members follow one another, so a megabyte is compressed only once."""
    block = gzip.compress((body * (10**6 // len(body))).encode())
    return gzip.compress(head.encode()) + block * megabytes + gzip.compress(tail.encode())
