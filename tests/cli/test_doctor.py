"""`raytrain doctor` on real Ray nodes, some of which are really broken."""

import json
import os
import shutil
import socket
import sys
from pathlib import Path
from unittest import mock

import pytest
import ray

import raytrain
from raytrain.cluster.connection import attached
from raytrain.cluster.local.cluster import LOOPBACK, LocalCluster
from raytrain.storage import locate
from tests.rigs.background import Command

PATIENT = ("--timeout", 120)


def doctor(project, *arguments, status, **environment):
    command = [sys.executable, "-m", "raytrain", "doctor", *arguments]
    with Command(*command, folder=project.folder, **environment) as running:
        output = running.ends_with(status)
    print(output)
    assert "Traceback" not in output
    return " ".join(output.split())  # its lines are wrapped


def report(project, cluster, *arguments, status):
    return json.loads(doctor(project, *arguments, "--json", status=status, RAY_ADDRESS=cluster.address))


def add_node(cluster, cpus=1, gpus=0, first_on_path=None, interface="lo", **environment):
    """Nodes inherit this process's environment."""
    if first_on_path:
        environment["PYTHONPATH"] = os.pathsep.join([str(first_on_path), *sys.path])
        environment["PYTHONSAFEPATH"] = "1"  # or the working folder would come before it
    with mock.patch.dict(os.environ, environment), mock.patch.dict(LOOPBACK, GLOO_SOCKET_IFNAME=interface):
        return cluster.add_node(cpus, gpus).wait_until_up()


def named(found, **resources):
    (name,) = (node["name"] for node in found["nodes"] if resources.items() <= node["resources"].items())
    return name


def with_verdict(found, verdict):
    return [(each["check"], *each["nodes"]) for each in found["findings"] if each["verdict"] == verdict]


@pytest.mark.own_cluster
def test_a_sound_cluster_passes_and_a_faulty_node_is_named(project, bucket):
    job = project.job_file(project.job(storage=bucket, cluster__workers=2))
    with LocalCluster(cpus=1) as cluster:
        add_node(cluster, AWS_ACCESS_KEY_ID="")
        output = doctor(project, job, *PATIENT, status=0, RAY_ADDRESS=cluster.address)
        assert "among 2 nodes, over gloo" in output and "1 node used the driver's credentials" in output

        older = project.write("older/transformers-4.0.dist-info/METADATA", "Name: transformers\nVersion: 4.0\n")
        add_node(cluster, cpus=3, first_on_path=older.parents[1], interface="gone0", AWS_SECRET_ACCESS_KEY="wrong")
        found = report(project, cluster, job, *PATIENT, status=1)
    faulty = named(found, CPU=3)
    assert with_verdict(found, "failed") == [("versions", faulty), ("storage", faulty), ("network", faulty)]
    versions, storage, network = (each for each in found["findings"] if each["verdict"] == "failed")
    assert "transformers is 4.0" in versions["message"] and "credentials" in storage["cure"]
    assert "gone0" in network["message"] and "GLOO_SOCKET_IFNAME" in network["cure"]
    assert not locate(bucket).files()


@pytest.mark.own_cluster
def test_a_head_that_never_answers_does_not_hang_it(project):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        output = doctor(project, "--timeout", 2, status=1, RAY_ADDRESS=f"127.0.0.1:{silent.getsockname()[1]}")
    assert "Ray gave no answer" in output


@pytest.mark.trial
def test_with_no_cluster_and_no_job_it_checks_this_machine(project):
    output = doctor(project, "storage=runs", *PATIENT, status=0)
    assert "2 processes on one node" in output and not list((project.folder / "runs").iterdir())


@pytest.mark.trial
def test_an_empty_cluster_and_a_busy_one_are_called_so(project):
    ray_command = Path(sys.executable).with_name("ray")
    with LocalCluster(cpus=0, dashboard=True) as cluster, attached(cluster.address):
        command = [sys.executable, "-m", "raytrain", "doctor", f"storage={project.folder}", *PATIENT]
        submit = [ray_command, "job", "submit", "--address", cluster.dashboard, "--", *command]
        with Command(*submit, folder=project.folder) as submitted:
            submitted.process.wait(300)
        print(submitted.output)
        assert "room for 0 workers" in submitted.output and "1 fault to mend" in submitted.output

        add_node(cluster)
        ray.get(ray.util.placement_group([{"CPU": 1}]).ready())
        output = doctor(project, "storage=runs", *PATIENT, status=0, RAY_ADDRESS=cluster.address)
        assert "it is busy" in output and "An all-reduce of" in output


@pytest.mark.trial
def test_nodes_that_hang_have_other_code_or_lack_their_gpu(project):
    other = project.folder / "other"
    shutil.copytree(Path(raytrain.__file__).parent, other / "raytrain")
    shutil.rmtree(other / "raytrain" / "cluster" / "probes")
    stalled = project.write("stalled/torch.py", "import time\ntime.sleep(3600)\n").parent
    with LocalCluster(cpus=0) as cluster:
        add_node(cluster, 1, gpus=1, PATH=str(other), CUDA_VISIBLE_DEVICES="99")  # no card and no nvidia-smi anywhere
        add_node(cluster, cpus=2, first_on_path=other)
        add_node(cluster, cpus=3, first_on_path=stalled)
        found = report(project, cluster, "storage=runs", "--timeout", 90, status=1)
    said = {each["nodes"][0]: each["message"] for each in found["findings"] if each["verdict"] == "failed"}
    assert "no NVIDIA driver" in said[named(found, CPU=1)] and "other code" in said[named(found, CPU=2)]
    assert "torch does not load: no answer" in said[named(found, CPU=3)] and len(said) == 3
