"""The workers and jobs of a local node, which are forked from a process that has made their imports."""

import json
import os
import signal
import sys

import psutil
import pytest
import ray

from raytrain.cluster.connection import attached
from raytrain.cluster.jobs_api import UNDER_WAY, JobsApi
from raytrain.cluster.local import fork_server
from raytrain.cluster.local.cluster import LocalCluster
from raytrain.cluster.local.fork_client import suits_the_server
from raytrain.cluster.local.node_supervisor import processes_of
from tests.rigs.servers import wait_for


@pytest.mark.parametrize(
    ("context", "suits"),
    [
        ({}, True),
        ({"py_executable": sys.executable, "env_vars": {"RAY_TRAIN_V2_ENABLED": "1"}, "command_prefix": []}, True),
        ({"env_vars": {"HF_HOME": "/models"}}, False),
        ({"env_vars": {"PYTHONPATH": "/uploaded"}}, False),
        ({"py_executable": "/another/python"}, False),
        ({"command_prefix": ["cd", "/uploaded", "&&"]}, False),
    ],
)
def test_only_a_worker_that_would_import_the_same_is_forked(context, suits):
    assert suits_the_server(context) == suits


@pytest.mark.own_cluster
@pytest.mark.skipif(not fork_server.is_safe_here(), reason="workers are forked only on Linux with no GPU")
def test_workers_are_forked_while_that_is_possible_and_end_with_their_node():
    @ray.remote(num_cpus=0)
    class Worker:
        def describe(self):
            import random

            has_torch = "torch" in sys.modules
            import numpy as np

            draws = random.random(), np.random.random()
            return {"pid": os.getpid(), "has_torch": has_torch, "draws": draws, "home": os.environ.get("HF_HOME")}

    def described(worker):
        return ray.get(worker.describe.remote(), timeout=120)

    with LocalCluster(cpus=1) as cluster, attached(cluster.address):
        workers = [Worker.remote(), Worker.remote()]
        first, second = map(described, workers)
        assert first["has_torch"] and second["has_torch"]
        assert not set(first["draws"]) & set(second["draws"])

        own = described(Worker.options(runtime_env={"env_vars": {"HF_HOME": "/models"}}).remote())
        assert own["home"] == "/models" and not own["has_torch"]

        titles = [" ".join(process.cmdline()) for process in processes_of(cluster.nodes[0].process.pid)]
        assert any("gcs_server" in title for title in titles)
        assert not [title for title in titles if "dashboard.py" in title or "ray.util.client.server" in title]

        ray.kill(workers[0])
        wait_for(lambda: not psutil.pid_exists(first["pid"]))
        psutil.Process(second["pid"]).parent().kill()
        assert described(workers[1])["pid"] == second["pid"]
        assert not described(Worker.remote())["has_torch"]
        supervisor = cluster.nodes[0].process.pid
        assert second["pid"] in [process.pid for process in processes_of(supervisor)]
    assert not processes_of(supervisor)


PROBE = """
import json, os, pathlib, signal, sys, time
report, stops = pathlib.Path(sys.argv[1]), []
signal.signal(signal.SIGTERM, lambda *_: stops.append(1))
signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTERM})
report.with_suffix(".new").write_text(json.dumps({"pid": os.getpid(), "has_torch": "torch" in sys.modules}))
report.with_suffix(".new").rename(report)
while not stops:
    time.sleep(0.02)
time.sleep(0.5)
report.with_suffix(".stops").write_text(str(len(stops)))
sys.exit("the last line")
"""


@pytest.mark.own_cluster
@pytest.mark.skipif(not fork_server.is_safe_here(), reason="jobs are forked only on Linux with no GPU")
def test_a_forked_job_stops_and_ends_as_any_other(tmp_path, monkeypatch):
    (tmp_path / "probe.py").write_text(PROBE)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))

    def start(name, forked=True):
        report = tmp_path / name
        jobs.start(name, "probe", [str(report)], {})
        wait_for(report.exists)
        said = json.loads(report.read_text())
        assert said["has_torch"] == forked
        processes = psutil.process_iter(["cmdline"], ad_value=[])
        (entry_point,) = (each for each in processes if str(report) in each.info["cmdline"])
        return psutil.Process(said["pid"]), entry_point

    def last_words(name):
        wait_for(lambda: jobs.status(name) not in UNDER_WAY)
        return jobs.last_words(name)

    with LocalCluster(cpus=0, dashboard=True) as cluster:
        jobs = JobsApi(cluster.dashboard)
        start("stopped")
        jobs.stop("stopped")
        wait_for(lambda: jobs.status("stopped") == "STOPPED")
        assert (tmp_path / "stopped.stops").read_text() == "1"

        module, entry_point = start("preempted")
        for process in (module, module.parent(), entry_point):  # as Slurm does
            process.terminate()
        assert "ended with status 1" in last_words("preempted") and "the last line" in last_words("preempted")
        assert (tmp_path / "preempted.stops").read_text() == "1"

        for number in (signal.SIGKILL, signal.SIGSEGV):
            start(number.name)[0].send_signal(number)
            assert f"killed by signal {number.value}" in last_words(number.name)

        module, entry_point = start("orphaned")
        server = module.parent().parent()
        entry_point.kill()
        wait_for(lambda: not module.is_running() or module.status() == psutil.STATUS_ZOMBIE)

        server.kill()
        module, entry_point = start("alone", forked=False)
        assert module == entry_point
        module.kill()
