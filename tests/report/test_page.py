"""Pages as a real browser draws them, with no network."""

import html
import os
import re
import subprocess

import pytest

import raytrain
from raytrain import Stopped
from raytrain.config.stages import jobs_from
from raytrain.pipeline.launchers import in_this_process
from raytrain.pipeline.multi_stage import run_jobs
from raytrain.report.sections import sections_of
from raytrain.runs.callbacks import Callback
from raytrain.storage import locate
from tests.rigs import corpora
from tests.rigs.browser import BROWSER
from tests.rigs.project import folder_of, run
from tests.rigs.sweeps import stopping_after, sweep_of, tune
from tests.rigs.threads import ThreadCluster, Worker, once

pytestmark = pytest.mark.skipif(not BROWSER, reason="reports: chromium is not on PATH")

HOSTILE = '</script><img src=x onerror="document.title=1"><b>&amp;'


def drawn(project, folder):
    """The page's elements once its scripts have run, and the texts in its charts."""
    flags = ["--headless", "--disable-gpu", "--no-first-run", "--disable-background-networking", "--disable-sync"]
    flags += ["--disable-component-update", "--host-resolver-rules=MAP * ~NOTFOUND", "--enable-logging=stderr"]
    flags += [f"--user-data-dir={project.folder}/browser", *["--no-sandbox"] * (os.geteuid() == 0)]
    page = raytrain.write_report(folder)
    shown = subprocess.run(
        [BROWSER, *flags, "--dump-dom", f"file://{page}"], capture_output=True, text=True, timeout=120
    )
    messages = [line for line in shown.stderr.splitlines() if ":CONSOLE" in line and "source: chrome://" not in line]
    assert not messages, "a script failed, or something was fetched"
    elements = re.sub(r"<script.*?</script>", "", shown.stdout, flags=re.DOTALL)
    assert elements.count('class="chart') == elements.count('class="chart js-plotly-plot') > 0
    return elements, {html.unescape(text) for text in re.findall(r">([^<>]+)</text>", elements)}


def test_a_preempted_run_with_hostile_labels(project):
    rows = [row | {"label": HOSTILE} if row["label"] == "law" else row for row in corpora.classification(48)]
    job = project.job(rows=(rows, rows[:18]), cluster__workers=[1, 2])
    run(job, launcher=ThreadCluster(2, once("work", Worker.die, step=3)))
    elements, texts = drawn(project, folder_of(job))
    assert {"training loss", "dev accuracy", "workers", "preemption or resume", "health", HOSTILE} <= texts
    shares = dict(text.split() for text in texts if re.fullmatch(r"[a-z]+ \d+%", text))
    assert shares.keys() == {"data", "forward", "backward", "exchange", "optimizer"}
    assert sum(int(share[:-1]) for share in shares.values()) == pytest.approx(100, abs=2)
    assert "<img" not in elements and "<title>run</title>" in elements and "preemptions: 1" in elements


def test_a_sweep_that_has_not_finished(project):
    space = {"train.lr": {"loguniform": [1e-4, 1e-2]}, "train.schedule": {"choice": ["linear", "cosine"]}}
    with pytest.raises(Stopped):
        tune(sweep_of(project, project.job(), space=space, trials=4), on_report=stopping_after(2))
    elements, texts = drawn(project, project.folder / "runs" / "sweep")
    assert {"train.lr", "train.schedule", "best"} <= texts and "2 finished, 2 pending" in elements


def test_a_grid_of_numbers_is_drawn_in_their_order_and_not_that_of_the_scores(project):
    sweep = sweep_of(project, project.job(train__steps=1), space={"data.limit": {"grid": [30, 4, 12]}})
    (blocks, *_) = (section.blocks for section in sections_of(locate(tune(sweep).folder)))
    assert blocks[2].figure.layout.xaxis.categoryarray == ("4", "12", "30")


def test_distillation_shows_quality_against_latency(project, trained):
    stages = {"student": {"distill": {"teacher": trained("classification")}}, "release": {"export": {"max_drop": 1}}}
    result = run_jobs(jobs_from(project.staged(project.job(), **stages)), Callback(), in_this_process)
    _, texts = drawn(project, result.folder.rpartition("/")[0])
    assert {"milliseconds for one text", "teacher, 0 MB", "export, 0 MB"} <= texts
    assert [cell.row for cell in raytrain.compare([result.folder.rpartition("/")[0]], baseline="student").cells] == [
        *stages
    ]
