"""The console as a person uses it, in Chromium."""

import re

import pytest
from playwright.sync_api import expect

import raytrain
from raytrain import TrainingError
from raytrain.service.allocator import Resources
from raytrain.service.cluster_view import Holding
from raytrain.storage import locate
from tests.rigs import corpora
from tests.rigs.browser import running_console
from tests.rigs.project import Killed, Killer, Project, changed, run
from tests.rigs.queue import enqueue, listed, team_on
from tests.rigs.scripted import scripted
from tests.rigs.servers import web_server
from tests.rigs.sweeps import sweep_of, tune
from tests.rigs.threads import ThreadCluster, Worker, once

pytestmark = pytest.mark.xdist_group("browser")

HOSTILE = '</script><img src=x onerror="document.title=1"><b>&amp;'
TOKEN = "0123456789abcdef"


@pytest.fixture(scope="module")
def history(tmp_path_factory, models):
    """A storage with a preempted run, a failed one and a sweep."""
    project = Project(tmp_path_factory.mktemp("history"), models)
    rows = [row | {"label": HOSTILE} if row["label"] == "law" else row for row in corpora.classification(48)]
    job = project.job(rows=(rows, rows[:18]), name="preempted (1)", cluster__workers=[1, 2], train__eval_every=4)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAYTRAIN_OWNER", HOSTILE)
        run(job, launcher=ThreadCluster(2, once("work", Worker.die, step=3)))
    with pytest.raises(TrainingError):
        run(scripted(changed(job, name="failed", cluster__workers=1), nan_at=list(range(999))))
    tune(sweep_of(project, changed(job, cluster__workers=1), space={"train.lr": {"grid": [1e-4, 1e-2]}}))
    with running_console(job.storage) as url:
        yield url


def names(page):
    return page.locator("#runs .name a")


def test_finding_a_run_and_reading_it(page, history):
    page.goto(history)
    expect(names(page)).to_have_text(["sweep", "failed", "preempted (1)"])
    page.click("th >> text=name")
    expect(names(page)).to_have_text(["failed", "preempted (1)", "sweep"])
    page.click("th >> text=name")
    page.click(".tabs >> text=finished")
    expect(names(page)).to_have_text(["sweep", "preempted (1)"])
    page.fill("[name=q]", "nothing")
    expect(page.locator("#runs")).to_contain_text("No run matches")
    page.fill("[name=q]", "")
    page.select_option("[name=owner]", HOSTILE)
    expect(names(page)).to_have_text(["preempted (1)"])
    assert page.locator("main img, main b:not(.tabs b)").count() == 0

    names(page).click()
    parts = [re.compile(rf"{part} \d+%") for part in ("data", "forward", "backward", "exchange", "optimizer")]
    expect(page.locator(".legendtext")).to_have_text(
        ["loss", "dev accuracy", "best step", "workers", "preemption or resume", *parts]
    )
    assert HOSTILE in page.locator(".ytick").all_text_contents()
    expect(page.locator("#log")).to_contain_text("was lost")
    expect(page.locator("#events")).to_contain_text("evaluated")
    expect(page.locator("#settings")).to_contain_text("eval_every: 4")
    assert page.locator("main img, main b").count() == 0 and page.title() == "preempted (1) · raytrain"

    page.goto(f"{history}/runs/failed")
    expect(page.locator("main .notice.failed")).to_contain_text("not finite")
    assert page.goto(f"{history}/runs/none").status == 404
    expect(page.locator("#reason")).to_have_text("There is no run or sweep named none.")


def test_a_sweep_its_trials_and_runs_side_by_side(page, history):
    page.goto(f"{history}/runs/sweep")
    expect(page.locator(".table").first.locator("td:nth-child(2)")).to_have_count(2)
    page.click(".chips >> text=002-s0")
    expect(page.locator("#settings")).to_contain_text("lr: 0.01")
    page.goto(history)
    expect(page.locator("#compare")).to_be_disabled()
    page.check("[aria-label='Choose sweep']")
    page.check("[aria-label='Choose preempted (1)']")
    page.click("#compare")
    expect(page.locator(".chart").first.locator(".legendtext")).to_have_text([re.compile("sweep/00"), "preempted (1)"])
    expect(page.locator(".table").last.locator("td:first-child")).to_have_text(["train.lr", "cluster.workers"])


def test_pages_follow_the_storage_and_buttons_change_it(page, project):
    storage = locate(project.folder / "runs")
    with running_console(storage.path, dashboard="http://ray.test:8265") as url, team_on(storage, price=2) as team:
        page.goto(url)
        expect(page.locator("h1")).to_have_text("There are no runs here yet")
        enqueue(storage, "first", (2, 2), HOSTILE)
        enqueue(storage, "second", (2, 2))
        team.holdings = [Holding("first", True, "node", Resources(2), HOSTILE)]
        team.run()
        expect(page.locator("#runs .state")).to_have_text(["starting", "queued #1"])
        expect(page.locator(".why")).to_contain_text(f"held by first ({HOSTILE}, priority 0, 2 workers)")
        expect(page.locator(".legendtext")).to_have_text([HOSTILE, "the cluster"])
        page.click("[data-key=second] >> text=Stop")
        page.click("[data-key=second] >> text=Resume")
        expect(page.locator("[data-key=second] button")).to_have_text("Stop")

        page.click("#runs >> text=second")
        page.fill("[name=priority]", "7")
        with page.expect_response("**/priority"):
            page.click("text=Set")
        assert team.run() == {"first": 0, "second": 2}
        expect(page.locator("text=Ray job ↗")).to_have_attribute(
            "href", re.compile("^http://ray.test:8265/#/jobs/second-")
        )

        page.click("#settings summary")
        job = project.job(name="second")
        for step in (3, 6):
            with pytest.raises(Killed):
                run(job, Killer(step))
            expect(page.locator(".scatterlayer .trace").first.locator(".point")).to_have_count(step)
        expect(page.locator("#settings")).to_have_attribute("open", "")
    expect(page.locator("#offline")).to_contain_text("The console does not answer")


def test_submitting_a_job_file_with_its_data(page, project, models):
    data = project.write(
        "upload/rows.jsonl", [row | {"label": HOSTILE + row["label"]} for row in corpora.classification(24)]
    )
    text = f"task: classification\nmodel: {models['bert']}\nstorage: elsewhere\ndata: {{train: rows.jsonl}}\n"
    with running_console(project.folder / "runs") as url:
        page.goto(f"{url}/submit")
        page.set_input_files("#job-file", project.write("upload/old.yaml", "name: é".encode("cp1252")))
        expect(page.locator("#findings .failed")).to_contain_text("old.yaml is not UTF-8")
        page.set_input_files("#job-file", project.write("upload/clauses.yaml", text))
        page.fill("[name=owner]", "legal")
        page.fill("[name=overrides]", "train.lrr=1")
        page.click("text=Check and submit")
        expect(page.locator("#findings .failed")).to_contain_text("Did you mean train.lr?")
        assert not listed(project.folder / "runs")
        page.fill("[name=overrides]", "train.steps=5 'cluster.workers=[1, 64]'")
        page.set_input_files("#files", data)
        page.click("text=Check and submit")
        expect(page.locator("#findings .running")).to_contain_text("clauses is queued")
        expect(page.locator("#findings .waiting").last).to_contain_text("of its 64 workers")
        expect(page.locator("#findings table")).to_contain_text(f"{HOSTILE}law")
        assert page.locator("main img").count() == 0
        page.click("#findings a")
        expect(page.locator("main")).to_contain_text("It has not begun")
    assert [(run.name, run.owner) for run in raytrain.list(project.folder / "runs")] == [("clauses", "legal")]


@pytest.mark.parametrize("token", [None, TOKEN])
def test_another_sites_page_cannot_drive_it_even_after_a_login(page, project, token):
    storage = locate(project.folder / "runs")
    enqueue(storage, "run")
    project.write("site/index.html", "<p>Another site")
    with running_console(storage.path, token) as url, web_server(project.folder / "site") as other:
        page.goto(f"{url}/runs/run")
        if token:
            page.fill("[name=given]", "wrong")
            page.click("text=Log in")
            expect(page.locator("main .failed")).to_have_text("That is not the token.")
            page.fill("[name=given]", token)
            page.click("button")
        expect(page.locator("h1")).to_have_text("run")
        for site in (other, other.replace("127.0.0.1", "other.test")):  # a cookie does not tell two ports apart
            page.goto(site)
            fetch = "([url, options]) => fetch(url, options).then(answer => answer.text(), () => 'refused')"
            assert page.evaluate(fetch, [f"{url}/api/runs", {"credentials": "include"}]) == "refused"
            page.evaluate(
                fetch, [f"{url}/api/runs/run/stop", {"method": "POST", "mode": "no-cors", "credentials": "include"}]
            )
            page.set_content(f"<form method=post action={url}/api/runs/run/stop><button>Go</button></form>")
            with page.expect_response("**/stop") as answer:
                page.click("button")
            assert answer.value.status == 403
        rebound = page.goto(url.replace("127.0.0.1", "other.test") + "/api/runs")
        assert rebound.status == (401 if token else 403)
    assert listed(storage)["run"].state == "queued"
