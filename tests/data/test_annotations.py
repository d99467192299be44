import gzip
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from raytrain import InputError
from raytrain.commands.check import check_jobs
from raytrain.data.io.adjudication import majority
from raytrain.data.io.agreement import Agreement
from raytrain.data.io.reading import PlainText
from raytrain.data.records import Column, Record
from tests.rigs import corpora
from tests.rigs.documents import Reader
from tests.rigs.project import run

TEXT = "Ada met Bob in Oslo"
ADA, BOB, OSLO = [0, 3, "PER"], [8, 11, "PER"], [15, 19, "LOC"]


@pytest.fixture
def read(project):
    return Reader(project)


class Linking(PlainText):
    """Its answer is the cells that a task on relations is given."""

    def columns(self, reading, labelled):
        columns = super().columns(reading, labelled) | {"entities": Column("data.label", ("entities",))}
        return columns | ({"answer": Column.named("data.label", reading.label, "relations")} if labelled else {})

    def parse(self, cells, labelled):
        return Record(cells["text"], answer=(cells["entities"], cells.get("answer")))


def span(entity, field="label", **more):
    start, end, label = entity
    value = {"start": start, "end": end, "text": TEXT[start:end], "labels": [label]}
    return {"id": f"s{start}", "type": "labels", "from_name": field, "to_name": "text", "value": value} | more


def choice(*labels, field="topic"):
    return {"type": "choices", "from_name": field, "to_name": "text", "value": {"choices": list(labels)}}


def link(head, tail, direction="right"):
    ends = {"from_id": f"s{head[0]}", "to_id": f"s{tail[0]}"}
    return {"type": "relation", "labels": ["met"], "direction": direction} | ends


def work(*results, by=1, **more):
    return {"completed_by": by, "result": list(results), "was_cancelled": False} | more


def studio(*tasks, key="annotations", data=None):
    return json.dumps([{"id": n, "data": data or {"text": TEXT}, key: list(works)} for n, works in enumerate(tasks)])


def card(text=TEXT, answer="accept", by=None, spans=None, **more):
    marks = {} if spans is None else {"spans": [{"start": a, "end": b, "label": label} for a, b, label in spans]}
    return {"text": text, "_input_hash": len(text), "_session_id": by, "answer": answer} | marks | more


def answers(records):
    return [answer for _, answer in records]


PUBTATOR = "7|t|Ada met\n7|a|Bob in Oslo\n7\t0\t3\tAda\tPER\tP1\n7\t15\t19\tOslo\tLOC\tL1|L2\n7\tVisit\tP1\tL1\n"
OFFSETS = [{"id": n, "start_offset": a, "end_offset": b, "label": label} for n, (a, b, label) in enumerate([ADA, OSLO])]
TOKENS = [{"text": word, "id": n} for n, word in enumerate(TEXT.split())]
ENTITIES = {
    "studio.json": studio([work(span(ADA), span(OSLO), choice("trip"))]),
    "completions.json": studio([{"result": [span(ADA), span(OSLO)]}], key="completions"),
    "one_task.json": json.dumps(json.loads(studio([work(span(ADA), span(OSLO))]))[0], indent=2),
    "other_name.json": studio([work(span(ADA, "people"), span(OSLO, "places"))], data={"body": TEXT, "tags": ["a"]}),
    "min.json": json.dumps([{"text": TEXT, "id": 1, "ner": [span(ADA)["value"], span(OSLO)["value"]]}]),
    "prodigy.jsonl": [card(spans=[ADA, OSLO], tokens=TOKENS)],
    "doccano.jsonl": [{"id": 1, "text": TEXT, "label": [ADA, OSLO], "Comments": []}],
    "doccano_data.jsonl": [{"id": 1, "data": TEXT, "label": [ADA, OSLO]}],
    "doccano_relations.jsonl": [{"id": 1, "text": TEXT, "entities": OFFSETS, "relations": []}],
    "doccano_first.jsonl": [{"id": 1, "text": TEXT, "annotations": [each | {"user": 2} for each in OFFSETS]}],
    "articles.txt": f"\n{PUBTATOR}\n",
    "windows.txt": "\ufeff" + PUBTATOR.replace("\n", "\r\n"),
    "articles.pubtator.gz": gzip.compress(PUBTATOR.encode()),
}


@pytest.mark.parametrize("name", ENTITIES)
def test_every_tool_gives_the_same_entities(read, name):
    assert read(name, ENTITIES[name], "ner") == [(TEXT, [ADA, OSLO])]
    assert not read.findings
    assert read(name, task="ner", labelled=False) == [(TEXT, None)]


LABEL = "Billing, late"
LABELS = {
    "studio.json": studio([work(choice(LABEL), span(ADA))], data={"text": TEXT, "label": "a model's guess"}),
    "min.json": json.dumps([{"text": TEXT, "id": 1, "label": LABEL, "ward": "3", "annotator": 1, "annotation_id": 4}]),
    "choice.jsonl": [card(accept=[LABEL], options=[{"id": LABEL, "text": "Bills"}])],
    "numbered.jsonl": [card(accept=[2], options=[{"id": 2, "text": LABEL}])],
    "doccano.jsonl": [{"text": TEXT, "label": [LABEL]}],
    "intents.jsonl": [{"text": TEXT, "entities": [ADA], "cats": [LABEL]}],
    "first.jsonl": [{"text": TEXT, "annotations": [{"label": LABEL, "user": 1}], "annotation_approver": None}],
}


@pytest.mark.parametrize("name", LABELS)
def test_every_tool_gives_the_same_label(read, name):
    assert read(name, LABELS[name]) == [(TEXT, LABEL)]
    assert read(name, task="multi_label") == [(TEXT, [LABEL])]


def test_cancelled_rejected_and_unannotated_tasks_are_left_out_and_counted(read):
    content = studio(
        [work(span(BOB), was_cancelled=True), work(span(ADA), by=2)],
        [work(skipped=True)],
        [work(span(BOB), reviews=[{"accepted": False}])],
        [],
        [work()],
    )
    assert answers(read("a.json", content, "ner")) == [[ADA], []]
    for finding in ("cancelled annotations, which are left out: 2.", "rejected annotations, which are left out: 1."):
        assert finding in read.findings
    assert "nobody has annotated, which are left out: 1." in read.findings
    assert len(read("a.json", task="ner", labelled=False)) == len(read("a.json", task="mlm")) == 5


def test_a_dotted_path_does_not_reach_cancelled_work(read):
    content = studio([work(choice("wrong"), was_cancelled=True), work(choice("right"), by=2)])
    keys = {"text": "data.text", "label": "annotations.0.result.0.value.choices.0"}
    assert read("a.json", content, **keys) == [(TEXT, "right")]
    assert read("a.json", rules=1, **keys) == [(TEXT, "wrong")]


def test_the_job_chooses_among_fields(read):
    content = studio([work(choice("a"), choice("b", "c", field="tone"), span(ADA, "people"), span(OSLO, "places"))])
    with pytest.raises(InputError, match=r"several fields.*'tone', 'topic'\. Name one in data.label"):
        read("a.json", content)
    assert answers(read("a.json", label="topic")) == ["a"]
    assert answers(read("a.json", task="multi_label", label="tone")) == [["b", "c"]]
    assert answers(read("a.json", task="ner", label="places")) == [[OSLO]]
    with pytest.raises(InputError, match="no 'typo' among text"):
        read("a.json", task="ner", label="typo")


def test_no_choice_is_no_label_only_where_several_may_be_chosen(read):
    assert answers(read("a.json", studio([work(choice("a"))], [work()]))) == ["a"]
    assert "no label was chosen, which are left out: 1." in read.findings
    assert answers(read("a.json", task="multi_label")) == [["a"], []]


def test_metadata_stays_available(read):
    read("a.json", studio([work(choice("a"))], data={"text": TEXT, "patient": 7}), keep=("patient", "id"))
    assert read.kept == [["7", "0"]]


def test_ratings_and_typed_answers_are_targets(read):
    rating, typed = {"from_name": "stars", "value": {"rating": 4}}, {"from_name": "gist", "value": {"text": ["A trip"]}}
    assert answers(read("a.json", studio([work(rating, typed)]), "regression", target="stars")) == [4.0]
    assert answers(read("a.json", task="summarization", target="gist")) == [["A trip"]]


def test_json_min_has_a_row_for_each_annotator(read):
    rows = [
        {"text": TEXT, "id": 1, "mood": mood, "annotator": n, "annotation_id": n + 1} for n, mood in enumerate("aab")
    ]
    rows.append({"text": "Unseen", "id": 2, "annotator": None, "annotation_id": None})
    assert read("a.json", json.dumps(rows)) == [(TEXT, "a")]
    assert "taken from 'mood'" in read.findings
    assert "nobody has annotated, which are left out: 1." in read.findings


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (studio([work(span(ADA))], data={"text": "/data/upload/1/a.txt"}), "the address of this task's text"),
        (studio([work(span(ADA, type="hypertextlabels"))]), "a span is in HTML"),
        (studio([work(span(ADA), span(BOB, to_name="title"))]), "spans are in several texts"),
        (studio([work({"value": {"start": 0, "end": 3, "labels": []}})]), "the span at 0 to 3 has no label"),
        (studio([work({"value": "Ada's secret"})]), r"not as label_studio writes it, at 0\.result\.0\.value\n"),
    ],
)
def test_spans_that_cannot_be_used_are_bad_rows(read, content, reason):
    with pytest.raises(InputError, match=reason):
        read("a.json", content, "ner")


def test_prodigys_rejected_and_ignored_records_are_not_trained_on(read):
    rows = [card(spans=[ADA]), card(f"{TEXT}!", "reject", spans=[BOB]), card(f"{TEXT}!!", "ignore"), card("Nobody")]
    assert read("a.jsonl", rows, "ner") == [(TEXT, [ADA]), ("Nobody", [])]
    assert "rejected annotations, which are left out: 1." in read.findings
    assert "ignored annotations, which are left out: 1." in read.findings


@pytest.mark.parametrize("keys", [{"rules": 1}, {"format": "jsonl"}])
def test_an_export_that_is_read_as_plain_records_is_noted(read, keys):
    assert answers(read("a.jsonl", [card("One", label="a"), card("Other", "reject", label="b")], **keys)) == ["a", "b"]
    assert "Set data.format: prodigy" in read.leftovers.notes[0]
    assert answers(read("a.jsonl", **(keys | {"format": "prodigy"}))) == ["a"]


def test_a_tool_that_is_named_reads_an_array_under_any_extension(read):
    assert answers(read("a.jsonl", json.dumps([card(spans=[ADA])]), "ner", format="prodigy")) == [[ADA]]


def test_yes_and_no_to_one_label_are_two_classes(read):
    rows = [{"text": text, "label": "SPAM", "answer": text} for text in ("accept", "reject", "ignore")]
    assert answers(read("a.jsonl", rows)) == ["SPAM", "not SPAM"]
    assert answers(read("a.jsonl", label="answer")) == ["accept", "reject"]
    assert answers(read("a.jsonl", task="multi_label")) == [["SPAM"], []]


def test_yes_and_no_to_several_labels_are_gathered_by_text(read):
    verdicts = {"A": "a+ b-", "BB": "a- b-", "CCC": "a-", "DDDD": "b+"}
    rows = [
        card(text, "accept" if each[1] == "+" else "reject", label=each[0])
        for text, given in verdicts.items()
        for each in given.split()
    ]
    assert read("a.jsonl", rows) == [("A", "a"), ("DDDD", "b")]
    assert "labels were all rejected, which are left out: 2." in read.findings
    assert read("a.jsonl", task="multi_label") == [("A", ["a"]), ("BB", []), ("DDDD", ["b"])]
    assert "judged on some labels only, whose other labels count as absent: 1." in read.findings


def test_accepted_suggestions_of_spans_are_gathered_by_text(read):
    verdicts = [("accept", ADA), ("reject", BOB), ("accept", OSLO)]
    rows = [card(answer=answer, spans=[entity], _view_id="ner") for answer, entity in verdicts]
    assert read("a.jsonl", [*rows, card("Ada", "reject", spans=[ADA], _view_id="ner")], "ner") == [(TEXT, [ADA, OSLO])]
    assert "only suggested spans were judged" in read.findings


def test_later_work_replaces_earlier_work_of_the_same_kind(read):
    rows = [card(spans=[BOB], by="kim"), card(spans=[ADA], by="kim", _view_id="ner_manual")]
    rows.insert(1, card(accept=["trip"], by="kim", _view_id="choice"))
    assert answers(read("a.jsonl", rows[::-1], "ner")) == [[BOB]]
    assert answers(read("a.jsonl", rows, "ner")) == [[ADA]]
    assert "did again, which are left out: 1." in read.findings
    assert answers(read("a.jsonl")) == ["trip"]


def test_the_majority_decides_and_agreement_is_reported(read):
    votes = ["aab", "ab", "bb", "a"]
    content = studio(*([work(choice(label), by=n) for n, label in enumerate(labels)] for labels in votes))
    assert answers(read("a.json", content)) == ["a", "b", "b", "a"]
    assert "several annotators: 3, who agree on 1 (Krippendorff's alpha 0.00). The other 2 take" in read.findings
    assert answers(read("a.json", annotators="unanimous")) == ["b", "a"]
    assert "The other 2 are left out" in read.findings


def test_time_breaks_a_tie_and_ground_truth_overrules(read):
    tie = [work(choice("new"), updated_at="2025-02-01"), work(choice("old"), by=2, updated_at="2025-01-01")]
    truth = [work(choice("gold"), ground_truth=True), work(choice("x"), by=2), work(choice("x"), by=3)]
    assert answers(read("a.json", studio(tie, truth))) == ["new", "gold"]
    assert "overrules, which are left out: 2." in read.findings


def test_each_span_is_voted_on(read):
    marked = [[ADA, BOB], [ADA, OSLO], [OSLO]]
    assert answers(read("a.json", studio([work(*map(span, each), by=n) for n, each in enumerate(marked)]), "ner")) == [
        [ADA, OSLO]
    ]
    assert "F1 between annotators 0.40" in read.findings


def test_annotators_may_each_have_a_file(project, read):
    for name, labels in {"ann": ["a", "b"], "bo": ["a", None], "cy": ["b", None]}.items():
        rows = [{"id": n, "text": f"Text {n}", "label": [label] if label else []} for n, label in enumerate(labels)]
        project.write(f"export/{name}.jsonl", rows)
    assert read("export") == [("Text 0", "a"), ("Text 1", "b")]
    assert "several annotators: 1," in read.findings


@given(st.lists(st.frozensets(st.integers(0, 5)), min_size=1, max_size=6))
def test_any_two_things_that_win_were_given_by_one_annotator(given_by_each):
    won = majority(given_by_each)
    assert won >= frozenset.intersection(*given_by_each)
    assert all(any({a, b} <= each for each in given_by_each) for a in won for b in won)


def test_alpha_is_that_of_krippendorffs_own_example():
    agreement = Agreement()
    for unit in ["111", "2232", "3333", "3333", "2222", "1234", "4444", "1121", "2222", "555", "11", "3"]:
        agreement.add([frozenset(value) for value in unit], are_classes=True)
    assert agreement.alpha == pytest.approx(0.743, abs=5e-4)


@pytest.mark.parametrize("start", [16, 14])
def test_doccanos_offsets_may_count_utf16(read, start):
    text = "🎉🎉 We flew to Lisbon on Monday"
    rows = [{"id": 1, "text": text, "label": [[start, start + 6, "LOC"]]}]
    assert answers(read("a.jsonl", rows, "ner")) == [[[14, 20, "LOC"]]]
    assert ("converted from UTF-16" in read.findings) == (start == 16)


def test_doccanos_offsets_count_utf16_where_words_do_not_tell(read):
    assert answers(read("a.jsonl", [{"text": "🎉我去北京玩了", "label": [[4, 6, "LOC"]]}], "ner")) == [[[3, 5, "LOC"]]]


@pytest.mark.parametrize(
    ("row", "task", "expected"),
    [
        ({"text": TEXT, "labels": "a,b", "cats": ["c"]}, "multi_label", ["a", "b"]),
        ({"text": TEXT, "labels": ["a"], "ward": "3", "spans": [span(ADA)["value"]]}, "multi_label", ["a"]),
        ({"text": TEXT, "label": "a", "annotations": [{"user": 1, "note": "b"}]}, "classification", "a"),
        ({"tokens": ["Ada"], "tags": ["B-PER"], "entities": OFFSETS}, "ner", [ADA]),
    ],
)
def test_ordinary_records_are_not_taken_for_exports(read, row, task, expected):
    assert answers(read("a.jsonl", [row | {"id": 1}] * 2, task)) == [expected] * 2
    assert not read.findings


def brat(project, name, standoff, text=TEXT):
    project.write(f"{name}.txt", text)
    project.write(f"{name}.ann", standoff)


RELATIONS = {
    "studio.json": studio([work(span(ADA), span(OSLO), link(OSLO, ADA, "left"))]),
    "doccano.jsonl": [{"text": TEXT, "entities": OFFSETS, "relations": [{"from_id": 0, "to_id": 1, "type": "met"}]}],
    "prodigy.jsonl": [
        card(
            spans=[ADA, OSLO],
            relations=[
                {
                    "head": 0,
                    "child": 4,
                    "head_span": span(ADA)["value"],
                    "child_span": span(OSLO)["value"],
                    "label": "met",
                }
            ],
        )
    ],
    "a.ann": "R1\tmet Arg1:T1 Arg2:T7\t\nT1\tPER 0 3\tAda\nT7\tLOC 15 19\tOslo\n",
}


@pytest.mark.parametrize("name", RELATIONS)
def test_every_tool_gives_the_same_relations(project, read, name):
    project.write("a.txt", TEXT)
    [(entities, relations)] = answers(read(name, RELATIONS[name], Linking()))
    assert [[each["start"], each["end"], each["label"]] for each in entities] == [ADA, OSLO]
    assert relations == [{"head": 0, "tail": 1, "label": "met"}]
    assert answers(read(name, task=Linking(), labelled=False)) == [(entities, None)]


def test_relations_are_voted_on_by_their_spans(read):
    marked = [
        [span(BOB), span(ADA), span(OSLO), link(ADA, OSLO), link(ADA, BOB)],
        [span(OSLO), span(ADA), link(ADA, OSLO)],
    ]
    [(entities, relations)] = answers(
        read("a.json", studio([work(*each, by=n) for n, each in enumerate(marked)]), Linking())
    )
    assert [entity["text"] for entity in entities] == ["Ada", "Oslo"]
    assert relations == [{"head": 0, "tail": 1, "label": "met"}]


def test_pubtator_has_concepts_and_their_relations(read):
    [(entities, relations), _] = answers(read("a.txt", PUBTATOR * 2, Linking()))
    assert entities[1] == {"start": 15, "end": 19, "label": "LOC", "text": "Oslo", "concept": "L1|L2"}
    assert relations == [{"head_concept": "P1", "tail_concept": "L1", "label": "Visit"}]
    assert answers(read("a.txt", PUBTATOR, "multi_label", label="concepts")) == [["L1", "L2", "P1"]]
    with pytest.raises(InputError, match="line 6 is neither a mention nor a relation"):
        read("a.txt", PUBTATOR + "8\t8\t11\tBob\tPER\n", "ner")


def test_pretraining_reads_pubtator_as_before_unless_it_is_named(read):
    assert len(read("a.txt", PUBTATOR, "mlm")) == 5
    assert "Set data.format: pubtator" in read.leftovers.notes[0]
    assert read("a.txt", task="mlm", format="pubtator") == [(TEXT, None)]


@pytest.mark.parametrize("address", ["docs", "docs/**/*.ann", "docs/2026/*.{txt,ann}"])
def test_brat_folders(project, read, address):
    lines = ["T1\tPER 0 3\tAda", "A1\tNegated T1", "#1\tAnnotatorNotes T1\tsure", "T2\tLOC 16 20\tOslo", ""]
    brat(project, "docs/2026/a", "\r\n".join(lines), "Ada met\r\nBob in Oslo")
    project.write("docs/annotation.conf", "[entities]\n")
    assert answers(read(address, task="ner", keep=("id", "file"))) == [[ADA, [16, 20, "LOC"]]]
    assert read.kept == [["a", "a.txt" if "{" in address else "2026/a.txt"]]


def test_brat_counts_what_it_changes_or_leaves_out(project, read):
    brat(project, "docs/a", "T1\tPER 0 3;8 11\tAda Bob\n")
    brat(project, "docs/b", "T1\tPER 0 3;4 7\tAda Bob\n", "Ada\nBob")
    brat(project, "docs/c", "", "Nothing")
    project.write("docs/d.txt", "Unseen")
    assert answers(read("docs", task="ner")) == [[[0, 11, "PER"]], [[0, 7, "PER"]], []]
    for finding in ("takes in its gaps: 1.", "in the same way: 1.", "nobody has annotated, which are left out: 1."):
        assert finding in read.findings
    assert len(read("docs", task="ner", labelled=False)) == len(read("docs", task="mlm")) == 4
    assert answers(read("docs")) == ["docs"] * 4


def test_brat_folders_with_the_same_text_are_annotators(project, read):
    for name, standoff in {"ann": "T1\tPER 0 3\tAda", "bo": "T9\tPER 0 3\tAda", "cy": "T1\tPER 8 11\tBob"}.items():
        brat(project, f"docs/{name}/a", standoff)
    assert answers(read("docs", task="ner")) == [[ADA]]


def test_half_of_brat_is_named(project, read):
    brat(project, "docs/a", "T1\tPER zero 3\tAda")
    with pytest.raises(InputError, match=r"line 1 of its \.ann file"):
        read("docs", task="ner")
    with pytest.raises(InputError, match=r"Name the folder, or the \.ann files"):
        read("docs/*.txt", task="ner")
    with pytest.raises(InputError, match=r"the \.txt file of the same name is missing"):
        read("docs/b.ann", "", "ner")


def test_check_reads_an_edited_standoff_again(project):
    brat(project, "docs/a", "T1\tPER 0 3\tAda")
    job = project.job("ner", rows=(), data__train="docs")
    assert check_jobs(job).labels == ["PER"]
    brat(project, "docs/a", "T1\tWHO 0 3\tAda")
    assert check_jobs(job).labels == ["WHO"]


def test_an_export_trains_the_same_model_as_clean_records(project):
    rows = corpora.BY_TASK["classification"](24, 0)
    tasks = [
        {"id": n, "data": {"text": row["text"]}, "annotations": [work(choice(row["label"]), by=by) for by in (1, 2)]}
        for n, row in enumerate(rows)
    ]
    tasks.append({"id": 99, "data": {"text": "Skipped"}, "annotations": [work(choice("other"), was_cancelled=True)]})
    project.write("export.json", json.dumps(tasks))
    clean = project.job(rows=(rows, 8), train__steps=2)
    exported = project.job(rows=(0, 8), name="exported", data__train="export.json", train__steps=2)
    warnings = "\n".join(check_jobs(exported).warnings)
    assert "cancelled annotations, which are left out: 1." in warnings
    assert "several annotators: 24, who agree on 24 (Krippendorff's alpha 1.00)" in warnings
    assert run(exported).metrics == run(clean).metrics
