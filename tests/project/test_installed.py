"""The command as a user has it: installed outside the checkout, on a cluster that it starts for itself."""

import json
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from raytrain.config.stages import jobs_from
from tests.rigs import scripted
from tests.rigs.background import Command
from tests.rigs.project import assert_undisturbed, changed, events, lines, run
from tests.rigs.servers import wait_for

pytestmark = pytest.mark.own_cluster

CHECKOUT = Path(__file__).parents[2]

# Loaded by every Python process of the run, Ray's included. It refuses what it reports.
LOOPBACK_GUARD = """
import os, sys

def watch(event, arguments):
    if event in ("socket.connect", "socket.sendto", "socket.bind") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    elif event == "socket.getaddrinfo":
        host = arguments[0]
    else:
        return
    probing = event == "socket.bind" and arguments[1][1] == 0  # asking for a free port, not listening
    if host not in ("127.0.0.1", "localhost", "::1", None) and not probing:
        with open(os.environ["OFF_LOOPBACK"], "a") as log:
            print(event, host, sys.argv, file=log)
        raise OSError("off loopback")

sys.addaudithook(watch)
"""


@pytest.fixture(scope="module")
def installs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("installs")
    source, pip = folder / "source", [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]
    shutil.copytree(CHECKOUT / "raytrain", source / "raytrain", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(CHECKOUT / name, source)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    for arguments in (["init", "-q"], ["add", "."], ["commit", "-qm", "Copy"]):
        subprocess.run([*git, *arguments], cwd=source, check=True)
    offline = ["--no-index", "--no-deps", "--no-build-isolation"]
    subprocess.run([*pip, "wheel", *offline, "--wheel-dir", folder, source], check=True)
    for name, package in {"wheel": next(folder.glob("*.whl")), "git": f"git+{source.as_uri()}"}.items():
        subprocess.run([*pip, "install", *offline, "--target", folder / name, package], check=True)
        (folder / name / "sitecustomize.py").write_text(LOOPBACK_GUARD)
        ask = [sys.executable, "-c", "import raytrain; print(raytrain.__file__)"]
        found = subprocess.check_output(ask, cwd=folder, env={"PYTHONPATH": folder / name}, text=True)
        assert found.startswith(str(folder / name))
    return folder


def test_a_run_outlives_its_whole_cluster_and_ctrl_c(project, installs, request):
    storage = request.getfixturevalue("bucket") if shutil.which("weed") else str(project.folder / "runs")
    slow, strays = project.write("slow", ""), project.write("strays", "")
    project.write("own_task.py", Path(scripted.__file__).read_text())
    job = project.job(storage=storage, train__steps=100, train__exact=True, checkpoint__every=2)
    job = scripted.scripted(job, slow_while=str(slow))
    file = project.job_file(changed(job, task="own_task:Scripted"))

    def start(install, *arguments):
        site = installs / install
        environment = {"PYTHONPATH": str(site), "OFF_LOOPBACK": str(strays)}
        return Command(site / "bin" / "raytrain", *arguments, folder=project.folder, **environment)

    with start("wheel", "run", file) as first:
        first.until(lambda: events(job, "saved"))
        first.process.send_signal(signal.SIGINT)
        output = first.ends_with(1)
        assert "repeat the command to resume" in output and "Traceback" not in output and "\x1b" not in output
        assert not first.survivors()
    with start("wheel", "status", file, "--json") as asking:
        stopped = json.loads(asking.ends_with(0))
    assert (stopped["state"], stopped["checkpoint_step"]) == ("stopped", lines(job)[-1]["step"])

    with start("git", "run", file, "cluster.workers=2") as second:
        second.until(lambda: "resumed from a checkpoint" in second.output and lines(job)[-1]["workers"] == 2)
        assert any("raylet" in process.name() for process in second.survivors())
        second.process.kill()
        wait_for(lambda: not second.survivors(), 30, what="the cluster to end with its driver")
    assert not strays.read_text()

    slow.unlink()
    result = run(jobs_from(file))
    assert result.steps_redone <= 4
    assert_undisturbed(job, result, redone=result.steps_redone)
