"""The labelling page as an expert uses it, in Chromium."""

import re
import sys

import pytest
import requests
from playwright.sync_api import expect

from raytrain.process import free_port
from tests.rigs import corpora
from tests.rigs.background import Command
from tests.rigs.browser import running_console
from tests.rigs.labelling import as_trained_on, desk_at, label, made

pytestmark = pytest.mark.xdist_group("browser")

HOSTILE = '</script><img src=x onerror="document.title=1"><b>&amp;'
TOKEN = "0123456789abcdef"
FAMILY = "👨‍👩‍👧"


def sign_in(page, address, annotator="legal"):
    page.goto(address)
    expect(page.locator("#sign-in input")).to_be_focused()
    page.keyboard.type(annotator)
    page.keyboard.press("Enter")
    expect(page.locator("#desk")).to_be_visible()


def press(page, *keys):
    for key in keys:
        page.keyboard.press(key)


def move_on(page, *keys):
    """Press keys of which the last answers, and return the text that was answered."""
    text, item = page.locator("#text").text_content(), page.locator("#item").get_attribute("data-item")
    press(page, *keys)
    expect(page.locator("#item")).not_to_have_attribute("data-item", item)
    return text


def drag_over(page, part):
    """Select part of the text with the mouse, from where its first character is drawn to where its last is."""
    boxes = page.evaluate(
        """(part) => {
          const walker = document.createTreeWalker(document.querySelector("#text"), NodeFilter.SHOW_TEXT);
          while (walker.nextNode() && !walker.currentNode.data.includes(part));
          const start = walker.currentNode.data.indexOf(part);
          return [start, start + part.length - 1].map((at) => {
            const range = new Range();
            range.setStart(walker.currentNode, at);
            range.setEnd(walker.currentNode, at + 1);
            return range.getBoundingClientRect().toJSON();
          });
        }""",
        part,
    )
    first, last = ((box["x"] + box["width"] / 2, box["y"] + box["height"] / 2) for box in boxes)
    page.mouse.move(*first)
    page.mouse.down()
    page.mouse.move(*last, steps=3)
    page.mouse.up()


def entities_in(project, folder, task="ner"):
    records, _ = as_trained_on(project, folder / "train", task)
    return {(record.text[start:end], kind) for record in records for start, end, kind in record.answer}


def test_labels_from_the_keyboard_with_search_skip_undo_and_guidelines(project, page):
    labels = [*corpora.TOPICS, HOSTILE, *(f"kind_{letter}" for letter in "abcdefgh")]
    rows = [{"text": f"{HOSTILE} {number}"} for number in range(6)]
    folder = made(project, rows, labels=labels, test=0, guidelines=project.write("guide.txt", f"Be brief.\n{HOSTILE}"))
    with running_console(project.folder / "runs") as url:
        page.goto(url)
        page.click("nav >> text=Label")
        sign_in(page, url + page.get_by_role("link", name="pool").get_attribute("href"), HOSTILE)
        expect(page.locator("#guidelines p")).to_have_text(f"Be brief.\n{HOSTILE}")
        press(page, "g", "Enter")
        expect(page.locator("#guidelines p")).to_be_hidden()
        expect(page.locator("#refused")).to_contain_text("Choose a label first")
        expected = {move_on(page, "4"): HOSTILE, move_on(page, "/", *"kind h", "Enter"): "kind_h"}
        move_on(page, "s")
        mistaken = move_on(page, "1")
        move_on(page, "u")
        expect(page.locator("#text")).to_have_text(mistaken)
        expect(page.locator("#choices [aria-pressed=true]")).to_contain_text("finance")
        expected[move_on(page, "3")] = "law"
        waiting = page.locator("#text").text_content()
        page.reload()
        expect(page.locator("#text")).to_have_text(waiting)
        expect(page.locator("#counts")).to_contain_text("3 of 6")
        move_on(page, "s")
        move_on(page, "s")
        expect(page.locator("#done")).to_be_visible()
        assert page.title() == "pool · raytrain" and page.locator("main img, main b").count() == 0
    records, _ = as_trained_on(project, folder / "train", "classification")
    assert {record.text: record.answer for record in records} == expected and expected[mistaken] == "law"


def test_suggestions_the_curve_and_agreement_are_shown(project, trained, page):
    gold = {row["text"]: sorted(row["labels"]) for row in corpora.multi_label(200, 8)}
    options = {"task": "multi_label", "labels": list(corpora.TOPICS), "encoder": trained("multi_label")}
    folder = made(project, [{"text": text} for text in gold], test=20, overlap=1, **options)
    label(desk_at(folder), "health", lambda card: gold[card.text], 90)
    with running_console(project.folder / "runs") as url:
        sign_in(page, f"{url}/label/pool")
        expect(page.locator("#origin")).to_contain_text("learnt from the answers so far")
        text = page.locator("#text").text_content()
        assert sorted(page.locator("#choices [aria-pressed=true] bdi").all_text_contents()) == gold[text]
        move_on(page, "3", "Enter")
        expect(page.locator("#agreement")).to_contain_text("health and legal")
        expect(page.locator("#curve .scatterlayer .point").first).to_be_visible()
        expect(page.locator("#advice")).to_contain_text("labels changed the score by")
    assert desk_at(folder)._log.all()[-1].value == sorted(set(gold[text]) ^ {"law"})


def test_entities_among_emoji_and_right_to_left_text(project, page):
    latin = f"{FAMILY} 𝒜 cafe\u0301\r\nalice smith paid שלום עולם in 北京市 🇳🇴"  # noqa: RUF001
    arabic = "زار 🙂 محمد علي مدينة Oslo أمس"
    folder = made(project, [{"text": latin}, {"text": arabic}], task="ner", labels=["PER", "LOC"], test=0)
    with running_console(project.folder / "runs") as url:
        sign_in(page, f"{url}/label/pool")
        for _ in range(2):
            if page.locator("#text").text_content() == latin:
                press(page, "ArrowRight", "1", "ArrowRight", "2", "Backspace", "ArrowRight", "2")
                press(page, "ArrowRight", "Shift+ArrowRight", "1")
                drag_over(page, "לום עול")
                press(page, "2", "c")
                drag_over(page, "北京")
                press(page, "ArrowLeft", "ArrowRight", "2", *["ArrowRight"] * 3, "2")
            else:
                press(page, "ArrowLeft", "ArrowLeft", "ArrowLeft", "Shift+ArrowLeft", "1")
                drag_over(page, "sl")
                page.click("#choices >> text=LOC")
            assert move_on(page, "Enter") in (latin, arabic)
    people = {(each, "PER") for each in (FAMILY, "alice smith", "محمد علي")}
    found = entities_in(project, folder)
    (han,) = [entity for entity in found if entity[0] in "北京市"]
    assert found - {han} == people | {(each, "LOC") for each in ("cafe\u0301", "שלום עולם", "Oslo", "🇳🇴")}
    assert len(han[0]) == 1


def test_nested_spans_and_a_pair_whose_answer_is_mended(project, page):
    nested = made(project, [{"text": "oslo city court"}], task="spans", labels=["LOC", "ORG"], name="nested")
    rows = [{"question": f"who {n} ?", "context": "🙂 alice met bruno", "answers": ["alice"]} for n in range(3)]
    pairs = made(project, rows)
    with running_console(project.folder / "runs") as url:
        sign_in(page, f"{url}/label/nested")
        move_on(page, "ArrowRight", "1", "Shift+ArrowRight", "Shift+ArrowRight", "2", "Enter")
        page.goto(f"{url}/label/pool")
        expect(page.locator("#text .marked")).to_have_text("alice")
        move_on(page, "Enter")
        move_on(page, "n")
        move_on(page, "ArrowLeft", "1", "Enter")
    assert entities_in(project, nested, "spans") == {("oslo", "LOC"), ("oslo city court", "ORG")}
    records, _ = as_trained_on(project, pairs / "train", "question_answering")
    assert [record.answer["texts"] for record in records] == [["alice"], ["bruno"]]


def test_no_answer_is_lost_when_the_server_is_killed(project, page):
    rows = [{"text": f"loan {number}"} for number in range(40)]
    folder = made(project, rows, labels=list(corpora.TOPICS), test=0)
    port, expected = free_port(), {}
    console = [sys.executable, "-m", "raytrain", "console", project.folder / "runs", "--port", port]
    with Command(*console, folder=project.folder) as server:
        server.until(lambda: "http://" in server.output)
        sign_in(page, f"http://127.0.0.1:{port}/label/pool")
        for number in range(21):  # the last ones come while the head is refitted
            expected[move_on(page, str(number % 3 + 1))] = list(corpora.TOPICS)[number % 3]
        server.process.kill()
        server.process.wait()
    waiting = page.locator("#text").text_content()
    press(page, "2")
    expect(page.locator("#refused")).to_contain_text("That was not saved")
    assert {
        each.text: each.answer for each in as_trained_on(project, folder / "train", "classification")[0]
    } == expected
    with Command(*console, folder=project.folder) as server:
        server.until(lambda: "http://" in server.output)
        assert move_on(page, "Enter") == waiting
        expect(page.locator("#counts")).to_contain_text("22 of 40")
        assert "loan" not in server.output
    records, _ = as_trained_on(project, folder / "train", "classification")
    assert {record.text: record.answer for record in records} == expected | {waiting: "health"}


def test_it_has_the_consoles_guards_and_by_itself_offers_nothing_else(project, command):
    for name in ("pool", "other"):
        made(project, [{"text": "a loan"}], labels=["a", "b"], name=name)
    answer, bearer = {"annotator": "legal", "item": 0, "value": "a"}, {"Authorization": f"Bearer {TOKEN}"}
    with running_console(project.folder / "runs", TOKEN, project="pool") as url:

        def status(path, **headers):
            return requests.post(f"{url}/api/{path}", json=answer, headers=headers).status_code

        assert status("label/pool/answer") == 401 and "/login" in requests.get(f"{url}/label/pool").url
        assert status("label/pool/answer", Origin="http://other.test", **bearer) == 403
        assert [status(path, **bearer) for path in ("submit", "runs/run/stop", "label/other/next")] == [404] * 3
        home = requests.get(url, headers=bearer)
        assert home.url.endswith("/label/pool") and "Submit" not in home.text and "other<" not in home.text
        assert re.search("script-src 'self';", home.headers["Content-Security-Policy"])
        assert not (project.folder / "runs/labels/pool/train").exists() and status("label/pool/answer", **bearer) == 200
    status, _, error = command("label", project.folder / "pool.jsonl", "--host", "0.0.0.0", "--storage", project.folder)
    assert status == 2 and "needs a token" in error and not (project.folder / "labels").exists()
