"""Runs and sweeps under Ray's real autoscaler. Each test starts with no worker node, and must end with none."""

import json
import os
import signal
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
import ray
from ray.job_submission import JobStatus, JobSubmissionClient

import raytrain
from raytrain import InputError, RaytrainError, TrainingError
from raytrain.cluster.connection import attached
from raytrain.cluster.worker_group import WorkerGroup
from raytrain.commands.predict import answers_for
from raytrain.pipeline.launchers import on_ray
from raytrain.sweep.callback import SweepCallback
from raytrain.sweep.runner import run_sweep
from raytrain.sweep.trial_jobs import TrialJobs
from tests.rigs import autoscaler, corpora
from tests.rigs.autoscaler import AutoscalingCluster, demand, gpus_in_use, worker_nodes
from tests.rigs.background import RayRun
from tests.rigs.project import assert_undisturbed, events, folder_of, lines, run, sizes
from tests.rigs.scripted import scripted
from tests.rigs.servers import wait_for
from tests.rigs.sweeps import sweep_of

pytestmark = [pytest.mark.own_cluster, pytest.mark.skipif(sys.platform != "linux", reason="starts nodes on Linux")]


@pytest.fixture(scope="module")
def cluster():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(Path(__file__).parents[2]), prepend=os.pathsep)
        with AutoscalingCluster(dashboard=True) as cluster:
            yield cluster


@pytest.fixture
def slow(project):
    return project.write("slow", "")


@contextmanager
def from_zero(cluster, cards):
    hook = f"{autoscaler.__name__}.{autoscaler.plug_in_a_card.__name__}"
    with attached(cluster.address, setup_hook=hook if cards else None):
        wait_for(lambda: not worker_nodes(), what="an empty cluster")
        yield
        # Well before the three minutes after which a request that nobody withdrew would lapse.
        wait_for(lambda: not demand(), 60, what="the demand to be withdrawn")
        wait_for(lambda: not worker_nodes(), what="the cluster to scale down")
        assert {node["NodeManagerAddress"] for node in ray.nodes()} == {"127.0.0.1"}


def test_a_run_scales_the_cluster_from_zero_and_back(project, cluster, slow):
    with from_zero(cluster, cards=True):
        with pytest.raises(InputError, match="needs 50 CPUs, and the cluster can grow to only 2"):
            run(project.job(rows=[100], name="greedy", train__batch_size=100, cluster__workers=50), launcher=on_ray)
        assert not demand()
        job = scripted(project.job(train__steps=200, cluster__workers=2), slow_while=str(slow))
        with RayRun(job) as running:
            running.steps_on(2)
            running.until(lambda _: gpus_in_use() == len(worker_nodes()) == 2)
            slow.unlink()
            running.future.result()
    assert json.loads((folder_of(job) / "result.json").read_text())["provenance"]["gpus"] == 1


@pytest.mark.trial
def test_a_sweep_scales_the_cluster_from_zero_and_back(project, cluster, slow):
    job = scripted(project.job(train__steps=200), slow_while=str(slow))
    sweep = sweep_of(project, job, space={"train.lr": {"grid": [1e-3, 2e-3, 3e-3]}})

    class Hurrying(SweepCallback):
        def trials(self, record, running):
            assert len(running) <= 2
            if sum(bool(status and status.step) for status in running.values()) == 2 and gpus_in_use() == 2:
                slow.unlink(missing_ok=True)

    with from_zero(cluster, cards=True):
        with pytest.raises(InputError, match="can grow to only 2"):
            raytrain.tune(sweep, ["cluster.workers=50", "name=greedy"])
        result = run_sweep(TrialJobs(sweep), Hurrying())
    assert [trial["status"] for trial in result.trials] == ["finished"] * 3 and not slow.exists()


@pytest.mark.trial
def test_a_gpu_that_torch_cannot_see_is_never_swapped_for_the_cpu(project, cluster, trained, monkeypatch):
    said, teacher = "reserved a GPU on the node .* PyTorch finds none", trained("classification")
    pool = project.write("pool.jsonl", corpora.classification(20, seed=5))
    with from_zero(cluster, cards=False):
        with pytest.raises(TrainingError, match=said):
            raytrain.tune(sweep_of(project, project.job(), space={"train.lr": {"grid": [1e-3]}}))
        with pytest.raises(RaytrainError, match=said):
            run(project.job(name="student", distill={"teacher": str(teacher), "unlabeled": str(pool)}), launcher=on_ray)
        monkeypatch.setenv("RAY_ADDRESS", cluster.address)
        with pytest.raises(RaytrainError, match=said):
            list(answers_for(teacher, str(pool), (), [], workers=None))
        with pytest.raises(TrainingError, match=said):
            run(project.job(), launcher=on_ray)


@pytest.mark.trial
@pytest.mark.parametrize("zero", [0, 1])
def test_an_avoided_node_is_shut_down_and_replaced(project, cluster, slow, zero, monkeypatch):
    worker_groups = []
    monkeypatch.setattr(
        "raytrain.cluster.driver.WorkerGroup",
        lambda *given: worker_groups.append(WorkerGroup(*given)) or worker_groups[-1],
    )
    keys = {"train__steps": 2000, "train__zero": zero, "cluster__workers": [1, 2], "cluster__gpus": 0}
    with from_zero(cluster, cards=False), RayRun(scripted(project.job(**keys), slow_while=str(slow))) as running:
        running.steps_on(2)
        before = worker_nodes()
        actors = ray._private.state.actors(actor_state_name="ALIVE").values()
        doomed = next(actor for actor in actors if actor["ActorClassName"] == "RayTrainWorker")
        worker_groups[0].avoid(frozenset({doomed["Address"]["NodeID"]}))
        running.steps_on(2)
        os.kill(doomed["Pid"], signal.SIGKILL)
        running.until(lambda _: worker_nodes() - before)
        running.steps_on(2)
        assert before - worker_nodes() == {doomed["Address"]["NodeID"]}


@pytest.mark.trial
def test_ray_job_stop_leaves_a_whole_checkpoint_and_no_demand(project, cluster, slow):
    job = project.job(train__steps=400, train__exact=True, cluster__workers=[1, 3], cluster__gpus=0)
    job = scripted(job, slow_while=str(slow))
    with from_zero(cluster, cards=False):
        client = JobSubmissionClient(cluster.dashboard)
        name = client.submit_job(entrypoint=f"{sys.executable} -m raytrain run {project.job_file(job)}")
        wait_for(lambda: 2 in sizes(job) or client.get_job_status(name).is_terminal(), 300)
        assert demand() and not events(job, "saved"), client.get_job_logs(name)
        client.stop_job(name)
        wait_for(lambda: client.get_job_status(name) == JobStatus.STOPPED)
        assert "The last checkpoint is at step" in client.get_job_logs(name)
    status = raytrain.status(folder_of(job))
    assert (status.state, status.checkpoint_step) == ("stopped", lines(job)[-1]["step"])
    slow.unlink()
    assert_undisturbed(job, run(job))
