"""What lies behind the labelling page: who is asked what, what is learnt meanwhile, and what a job then reads."""

import json

import pytest
from sklearn.metrics import accuracy_score

import raytrain
from raytrain import InputError, StorageError
from raytrain.labelling import progress
from raytrain.labelling.heads import fit_head
from raytrain.labelling.project import read_settings
from raytrain.storage import locate
from tests.rigs import corpora
from tests.rigs.labelling import as_trained_on, desk_at, label, made

TOPICS = list(corpora.TOPICS)


def gold_of(task, count):
    """Return the right answer for each of some texts."""
    if task == "ner":
        rows = corpora.spans(count, 8)
        return {r["text"]: [list(s.values()) for s in r["spans"] if s["label"] != "TOWN"] for r in rows}
    rows = corpora.BY_TASK[task](count, 8)
    return {row["text"]: row["label"] if "label" in row else sorted(row["labels"]) for row in rows}


def texts_of(gold):
    return [{"text": text} for text in gold]


@pytest.mark.parametrize("task", ["classification", "multi_label", "ner"])
def test_the_head_learns_the_curve_shows_it_and_the_answers_train_as_they_are(project, trained, task):
    gold = gold_of(task, 300)
    labels = list(corpora.NAMES) if task == "ner" else TOPICS
    folder = made(project, texts_of(gold), task=task, labels=labels, test=25, encoder=trained(task))
    desk = desk_at(folder)
    cards = label(desk, "legal", lambda card: gold[card.text], 110)
    tests = [card for card in cards if card.origin == "test"]
    assert [card.item for card in tests] == list(range(25)) and all(card.value is None for card in tests)
    assert cards[0].value is None and cards[-1].origin == "head" and len({card.text for card in cards}) == 110
    assert sum(card.value == gold[card.text] for card in tests + cards[-10:]) >= 5
    found = desk.progress()
    assert (found.train, found.test) == (85, 25) and found.curve[0].labels == 20 and found.curve[-1].score > 0.75
    for split, own in (("test", tests), ("train", [card for card in cards if card not in tests])):
        records, _ = as_trained_on(project, folder / split, task)
        assert {record.text: record.answer for record in records} == {card.text: gold[card.text] for card in own}


def test_the_curve_is_the_heads_accuracy_on_the_test_set_and_says_when_to_stop(project):
    gold = gold_of("classification", 200)
    desk = desk_at(made(project, texts_of(gold), labels=TOPICS, test=20))
    label(desk, "legal", lambda card: gold[card.text], 90)
    point = desk.progress().curve[0]
    train, test = desk._resolved()
    head = fit_head(desk.project, dict(list(train.items())[:20]))
    assert point.score == pytest.approx(accuracy_score(list(test.values()), head.predict(list(test))))
    assert point.low < point.score < point.high

    def advice(before, after):
        predictions = {100: ["a"] * before + ["b"] * (200 - before), 200: ["a"] * after + ["b"] * (200 - after)}
        return progress.curve_of(predictions, dict.fromkeys(range(200), "a"), "classification")[1]

    assert "being worked out" in progress.curve_of({}, dict.fromkeys(range(200), "a"), "classification")[1]

    assert "+10.0 points" in advice(150, 170) and "still help" in advice(150, 170)
    assert "good time to stop" in advice(170, 171) and "cannot tell" in advice(170, 173)


def test_a_models_suggestions_come_first_and_its_least_certain_texts(project, trained):
    gold = gold_of("multi_label", 60)
    desk = desk_at(made(project, texts_of(gold), model=trained("classification"), strategy="uncertainty", test=0))
    predictions = dict(zip(gold, raytrain.load(trained("classification")).predict(gold), strict=True))
    cards = label(desk, "legal", lambda card: "law", 25)
    assert [card.text for card in cards] == sorted(gold, key=lambda text: predictions[text]["score"])[:25]
    assert all((card.value, card.origin) == (predictions[card.text]["label"], "model") for card in cards)
    assert all(card.likeliest[0] == card.value and set(card.likeliest) == set(TOPICS) for card in cards)


def test_annotators_share_the_texts_and_their_agreement_is_what_a_job_reports(project):
    gold = gold_of("classification", 90)
    folder = made(project, texts_of(gold), labels=TOPICS, test=0, overlap=0.5)
    desk = desk_at(folder)
    assert desk.next_for("legal").item != desk.next_for("health").item == desk.next_for(" HEALTH ").item
    first = {card.item for card in label(desk, "legal", lambda card: gold[card.text], 40)}
    second = {card.item for card in label(desk, "health", lambda card: gold[card.text] if card.item % 3 else "law", 40)}
    ((who, shared, measure),) = desk.progress().agreement
    assert (who, shared) == ("health and legal", len(first & second)) and 10 < shared < 30
    records, warnings = as_trained_on(project, folder / "train", "classification")
    assert measure in warnings and "alpha 1.00" not in measure
    assert {each.text: each.answer for each in records} == {
        desk.project.items[item].text: value for item, value in desk._resolved()[0].items()
    }


@pytest.mark.parametrize("where", ["disk", "s3"])
def test_skip_undo_a_repeated_request_and_a_second_server(project, request, monkeypatch, where):
    monkeypatch.setattr("raytrain.labelling.answers._ANSWERS_IN_A_FILE", 2)
    storage = request.getfixturevalue("bucket") if where == "s3" else None
    rows = [{"text": f"=loan {number}", "case": number} for number in range(6)]
    folder = made(
        project, [*rows, rows[0], {"text": " ", "case": 9}], storage, labels=TOPICS, test=0, overlap=0, keep=["case"]
    )
    desk, other = desk_at(folder), desk_at(folder)
    answers = iter(["law", None, "health", "finance", "law"])
    cards = label(desk, "legal", lambda card: next(answers), 5)
    desk.answer("legal", cards[4].item, "law")
    undone = other.undo("legal", cards[4].item)
    assert (undone.text, undone.value, undone.last) == (cards[4].text, "law", cards[3].item)
    assert other.undo("legal", cards[4].item).item == cards[4].item
    assert other.undo("legal", undone.last).value == "finance"
    assert (desk.progress().train, desk.progress().skipped) == (2, 1)
    records, warnings = as_trained_on(project, folder / "train", "classification")
    assert [(each.text, each.answer) for each in records] == [(cards[0].text, "law"), (cards[2].text, "health")]
    assert "cancelled annotations, which are left out: 1" in warnings
    line = json.loads((folder / "train" / (folder / "train").files()[0]).read().splitlines()[0])
    assert line["text"] == f"=loan {line['case']}"
    rest = label(desk_at(folder), "health", lambda card: "law", 4)
    assert cards[1].item in {card.item for card in rest} and desk_at(folder).next_for("health").item is None


def test_pairs_are_accepted_mended_or_voted_out(project):
    pair = {"title": "Oslo", "context": "🙂 alice met bruno", "answers": ["alice"]}
    rows = [pair | {"question": f"who {n} ?"} for n in range(4)]
    folder = made(project, rows, overlap=0)
    desk = desk_at(folder)
    alice, bruno = [[2, 7, "answer"]], [[12, 17, "answer"]]
    assert desk.next_for("legal").value == alice
    votes = [[alice], [bruno], [[]], [[], [], alice]]
    for item, values in enumerate(votes):
        for annotator, value in zip(("legal", "health", "finance"), values, strict=False):
            desk.answer(annotator, item, value)
    records, _ = as_trained_on(project, folder / "train", "question_answering")
    expected = {desk.project.items[0].text: [2, 7], desk.project.items[1].text: [12, 17]}
    assert {record.text: record.answer["span"] for record in records} == expected
    assert desk_at(folder).progress().train == 4
    written, _ = as_trained_on(project, folder / "train", "question_generation")
    assert [(each.text, *each.answer) for each in written] == list(zip(("alice", "bruno"), expected, strict=True))
    assert [each.text for each in as_trained_on(project, folder / "train", "retrieval")[0]] == list(expected)
    assert all(item.cells == {"title": "Oslo"} for item in desk.project.items)


@pytest.mark.parametrize("task", ["classification", "ner"])
def test_a_review_of_an_audit_gives_the_whole_file_with_its_labels_mended(project, trained, task):
    rows = [row | {"Desk": "a", "annotator": "\ud800"} for row in corpora.BY_TASK[task](40, 8)]
    clean = project.write("clean/rows.jsonl", rows)
    for row in rows[:3]:
        row |= {"label": "lwa"} if task == "classification" else {"tags": ["O"] * len(row["tags"])}
    findings = project.folder / "findings.jsonl"
    audit = raytrain.audit(
        trained(task), project.write("rows.jsonl", rows), findings, seen=False, keep=["Desk", "annotator"]
    )
    folder = made(project, findings)
    desk = desk_at(folder)
    expected = {record.text: record.answer for record in as_trained_on(project, clean, task)[0]}
    cards = label(desk, "legal", lambda card: expected[card.text], audit.disputed)
    assert cards[0].origin == "file" and cards[0].other == expected[cards[0].text] != cards[0].value
    assert (
        desk.next_for("legal").item is None
        and b'"Desk": "a", "input_annotator": "\\ud800"' in (folder / "train/given.jsonl").read()
    )
    records, _ = as_trained_on(project, folder / "train", task)
    assert len(records) == 40 and {record.text: record.answer for record in records} == expected


def test_an_answer_that_could_not_be_trained_on_is_refused(project):
    desk = desk_at(made(project, [{"text": "alice in oslo"}], task="ner", labels=["PER", "LOC"]))
    for value in (
        "PER",
        [[0, 99, "PER"]],
        [[0, 5, "ORG"]],
        [[5, 6, "PER"]],
        [[0, 5, "PER"], [3, 8, "LOC"]],
        [[0.5, 2]],
    ):
        with pytest.raises(InputError):
            desk.answer("legal", 0, value)
    for annotator, item in (("", 0), ("a\0", 0), ("legal", 1), ("legal", -1)):
        with pytest.raises(InputError):
            desk.answer(annotator, item, [])
    desk.answer("../../legal", 0, [[8, 13, "LOC"], [0, 6, "PER"]])
    assert desk._resolved()[0] == {0: [[0, 5, "PER"], [9, 13, "LOC"]]}
    (file,) = (desk.project.folder / "train").path.iterdir()
    file.write_text(file.read_text()[:20])
    with pytest.raises(StorageError, match="is damaged"):
        desk.answer("../../legal", 0, [])
    assert len(file.read_text()) == 20


def test_repeating_the_command_takes_the_project_up_and_another_pool_is_refused(project, monkeypatch):
    rows = texts_of(gold_of("classification", 30))
    folder = made(project, rows, labels=TOPICS)
    desk_at(folder).answer("legal", 7, "law")
    guidelines = project.write("guide.txt", "\ufeffTax is finance.")
    made(project, rows, labels=["tax"], guidelines=guidelines, encoder="never opened")
    settings = read_settings(folder)
    assert (settings.labels, settings.guidelines, settings.test) == ((*TOPICS, "tax"), "Tax is finance.", 6)
    assert desk_at(folder).progress().train == 1
    monkeypatch.setattr("raytrain.labelling.pool.MAX_ITEMS", 30)
    for pool, options, message in [
        (rows[1:], {}, "a project with other texts"),
        (rows, {"task": "ner"}, "with other --task"),
        (rows, {"name": "new"}, "Name them with --labels"),
        (rows, {"name": "../up"}, "--name"),
        ([*rows, {"text": "more"}], {}, "over 30 texts"),
        ([{"text": "a" * 20_001}], {}, "over 20,000 characters"),
    ]:
        with pytest.raises(InputError, match=message):
            made(project, pool, **options)


@pytest.mark.parametrize(("name", "content"), [("labels.txt", "a, b\r\n\r\n c\r\n"), ("labels.json", '["a, b", "c"]')])
def test_the_command_takes_labels_from_a_file(project, command, name, content):
    pool = project.write("Tickets.csv", "Id;Text\n1;a loan\n2;a lease\n")
    options = ["--storage", project.folder, "--encoder", project.models["bert"], "--no-serve"]
    assert command("label", pool, "--labels-from", project.write(name, content), *options)[0] == 0
    assert read_settings(locate(project.folder / "labels" / "Tickets")).labels == ("a, b", "c")


def test_answers_that_were_undone_to_reach_an_earlier_one_come_again(project):
    gold = gold_of("classification", 80)
    desk = desk_at(made(project, texts_of(gold), labels=TOPICS, test=0, overlap=0))
    cards = label(desk, "legal", lambda card: gold[card.text], 21)[-3:]
    for card in reversed(cards):
        desk.undo("legal", card.item)
    assert desk.next_for("health").item not in {card.item for card in cards}
    again = label(desk, "legal", lambda card: card.value, 3)
    assert [(card.item, card.value, card.origin) for card in again] == [(c.item, gold[c.text], "you") for c in cards]


@pytest.mark.parametrize(("task", "value"), [("classification", "law"), ("ner", [[0, 1, "law"]]), ("multi_label", [])])
def test_a_job_that_names_its_own_columns_reads_the_answers_too(project, task, value):
    folder = made(project, [{"text": "a loan"}, {"text": "a fever"}], task=task, labels=TOPICS, test=0)
    values = iter([value, {"classification": "health", "ner": [], "multi_label": ["law"]}[task]])
    label(desk_at(folder), "legal", lambda card: next(values), 2)
    named = as_trained_on(project, folder / "train", task, text="body", label="category")[0]
    assert named == as_trained_on(project, folder / "train", task)[0] and named[0].answer == value


def test_answers_for_two_texts_never_train_on_one(project):
    rows = [{"a": "a loan", "b": "a bond"}, {"a": "a loan", "b": "a fever"}]
    folder = made(project, rows, overrides=["data.text=a", "data.text_pair=b"], labels=["same", "other"], test=0)
    label(desk_at(folder), "legal", lambda card: "same" if "bond" in card.pair else "other", 2)
    with pytest.raises(InputError, match="the answer is for two texts"):
        as_trained_on(project, folder / "train", "classification")
    records, _ = as_trained_on(project, folder / "train", "classification", text="a", text_pair="b")
    assert {(each.pair, each.answer) for each in records} == {("a bond", "same"), ("a fever", "other")}
