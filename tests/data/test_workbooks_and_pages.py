import datetime
import re

import pytest

from raytrain import InputError
from raytrain.data.io.formats.number_formats import format_number, format_time
from tests.rigs.documents import SCAN, Reader, pdf, with_part, workbook

HEADER = ["Text", "Label"]
ROWS = [["Late fee", "billing"], ["Lost card", "cards"]]
RECORDS = [tuple(row) for row in ROWS]
SHEET = "xl/worksheets/sheet1.xml"


@pytest.fixture
def read(project):
    return Reader(project)


def test_a_table_is_found_below_titles_and_among_sheets(read):
    rows = [[], ["Complaints, March"], [], [None, *HEADER], [None, *ROWS[0]], [], [None, *HEADER], [None, *ROWS[1]]]
    assert read("a.xlsx", workbook(About=[["Made by finance"]], March=rows)) == RECORDS
    assert [note.partition(", ")[2] for note in read.leftovers.notes] == [
        "sheet March, row 2: passed over, as it is above the header",
        "sheet March, row 7: passed over, as it repeats the header",
    ]


def test_the_job_chooses_among_sheets(read):
    content = workbook(**{"2025": [HEADER, ROWS[0]], "2026": [HEADER, ROWS[1]]})
    with pytest.raises(InputError, match=r"'2025', '2026'\. Name one in data.sheet"):
        read("a.xlsx", content)
    assert read("a.xlsx", sheet=2026) == RECORDS[1:]
    with pytest.raises(InputError, match="has no sheet 'May'"):
        read("a.xlsx", sheet="May")


def test_a_sheet_with_no_header(read):
    with pytest.raises(InputError, match=r"no 'text' among .* data.columns"):
        read("a.xlsx", workbook(Sheet=ROWS))
    assert read("a.xlsx", columns=("text", "label")) == RECORDS


def test_cells_are_as_excel_shows_them(read):
    cells = [1.0, 0.1 + 0.2, (7, "000"), True, (datetime.date(2026, 3, 1), "dd/mm/yyyy"), "007", "a_x000D_b"]
    found = read("a.xlsx", workbook(Sheet=[HEADER, *([cell, "a"] for cell in cells)]))
    assert [text for text, _ in found] == ["1", "0.3", "007", "TRUE", "01/03/2026", "007", "a\rb"]


def test_a_number_to_be_learnt_keeps_its_digits(read):
    rows = [HEADER, [(0.125, "0%"), (0.125, "0%")], ["Sum", (1234.567, '"$"#,##0.00')]]
    assert read("a.xlsx", workbook(Sheet=rows), "regression") == [("13%", 0.125), ("Sum", 1234.567)]


@pytest.mark.parametrize(
    ("value", "code", "expected"),
    [
        (250.1, "0.00", "250.10"),
        (2.675, "0.00", "2.68"),
        (1234567, "#,##0", "1,234,567"),
        (1234567, '0.0,,"M"', "1.2M"),
        (-1234.5, "#,##0.00_);[Red](#,##0.00)", "(1,234.50)"),
        (-5, "[$€-407]0.00", "-€5.00"),
        (12.5, '_("$"* #,##0.00_)', "$12.50"),
        (12345678, "000-00-0000", "012-34-5678"),
        (0.5, ".00", ".50"),
        (0.256, "0.0%", "25.6%"),
        (1.5, "# ?/?", "1.5"),
        (42, "@", "42"),
    ],
)
def test_number_formats(value, code, expected):
    assert format_number(value, code) == expected


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("mm-dd-yy", "2026-03-01"),
        ("d-mmm-yy", "1-Mar-26"),
        ("[$-F800]dddd\\,\\ mmmm\\ dd\\,\\ yyyy", "Sunday, March 01, 2026"),
        ("yyyy-mm-dd h:mm:ss", "2026-03-01 14:05:09"),
        ("h:mm AM/PM", "2:05 PM"),
        ("mm:ss", "05:09"),
    ],
)
def test_date_formats(code, expected):
    assert format_time(datetime.datetime(2026, 3, 1, 14, 5, 9), code) == expected


def test_a_merged_cell_belongs_to_each_of_its_rows(read):
    rows = [HEADER, ["One", "a"], ["Two"], ["Three"]]
    content = workbook(lambda book: book["Sheet"].merge_cells("B2:B3"), Sheet=rows)
    assert read("a.xlsx", content, "multi_label") == [("One", ["a"]), ("Two", ["a"]), ("Three", [])]


def test_a_formula_gives_its_stored_result(read):
    content = workbook(Sheet=[HEADER, ["Sum", "=1+1"]])
    with pytest.raises(InputError, match="row 2: a formula has never been calculated"):
        read("a.xlsx", content, "multi_label")
    calculated = with_part(content, SHEET, lambda xml: re.sub(rb"<v ?/>|<v></v>", b"<v>2</v>", xml))
    assert read("a.xlsx", calculated) == [("Sum", "2")]
    with pytest.raises(InputError, match="row 2: a cell shows an error"):
        read("a.xlsx", workbook(Sheet=[HEADER, ["Sum", "#N/A"]]))


def test_rows_beyond_the_stated_size_of_a_sheet_are_read(read):
    content = with_part(workbook(Sheet=[HEADER, *ROWS]), SHEET, lambda xml: xml.replace(b"A1:B3", b"A1:A1"))
    assert read("a.xlsx", content) == RECORDS


def test_a_workbook_that_unpacks_to_too_much_is_refused(read, monkeypatch):
    content = workbook(Sheet=[HEADER, *ROWS])
    with pytest.raises(InputError, match="unpacks to over 200 times its size"):
        read("a.xlsx", with_part(content, SHEET, lambda xml: xml.replace(b"</row>", b"<c/>" * 3_000_000, 1)))
    monkeypatch.setattr("raytrain.data.io.formats.xlsx._SMALL_BYTES", 1 << 20)
    cells = b"".join(b"<c><v>%d</v></c>" % number for number in range(150_000))
    with pytest.raises(InputError, match="a row of over 1 MB"):
        read("a.xlsx", with_part(content, SHEET, lambda xml: xml.replace(b"</row>", cells, 1)))
    monkeypatch.setattr("raytrain.data.io.formats.xlsx.MAX_UNPACKED_BYTES", 1 << 20)
    with pytest.raises(InputError, match="unpacks to over 1 MB"):
        read("a.xlsx", with_part(content, SHEET, lambda xml: xml + b" " * (1 << 20)))


@pytest.mark.parametrize(
    ("name", "content", "keys", "reason"),
    [
        ("a.xlsx", b"\xd0\xcf\x11\xe0", {}, "has a password"),
        ("a.xls", b"\xd0\xcf\x11\xe0", {}, "Save it as .xlsx or CSV"),
        ("a.xlsx", b"PK\x03\x04", {}, "damaged, or is not an Excel workbook"),
        ("a.xlsx", b"PK\x03\x04", {"format": "csv"}, "is an Excel workbook, not csv"),
    ],
)
def test_a_spreadsheet_that_cannot_be_read_is_named_for_what_it_is(read, name, content, keys, reason):
    with pytest.raises(InputError, match=reason):
        read(name, content, **keys)


PAGE = """<!DOCTYPE html><html><head><title>Tab</title><style>p {color: red}</style></head><body>
<script>var secret = 1;</script><div style="display: none"><p>Unseen</p></div><!-- note -->
<h1>Lease</h1><p style="margin-left: 99999999px">The <b>ten</b>ant&nbsp;pays
   &euro;<ix:nonFraction>500</ix:nonFraction>.<br>Monthly.</p>
<table><tr><th>Rent</th><td>500</td></tr><tr><td>Fee</td><td>20</td></tr></table></body></html>"""


def test_html_is_the_text_that_a_browser_shows(read):
    text = "Lease\n\nThe tenant pays €500.\nMonthly.\n\nRent 500\nFee 20"
    assert read("a.html", PAGE, "mlm") == [(text, None)]
    assert [part for part, _ in read("a.html", task="mlm", unit="paragraph")] == text.split("\n\n")


@pytest.mark.parametrize(
    ("content", "keys"),
    [
        ("<p>Café “x”".encode(), {}),
        ('<meta http-equiv=Content-Type content="text/html; charset=ISO-8859-1"><p>Café “x”'.encode("cp1252"), {}),
        ('<?xml version="1.0" encoding="utf-8"?><html><body>Café “x”</body></html>'.encode(), {}),
        ("<p>Café “x”".encode("utf-16"), {"encoding": "utf-16"}),
        (("<font>" * 1500 + "Café “x”").encode(), {}),
        ("<html><body>Café</body></html> “x”".encode(), {}),
    ],
    ids=["plain", "declared", "xhtml", "named", "unclosed", "after the end"],
)
def test_html_as_programs_save_it(read, content, keys):
    [(text, _)] = read("a.htm", content, "mlm", **keys)
    assert text.split() == ["Café", "“x”"]


@pytest.mark.parametrize("depth", [1500, 5000])
def test_html_is_never_cut_short_in_silence(read, depth):
    with pytest.raises(InputError, match="nested too deeply"):
        read("a.html", "<p>Start</p>" + "<div>" * depth + "End", "mlm")


def test_a_folder_of_documents_names_and_labels_each(project, read):
    project.write("docs/lease/a.html", "<p>Rent is due</p>")
    project.write("docs/lease/b.PDF", pdf("Page one\nline two", "", "Page three"))
    project.write("docs/loan/a.pdf", pdf("Restricted, but open", password=""))
    assert read("docs", keep=("file",)) == [
        ("Rent is due", "lease"),
        ("Page one\nline two\n\nPage three", "lease"),
        ("Restricted, but open", "loan"),
    ]
    assert not read.leftovers.notes
    project.write("docs/loan/empty.html", "")
    assert read("docs", task="ner", labelled=False, keep=("file",))[-1] == ("", None)
    assert read.kept == [["lease/a.html"], ["lease/b.PDF"], ["loan/a.pdf"], ["loan/empty.html"]]


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: pdf(SCAN, SCAN), "pictures and no text, as a scan does"),
        (lambda: pdf("Secret", password="open"), "the PDF is encrypted"),
        (lambda: pdf("Cut short")[:200], "damaged, or is not a PDF"),
        (lambda: pdf(b"q Q " * 3_000_000), "unpacks to over 10 MB"),
    ],
)
def test_a_pdf_that_cannot_be_read_is_a_bad_row(read, make, reason):
    with pytest.raises(InputError, match=reason):
        read("a.pdf", make(), "mlm")
    assert read("a.pdf", task="mlm", bad_rows="skip") == []


def test_scanned_pages_among_others_are_noted(read):
    assert read("a.pdf", pdf("Cover", SCAN, SCAN), "mlm") == [("Cover", None)]
    assert "2 of its 3 pages, first page 2, have pictures and no text" in read.leftovers.notes[0]
