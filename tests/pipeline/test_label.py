"""An instruction model labels a pool, here and behind raytrain's own server, and a student learns from that."""

import itertools
import json
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import requests

import raytrain
from raytrain import InputError
from raytrain.config.stages import jobs_from
from raytrain.pipeline.launchers import in_this_process
from raytrain.pipeline.multi_stage import run_jobs
from raytrain.prompting.answerers import KEY_VARIABLE
from raytrain.prompting.prompts import ClassPrompt, EntityPrompt, Unusable
from tests.rigs import corpora
from tests.rigs.endpoints import running
from tests.rigs.project import Project, Recorder, changed, run

LABELS = list(corpora.TOPICS)
POOL = corpora.classification(150, 5)


@pytest.fixture(scope="module")
def teacher(tmp_path_factory, models):
    """It has learnt to answer the stage's prompt."""
    prompt = ClassPrompt(dict.fromkeys(LABELS, ""), "", [])
    rows = [{"prompt": prompt.messages(row["text"]), "completion": row["label"]} for row in corpora.classification(480)]
    project = Project(tmp_path_factory.mktemp("teacher"), models)
    train = {"steps": 120, "batch_size": 16, "micro_batch": 16, "lr": 1e-2}
    return run(project.job("chat", [rows], train=train, data__max_length=256)).model


@pytest.fixture(scope="module")
def url(tmp_path_factory, teacher, models):
    with running(
        tmp_path_factory.mktemp("shelf"), {"teacher": teacher, "raw": models["llama"]}, "secret", max_queue=4
    ) as url:
        yield f"{url}/v1"


def labelling(project, **keys):
    return project.job("classification", [[{"text": row["text"]} for row in POOL]], label={"labels": LABELS} | keys)


def rows_of(result):
    (file,) = Path(result.output).iterdir()
    return [json.loads(line) for line in file.read_text().splitlines()]


@contextmanager
def gateway(url, script):
    """Stands before the server. `script(number)` gives a status and headers to answer with itself, or None."""
    seen = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            seen.append((time.monotonic(), json.loads(body)["messages"][-1]["content"]))
            status, headers, content = *(script(len(seen)) or (None, {})), b""
            if status is None:
                reply = requests.post(url + self.path, body, headers={"Authorization": "Bearer secret"}, timeout=60)
                status, content = reply.status_code, reply.content
            self.send_response(status)
            for pair in (headers | {"Content-Length": len(content)}).items():
                self.send_header(*pair)
            self.end_headers()
            self.wfile.write(content)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", seen
        server.shutdown()


def test_a_student_learns_from_a_served_model(project, url, monkeypatch):
    monkeypatch.setenv(KEY_VARIABLE, "secret")
    project.write("pool.csv", "text\n" + "\n".join(row["text"] for row in POOL))
    job = project.job("classification", (0, 0, 30), data__train="pool.csv", train={"steps": 80, "lr": 1e-2})
    pool = {"label": {"url": url, "served_model": "teacher", "labels": LABELS, "requests_at_once": 3}}
    student = {"data": {"train": "@pool", "split": {"dev": 0.1}}}
    recorder = Recorder()
    results = run_jobs(jobs_from(project.staged(job, pool=pool, student=student)), recorder, in_this_process).stages
    assert results["student"].metrics["test"]["accuracy"] > 0.9
    assert {(row["model_labelled"], row["labelled_by"]) for row in rows_of(results["pool"])} == {(True, "teacher")}
    assert "model-labelled" in Path(results["student"].model, "README.md").read_text()
    assert [text[:30] for text in recorder.warnings if "model-labelled" in text] == ["The dev data is model-labelled"]


def test_more_requests_than_the_servers_queue_holds(project, url, monkeypatch):
    monkeypatch.setenv(KEY_VARIABLE, "secret")
    job = changed(labelling(project, url=url, served_model="teacher", requests_at_once=10), data__limit=10)
    assert len(rows_of(run(job))) == 10
    metrics = requests.get(url.replace("/v1", "/metrics"), headers={"Authorization": "Bearer secret"}, timeout=30)
    assert 'status="429"' in metrics.text


def test_a_local_model_can_write_only_a_label(project, teacher, models):
    truth = {row["text"]: row["label"] for row in POOL}
    rows = rows_of(run(labelling(project, model=teacher)))
    assert len(rows) == len(truth) and sum(truth[row["text"]] == row["label"] for row in rows) > 0.9 * len(rows)
    labels = ["lease", "lease of a city", "zebra"]
    untrained = run(changed(labelling(project, model=str(models["llama"]), labels=labels), name="raw", data__limit=20))
    assert sum(untrained.report[label] for label in labels) == len(rows_of(untrained)) == 20


def test_it_waits_when_told_to_and_goes_on_where_it_failed(project, url):
    script = {3: (429, {"Retry-After": "1"}), 80: (401, {}), 100: (400, {})}
    with gateway(url, script.get) as (address, seen):
        job = labelling(project, url=address, served_model="teacher", requests_at_once=1)
        with pytest.raises(InputError, match=KEY_VARIABLE):
            run(job)
        result = run(changed(job, label__requests_at_once=2, label__requests_per_minute=3000))
    times, texts = zip(*seen, strict=True)
    assert times[3] - times[2] >= 1 and times[-1] - times[-51] > 0.8
    assert len(set(texts)) == len(POOL) and len(texts) <= len(POOL) + 3
    assert result.report["left out, since the server refused the request with 400"] == 1
    assert len(rows_of(result)) == len(POOL) - 1


def test_a_server_that_refuses_everything_for_a_while_loses_no_text(project, url):
    with gateway(url, lambda number: (400, {}) if 70 < number < 106 else None) as (address, _):
        job = labelling(project, url=address, served_model="teacher", requests_at_once=1)
        with pytest.raises(InputError, match="For most of a block"):
            run(job)
        assert len(rows_of(run(job))) >= len(POOL) - 2


def test_a_model_whose_answers_are_no_labels_is_given_up_early(project, url):
    with gateway(url, lambda number: None) as (address, seen), pytest.raises(InputError, match="None of the first 64"):
        run(labelling(project, url=address, served_model="raw", max_new_tokens=2, requests_at_once=2))
    assert len(seen) == 64


def test_no_text_follows_a_redirect_and_check_sends_nothing(project, url):
    with gateway(url, lambda number: (307, {"Location": "/elsewhere"})) as (address, seen):
        job = labelling(project, url=address, served_model="teacher", requests_at_once=1)
        assert f"send 150 distinct texts to {address}" in raytrain.check(job).summary and not seen
        with pytest.raises(InputError, match="answers 307"):
            run(job)
    assert all(first != second for (_, first), (_, second) in itertools.pairwise(seen))


def test_entities_are_found_in_their_text_and_a_student_reads_them(project, teacher):
    prompt = EntityPrompt({"PER": "", "LOC": "a place"}, "", [])
    text = "Ann met Anna in New York. York waved to Ann."
    found = prompt.cells(text, "<think>x</think>\n- per: Ann\nLOC: York\n**LOC**: new york")["entities"]
    spans = [(text[each["start"] : each["end"]], each["label"]) for each in found]
    assert spans == [("Ann", "PER"), ("New York", "LOC"), ("York", "LOC"), ("Ann", "PER")]
    assert len(prompt.cells("Mar vio a María", "PER: Mar")["entities"]) == 1
    assert len(prompt.cells("北京很大,2008北京", "LOC: 北京")["entities"]) == 2
    scale = ClassPrompt(dict.fromkeys(["-1", "1"], ""), "", [])
    assert [scale.cells("", answer)["label"] for answer in ("**-1**", "-1.", "- 1")] == ["-1", "-1", "1"]
    assert prompt.cells(text, "None.") == {"entities": []}
    for answer in ("PER: Bob", "ORG: Ann", "PER: Ann\nI hope that this helps", "PER:", ""):
        with pytest.raises(Unusable):
            prompt.cells(text, answer)
    pool = {"label": {"model": teacher, "kind": "ner", "labels": ["PER", "LOC"]}}
    keys = project.staged(project.job("ner", [POOL]), pool=pool, student={"data": {"train": "@pool"}})
    assert raytrain.check(keys).stages["student"].labels == ["LOC", "PER"]


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({}, "either model, or url"),
        ({"url": "https://me:PRIVATE@example.org/v1", "served_model": "a"}, "no password"),
        ({"model": "bert"}, "no instruction model"),
        ({"model": "llama", "labels": ["Law", "law"]}, "letter case"),
        ({"model": "llama", "shots": [{"text": "a", "answer": "sport"}]}, "label.shots.0"),
    ],
)
def test_mistakes(project, keys, said):
    keys = keys | ({"model": str(project.models[keys["model"]])} if "model" in keys else {})
    with pytest.raises(InputError, match=said) as refusal:
        raytrain.check(labelling(project, **keys))
    assert "PRIVATE" not in str(refusal.value)
