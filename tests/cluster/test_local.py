import sys
from unittest import mock

import pytest
from ray.job_submission import JobSubmissionClient

from raytrain.cluster.local.cluster import LocalCluster
from raytrain.process import free_port
from tests.rigs.servers import wait_for

SLOW_TO_SAVE = """
import pathlib, signal, time

here = pathlib.Path(__file__).parent
signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
(here / "started").touch()
signal.sigwait({signal.SIGTERM})
time.sleep(6)
(here / "saved").touch()
"""


@pytest.mark.trial
def test_ray_job_stop_leaves_a_driver_time_to_save(project):
    driver = project.write("driver.py", SLOW_TO_SAVE)
    with LocalCluster(cpus=0, dashboard=True) as cluster:
        client = JobSubmissionClient(cluster.dashboard)
        job = client.submit_job(entrypoint=f"exec {sys.executable} {driver}")
        wait_for((project.folder / "started").exists)
        client.stop_job(job)
        wait_for(lambda: client.get_job_status(job).is_terminal())
    assert (project.folder / "saved").exists()


def test_ports_that_are_chosen_together_all_differ():
    for _ in range(10):
        assert len({free_port() for _ in range(200)}) == 200


def test_a_port_that_another_process_chose_for_the_head_is_given_to_nothing_else(monkeypatch):
    probe = mock.MagicMock()
    probe.__enter__().getsockname.side_effect = [("127.0.0.1", port) for port in (1001, 1002)]
    monkeypatch.setattr("socket.create_server", lambda address: probe)
    assert LocalCluster(cpus=1, dashboard=True, address="127.0.0.1:1001").dashboard == "http://127.0.0.1:1002"
