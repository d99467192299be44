"""One replica's routes, on a real HTTP server in this process."""

import hashlib
import json
import shutil
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import huggingface_hub
import pytest
import requests
import transformers
from prometheus_client.parser import text_string_to_metric_families

import raytrain
from raytrain.storage import locate
from tests.rigs import corpora, scripted
from tests.rigs.endpoints import ask, running
from tests.rigs.project import run
from tests.rigs.servers import wait_for

TASKS = ("classification", "multi_label", "regression", "ner", "mlm", "clm")
TEXTS = [row["text"] for row in corpora.classification(24, seed=9)]


@pytest.fixture(scope="module")
def url(tmp_path_factory, trained):
    models = {task: trained(task) for task in TASKS}
    with running(tmp_path_factory.mktemp("cache"), models, max_body=200_000, max_inputs=30) as url:
        yield url


@pytest.fixture
def serve(project):
    with ExitStack() as stack:
        yield lambda *given, **settings: stack.enter_context(running(project.folder / "cache", *given, **settings))


@pytest.fixture
def client(url, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)  # it blocks loopback too
    return lambda name: huggingface_hub.InferenceClient(f"{url}/models/{name}", token="unused")


def test_the_hugging_face_client_gets_what_a_pipeline_gives(client, trained):
    for task, parameters in [("classification", {}), ("multi_label", {"top_k": 2}), ("regression", {})]:
        expected = transformers.pipeline("text-classification", trained(task))(TEXTS[0], **{"top_k": None} | parameters)
        found = client(task).text_classification(TEXTS[0], **parameters)
        assert [{"label": each.label, "score": each.score} for each in found] == [
            pytest.approx(each, abs=1e-5) for each in expected
        ]


def test_entities_of_a_long_document(client, trained):
    text = "the café of Alice, in Oslo. " * 2000
    found = client("ner").token_classification(text, aggregation_strategy="simple")
    expected = raytrain.load(trained("ner")).predict([text])[0]["entities"]
    assert [(each.entity_group, each.start, each.end) for each in found] == [
        (e["label"], e["start"], e["end"]) for e in expected
    ]
    assert [text[each.start : each.end] for each in found if each.word == "Oslo"] == ["Oslo"] * 2000
    assert "LOC" not in {
        each.entity_group for each in client("ner").token_classification(text[:28], ignore_labels=["LOC"])
    }


@pytest.mark.parametrize("task", ["classification", "regression", "mlm", "clm"])
def test_the_answers_of_predict_alone_or_among_others(url, trained, task):
    expected = raytrain.load(trained(task)).predict(TEXTS)
    with ThreadPoolExecutor(8) as pool:
        alone = list(pool.map(lambda text: ask(url, task, [text]).json()[0], TEXTS))
    for replies in (alone, ask(url, task, TEXTS).json()):
        if task not in ("mlm", "clm"):
            replies = [reply[0] if task == "classification" else {"value": reply[0]["score"]} for reply in replies]
        assert replies == [
            pytest.approx(answer, **{"rel" if "perplexity" in answer else "abs": 1e-5}) for answer in expected
        ]


def test_a_text_that_is_cut_is_flagged(url, trained):
    reply = ask(url, "classification", ["the " * count for count in (29, 30, 31, 20_000)] + [""])
    assert (reply.status_code, reply.headers["X-Truncated"]) == (200, "2,3")
    weights = Path(trained("classification"), "model.safetensors").read_bytes()
    assert reply.headers["X-Model-Hash"] == hashlib.sha256(weights).hexdigest()


@pytest.mark.parametrize(
    ("body", "status"),
    [
        (b"", 422),
        (b"SECRET", 422),
        (b"\xff\xfeSECRET\xff", 422),
        (b"[" * 100_000, 422),
        (b'["SECRET"]', 422),
        (b'{"text": "SECRET"}', 422),
        (b'{"inputs": []}', 422),
        (b'{"inputs": 7}', 422),
        (b'{"inputs": ["SECRET", null]}', 422),
        (b'{"inputs": {"text": 7}}', 422),
        (b'{"inputs": {"text": "SECRET", "text_pair": "SECRET"}}', 422),
        (b'{"inputs": "SECRET \\ud800"}', 422),
        (b'{"inputs": "a", "parameters": {"top_k": 0}}', 422),
        (b'{"inputs": "a", "parameters": {"SECRET": 1}}', 422),
        (b'{"inputs": "a", "parameters": "SECRET"}', 422),
        (json.dumps({"inputs": ["SECRET"] * 31}).encode(), 413),
        (json.dumps({"inputs": "SECRET " * 30_000}).encode(), 413),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_bad_request_is_refused_without_being_quoted(url, body, status):
    for name, data in [("classification", body), ("ner", iter([body]))]:  # with and without a stated length
        reply = requests.post(f"{url}/models/{name}", data)
        assert reply.status_code == status and "SECRET" not in reply.json()["error"]
    assert ask(url, "classification", "a loan").ok


def test_the_other_routes(url):
    assert ask(url, "nothing", "a").status_code == 404 and ask(url, "ner", ["a", "b"]).json() == [[], []]
    listed = {model["name"]: model for model in requests.get(f"{url}/models").json()["models"]}
    assert list(listed) == list(TASKS) and listed["ner"]["labels"] == ["LOC", "PER"]
    assert all(requests.get(f"{url}/{route}").ok for route in ("health", "ready", "docs"))
    assert "429" in requests.get(f"{url}/openapi.json").json()["paths"]["/models/{name}"]["post"]["responses"]
    families = {each.name: each.samples for each in text_string_to_metric_families(requests.get(f"{url}/metrics").text)}
    counts = {(each.labels["model"], each.labels["status"]): each.value for each in families["raytrain_requests"]}
    assert counts["", "404"] == 1 and counts["ner", "200"] >= 1 and families["raytrain_request_seconds"]


def test_the_token(serve, trained):
    url = serve({"m": trained("classification")}, token="s3cret")
    for given, status in [(None, 401), ("Bearer wrong", 401), ("Bearer \xe9", 401), ("bearer s3cret", 200)]:
        headers = {"Authorization": given}
        assert requests.post(f"{url}/models/m", json={"inputs": "a"}, headers=headers).status_code == status
        assert {requests.get(f"{url}/{route}", headers=headers).status_code for route in ("models", "metrics")} == {
            status
        }
    assert requests.get(f"{url}/health").ok


def held(url):
    return int(float(requests.get(f"{url}/metrics").text.split('raytrain_requests_held{replica="0"}')[1].split()[0]))


def test_a_full_queue_and_a_bad_request_among_good_ones(serve, project, trained, caplog):
    gate, poison = (
        project.folder / "gate",
        transformers.AutoTokenizer.from_pretrained(project.models["bert"]).vocab["tort"],
    )
    model = scripted.gated(trained("classification"), project.folder / "m", slow_while=str(gate), poison=poison)
    url = serve({"m": model}, max_queue=6)
    gate.touch()
    with ThreadPoolExecutor(6) as pool:
        waiting = [pool.submit(ask, url, "m", text) for text in ["a"] * 3 + ["cairo tort"] + ["a b c d e f g"] * 2]
        wait_for(lambda: held(url) == 6)
        turned_away, readiness = ask(url, "m", "a"), requests.get(f"{url}/ready")
        gate.unlink()
    assert (turned_away.status_code, turned_away.headers["Retry-After"], readiness.status_code) == (429, "1", 503)
    assert [reply.result().status_code for reply in waiting] == [200, 200, 200, 500, 200, 200]
    assert (
        "ArithmeticError" in caplog.text
        and "cairo" not in caplog.text + waiting[3].result().text
        and requests.get(f"{url}/ready").ok
    )


def test_clients_that_hang_up(url):
    body = json.dumps({"inputs": "the case of alice " * 50}).encode()
    head = b"POST /models/ner HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n" % len(body)
    for number in range(50):
        with socket.create_connection(("127.0.0.1", int(url.rpartition(":")[2]))) as connection:
            connection.sendall(head + body[: len(body) - number % 2])
    assert ask(url, "ner", "in oslo").json()[0]["word"] == "oslo"
    wait_for(lambda: held(url) == 0)


@pytest.mark.parametrize("place", ["disk", "s3"])
def test_a_new_version_swaps_in_and_a_broken_one_does_not(serve, project, trained, place, request):
    source = locate(request.getfixturevalue("bucket") if place == "s3" else project.folder / "live")

    def publish(folder):
        for file in Path(folder).iterdir():
            (source / file.name).upload(file)

    def listed(url):
        return requests.get(f"{url}/models").json()["models"][0]

    newer = run(project.job(export={"model": trained("classification")})).model
    publish(trained("classification"))
    url, replies = serve({"m": source}, watch=0.2), []

    def asking_until(condition):
        wait_for(lambda: replies.append(ask(url, "m", "a loan from the bank")) or condition(listed(url)))

    old = listed(url)["hash"]
    (source / "model.safetensors").write(b"half a file")
    asking_until(lambda model: model["problem"])
    assert listed(url)["hash"] == listed(serve({"m": source}))["hash"] == old, "a new replica takes the last good one"
    publish(newer)
    asking_until(lambda model: model["runtime"] == "onnxruntime int8" and not model["problem"])
    assert {reply.json()[0][0]["label"] for reply in replies} == {"finance"}
    assert (
        ask(url, "m", "a").headers["X-Model-Hash"] == hashlib.sha256(Path(newer, "model.onnx").read_bytes()).hexdigest()
    )


def test_weights_that_are_overwritten_in_place_do_not_reach_the_running_model(serve, project, trained):
    source = Path(shutil.copytree(trained("classification"), project.folder / "live"))
    url = serve({"m": source}, watch=0)
    before = ask(url, "m", TEXTS).json()
    with (source / "model.safetensors").open("r+b") as file:
        file.write(bytes((source / "model.safetensors").stat().st_size))
    assert ask(url, "m", TEXTS).json() == before
