"""The workers of a local node, which are forked from a process that has made their imports."""

import os
import sys

import psutil
import pytest
import ray

from raytrain.cluster.connection import attached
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

        ray.kill(workers[0])
        wait_for(lambda: not psutil.pid_exists(first["pid"]))
        psutil.Process(second["pid"]).parent().kill()
        assert described(workers[1])["pid"] == second["pid"]
        assert not described(Worker.remote())["has_torch"]
        supervisor = cluster.nodes[0].process.pid
        assert second["pid"] in [process.pid for process in processes_of(supervisor)]
    assert not processes_of(supervisor)
