"""The console's routes as a program uses them, and its charts' figures."""

import dataclasses
import json

import pytest
import requests

import raytrain
from raytrain.console.holders import holders_chart
from raytrain.report.history import history_of
from raytrain.service.usage import Sample
from raytrain.storage import locate
from tests.rigs.browser import running_console
from tests.rigs.project import run
from tests.rigs.queue import enqueue

TOKEN = "0123456789abcdef"


@pytest.mark.parametrize("where", ["disk", "s3"])
def test_the_api_gives_what_list_gives(project, request, where):
    storage = str(project.folder / "runs") if where == "disk" else request.getfixturevalue("bucket")
    run(project.job(storage=storage, train__steps=2))
    with running_console(storage) as url:

        def states():
            found = requests.get(f"{url}/api/runs").json()
            assert found == [dataclasses.asdict(each) for each in raytrain.list(storage)]
            return [(each["name"], each["state"]) for each in found]

        assert states() == [("run", "finished")]
        enqueue(locate(storage), "next")
        assert states() == [("next", "queued"), ("run", "finished")]
        assert requests.post(f"{url}/api/runs/next/stop").json()["state"] == states()[0][1] == "stopped"
        assert requests.post(f"{url}/api/runs/next/resume").json()["state"] == states()[0][1] == "queued"
        for page in ("", "runs/run", "runs/next", "compare?run=run&run=next", "compare", "?sort=-score&span=week"):
            assert requests.get(f"{url}/{page}").status_code == 200


def test_mistakes_get_a_reason_and_no_name_leaves_the_storage(project):
    storage = locate(project.folder / "runs")
    enqueue(storage, "run")
    run(project.job(storage=str(project.folder), name="outside", train__steps=1))
    with running_console(storage.path) as url:
        for page in ("runs/%2e%2e", "runs/..%2Foutside", "runs/.queue", "runs/a%00", "compare?run=../outside&run=run"):
            assert requests.get(f"{url}/{page}").status_code == 404
        assert requests.get(f"{url}/?page=0").status_code == 400
        for priority in ("high", 10**9, None):
            assert requests.post(f"{url}/api/runs/run/priority", json={"priority": priority}).status_code == 400
        answer = requests.post(f"{url}/api/submit", {"job": "task: x"}, files={"files": ("../escaped", b"")})
        assert answer.json() == {"error": "The name of an uploaded file must be a path within the job's folder."}
        assert "Give either" in requests.post(f"{url}/api/submit").json()["error"]
        assert requests.post(f"{url}/api/runs/run/stop", b"x" * 70_000).status_code == 413
        assert requests.post(f"{url}/api/runs/run/stop", headers={"Origin": "null"}).status_code == 403
        (storage / "run/job.yaml").write(b"task: [\n")
        assert "not valid YAML" in requests.get(f"{url}/runs/run").text


def test_with_a_token_nothing_is_shown_without_it(project):
    storage = locate(project.folder / "private")
    enqueue(storage, "run")
    with running_console(storage.path, TOKEN) as url:
        for headers in ({}, {"Authorization": "Bearer é"}, {"Cookie": f"raytrain_console={TOKEN}"}):
            assert requests.get(f"{url}/api/runs", headers=headers).status_code == 401
        assert requests.post(f"{url}/api/runs/run/stop").status_code == 401
        login = requests.get(f"{url}/runs/run")
        assert "needs its token" in login.text and "private" not in login.text
        assert requests.get(f"{url}/api/runs", headers={"Authorization": f"Bearer {TOKEN}"}).json()[0]["name"] == "run"
        for elsewhere in ("//other.test", "/\\other.test", "https://other.test", "/\t/other.test"):
            answer = requests.post(f"{url}/login", {"given": TOKEN, "next": elsewhere}, allow_redirects=False)
            assert answer.headers["Location"] == "/" and "HttpOnly" in answer.headers["Set-Cookie"]


def test_the_chart_of_holders_weighs_by_time_and_shows_no_scheduler_as_a_gap():
    held = [("a", "legal", 3), ("b", "legal", 1)]
    samples = [Sample(0, "GPUs", 8, held), Sample(45, "GPUs", 8, [("c", "health", 8)]), Sample(2940, "GPUs", 4, [])]
    curves = {trace.name: trace.y for trace in holders_chart(samples, now=3000).data}
    assert curves["legal"][:6] == (4, 4, 4, 4, 2, 0) and curves["health"][3:6] == (0, 4, 8)
    assert [curves["the cluster"][span] for span in (0, 12, 20, 299)] == [8, 8, 0, 4]


def test_a_long_log_is_sampled_to_the_same_curve(tmp_path):
    steps = ({"step": step, "loss": 1 + 1000 / (1000 + step), "workers": 2, "lr": 1 / 3} for step in range(1, 120_001))
    (tmp_path / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in steps))
    history = history_of(locate(tmp_path), "f1", quick=True)
    assert history.is_sampled and len(history.loss) > 550 and max(history.loss) == 120_000
    assert list(history.loss) == sorted(history.loss) and set(history.workers.values()) == {2}
    assert all(loss == pytest.approx(1 + 1000 / (1000 + step), rel=0.05) for step, loss in history.loss.items())
