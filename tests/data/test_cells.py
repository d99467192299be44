"""Lists and mappings that a program wrote into a cell of text."""

import csv
import json

import numpy as np
import pytest

from raytrain.data.cells import parse_cell
from raytrain.data.records import BadRow

AWKWARD = [
    "it's",
    'say "no"',
    "a, b",
    "both ' and \"",
    "two\nlines",
    "back\\slash",
    "\U0001f600",
    "\x85\u200b",
    "]",
    "",
]


@pytest.mark.parametrize(
    "write",
    [
        repr,
        json.dumps,
        lambda x: repr(tuple(x)),
        lambda x: str(np.array(x)),
        lambda x: repr(np.array(x)),
        lambda x: repr(np.array(x, dtype=object)),
        lambda x: repr(list(np.array(x))),
    ],
)
def test_each_way_of_writing_a_list_gives_it_back(write):
    assert parse_cell(write(AWKWARD * 5)) == AWKWARD * 5
    assert parse_cell(write(["one"])) == ["one"]


@pytest.mark.parametrize(
    ("cell", "value"),
    [
        ("[]", []),
        ("set()", []),
        ("{}", {}),
        ("{'a', 'b'}", ["a", "b"]),
        (" [ 0  1 10]\n", ["0", "1", "10"]),
        ("[0. 1.]", ["0.", "1."]),
        ("[ True False]", ["true", "false"]),
        ("[np.int64(3), np.True_, nan, None, null]", ["3", "true", None, None, None]),
        ("[(0, 5, 'PER')]", [["0", "5", "PER"]]),
        ("[list(['a']) list([])]", [["a"], []]),
        ("[{'a': 1}\n {'a': -2e3}]", [{"a": "1"}, {"a": "-2e3"}]),
        ("{'text': array([], dtype=object), 'at': array([7], dtype=int32)}", {"text": [], "at": ["7"]}),
    ],
)
def test_scalars_come_out_as_from_a_json_file(cell, value):
    assert parse_cell(cell) == value


@pytest.mark.parametrize(
    "cell",
    [
        None,
        ["[1]"],
        "",
        "12",
        "'a'",
        "[sic]",
        "[1] and [2]",
        "[...]",
        "(1)",
        "(1,000)",
        "(see 1, 2)",
        "['a''b']",
        "['a'",
        "[1,,2]",
        "[1)",
        "[1: 2]",
        "{1: 2, 3}",
        "[1, 2, 3, ...]",
        "[1-2]",
        "[1.2.3]",
        "[" * 100000 + "]" * 100000,
    ],
    ids=lambda cell: str(cell)[:20],
)
def test_anything_else_stays_as_it_is(cell):
    assert parse_cell(cell) == cell


@pytest.mark.parametrize("write", [str, repr])
def test_an_array_that_numpy_shortened_is_refused(write):
    with pytest.raises(BadRow, match="cut short"):
        parse_cell(write(np.arange(2000)))


def test_what_datasets_writes_is_read(tmp_path):
    from datasets import Dataset

    row = {
        "words": AWKWARD * 4,
        "answers": {"text": ["a", "b"], "answer_start": [1, 20]},
        "spans": [{"at": [1, 2]}] * 2,
    }
    Dataset.from_list([row]).to_csv(tmp_path / "a.csv")
    with (tmp_path / "a.csv").open(newline="", encoding="utf-8") as stream:
        (cells,) = csv.DictReader(stream)
    assert {name: parse_cell(cell) for name, cell in cells.items()} == json.loads(json.dumps(row), parse_int=str)
