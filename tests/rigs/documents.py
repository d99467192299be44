"""Workbooks and PDFs, made as their usual writers make them, and a way to read any file as a task does."""

import io
import zipfile

import openpyxl
import pypdf
from pypdf.generic import DecodedStreamObject, DictionaryObject, NameObject

from raytrain.config.data import ReadOptions
from raytrain.data.io.reading import ReadReport, read_records
from raytrain.data.io.sources import find_sources
from raytrain.data.records import Column
from raytrain.tasks import task_class

SCAN = b"q 600 0 0 800 0 0 cm BI /W 2 /H 2 /BPC 8 /CS /G ID abcd EI Q"


class Reader:
    """After a call, `leftovers` has what was left out, and `kept` the cells of `keep`."""

    def __init__(self, project):
        self._project = project

    def __call__(self, name, content=None, task="classification", labelled=True, keep=(), rules=2, **keys):
        if isinstance(task, str):
            cls = task_class(task)
            task = cls(None, cls.Options(), data_rules=rules)
        path = self._project.folder / name if content is None else self._project.write(name, content)
        reading, self.leftovers, also = ReadOptions(**keys), ReadReport(), [Column("--keep", (each,)) for each in keep]
        found = list(read_records(find_sources([str(path)]), task, reading, self.leftovers, labelled, also))
        self.leftovers.refuse_bad_rows(reading)
        self.kept = [cells for _, cells in found]
        return [(record.text, record.answer) for record, _ in found]

    @property
    def findings(self):
        return "\n".join(self.leftovers.findings)


def workbook(change=None, **sheets):
    """A cell is a value, or a value with its format code."""
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row, cells in enumerate(rows, 1):
            for column, cell in enumerate(cells, 1):
                made = sheet.cell(row, column, cell[0] if isinstance(cell, tuple) else cell)
                if isinstance(cell, tuple):
                    made.number_format = cell[1]
    if change:
        change(book)
    book.save(sink := io.BytesIO())
    return sink.getvalue()


def with_part(archive, name, change):
    with zipfile.ZipFile(io.BytesIO(archive)) as old, zipfile.ZipFile(sink := io.BytesIO(), "w") as new:
        for part in old.namelist():
            new.writestr(part, change(old.read(part)) if part == name else old.read(part), zipfile.ZIP_DEFLATED)
    return sink.getvalue()


def pdf(*pages, password=None):
    """A page is its lines of text, or the bytes of its drawing commands."""

    def names(**entries):
        return DictionaryObject({NameObject(f"/{key}"): value for key, value in entries.items()})

    writer = pypdf.PdfWriter()
    font = names(Type=NameObject("/Font"), Subtype=NameObject("/Type1"), BaseFont=NameObject("/Helvetica"))
    for content in pages:
        if isinstance(content, str):
            lines = " ".join(f"({line}) Tj T*" for line in content.splitlines())
            content = f"BT /F1 12 Tf 14 TL 72 700 Td {lines} ET".encode("latin-1")
        page, stream = writer.add_blank_page(600, 800), DecodedStreamObject()
        stream.set_data(content)
        page[NameObject("/Resources")] = names(Font=names(F1=font))
        page.replace_contents(stream.flate_encode())
    if password is not None:
        writer.encrypt(password, "owner", algorithm="AES-128")
    writer.write(sink := io.BytesIO())
    return sink.getvalue()
