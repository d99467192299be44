"""Real Ray nodes on loopback, under one head. Starting a worker is slow, so each test tells a long story."""

import json
import math
import os
import re
import shlex
import shutil
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import ray
import requests
from ray.util import state

import raytrain
from raytrain import InputError, Stopped
from raytrain.cluster import spot_notice
from raytrain.cluster.connection import attached
from raytrain.cluster.coordinator import NAMESPACE
from raytrain.cluster.local.cluster import LOOPBACK, LocalCluster
from raytrain.cluster.local.node_supervisor import processes_of
from raytrain.cluster.worker_group import WorkerGroup
from raytrain.commands.predict import answers_for
from raytrain.data.preparation.corpus import PrepareOptions
from raytrain.pipeline.executors import choose_executor
from raytrain.pipeline.launchers import on_ray
from raytrain.pipeline.plan import make_plan
from raytrain.process import free_port
from raytrain.runs.callbacks import Callback
from raytrain.sweep.callback import SweepCallback
from raytrain.sweep.runner import run_sweep
from raytrain.sweep.trial_jobs import TrialJobs
from tests.rigs import corpora
from tests.rigs.background import Command, RayRun
from tests.rigs.metadata import metadata_service
from tests.rigs.project import assert_undisturbed, changed, events, folder_of, lines, losses, run, sizes, weights
from tests.rigs.questions import pairs_of, questions_job
from tests.rigs.scripted import gated, scripted
from tests.rigs.servers import wait_for
from tests.rigs.sweeps import HookLog, sweep_of

pytestmark = pytest.mark.xdist_group("ray")

RAY = Path(sys.executable).with_name("ray")


@pytest.fixture(scope="module")
def head():
    with LocalCluster(cpus=0, dashboard=True) as cluster, attached(cluster.address):
        yield cluster


@pytest.fixture
def cluster(head):
    """The cluster, with two nodes of one CPU. Whatever a test does, its runs must give everything back."""
    for node in [head.add_node() for _ in range(2 - len(living(head)))]:
        node.wait_until_up()
    wait_for(lambda: ray.cluster_resources().get("CPU") == 2)
    yield head
    wait_for(lambda: not leftovers(head), 30, what="actors and placement groups to go")


@pytest.fixture
def slow(project):
    return project.write("slow", "")


@pytest.fixture
def worker_groups(monkeypatch):
    """The list of the worker groups that drivers in this process have made."""
    made = []
    monkeypatch.setattr(
        "raytrain.cluster.driver.WorkerGroup", lambda *given: made.append(WorkerGroup(*given)) or made[-1]
    )
    return made


def living(cluster):
    return [node for node in cluster.nodes[1:] if node.process.returncode is None]


def leftovers(cluster):
    actors = state.list_actors(cluster.dashboard, filters=[("state", "!=", "DEAD")], limit=1000)
    lasting = ("AutoscalingCoordinator", "JobSupervisor")  # Ray's own, shared by all jobs
    groups = [group for group in ray.util.placement_group_table().values() if group["state"] != "REMOVED"]
    return groups + [actor.class_name for actor in actors if not any(name in actor.class_name for name in lasting)]


def worker_on(node):
    return next(process for process in processes_of(node.process.pid) if "RayTrainWorker" in process.cmdline()[0])


def node_id(node):
    return next(each["NodeID"] for each in ray.nodes() if each["RayletSocketName"].startswith(f"{node.folder}/"))


def drain(cluster, node, folder):
    """Drain a node as on AWS, by a spot notice."""
    watch = [sys.executable, "-m", spot_notice.__name__, f"--address={cluster.address}", f"--node-id={node_id(node)}"]
    with (
        metadata_service(["notice"]) as (url, _),
        Command(*watch, f"--metadata={url}", folder=folder, **LOOPBACK) as command,
    ):
        command.ends_with(0)
    return node


def test_a_kill_a_sigterm_a_drain_and_the_loss_of_the_coordinator(project, cluster, slow):
    job = project.job(train__steps=400, train__exact=True, train__eval_every=50, cluster__workers=[1, 3])
    job = scripted(job, slow_while=str(slow))
    with RayRun(job) as running:
        running.steps_on(2)
        pending = [group for group in ray.util.placement_group_table().values() if group["state"] == "PENDING"]
        assert len(pending) == 1, "an autoscaler would see the demand for a third worker"

        living(cluster)[0].kill()
        cluster.add_node()
        running.steps_on(1)
        running.steps_on(2)

        (name,) = (actor["name"] for actor in ray.util.list_named_actors(True) if actor["namespace"] == NAMESPACE)
        psutil.Process(ray.get(ray.get_actor(name, NAMESPACE).__ray_call__.remote(lambda _: os.getpid()))).kill()
        running.steps_on(2)

        worker_on(living(cluster)[0]).send_signal(signal.SIGTERM)
        running.until(lambda status: status.workers == 1)  # its replacement comes within a few steps
        running.steps_on(2)

        drained = drain(cluster, living(cluster)[1], project.folder)
        running.steps_on(1)
        drained.kill()
        slow.unlink()
        result = running.future.result()
    assert sizes(job)[-6:] == [2, 1, 2, 1, 2, 1]
    assert [line["event"] for line in events(job, "lost", "left")] == ["lost", "left", "left"]
    assert not events(job, "resumed") and raytrain.status(folder_of(job)).preemptions == 3
    assert_undisturbed(job, result)


@pytest.mark.trial
def test_new_workers_keep_off_avoided_nodes_and_a_success_leaves_a_clean_dashboard(
    project, cluster, slow, worker_groups
):
    def pending():
        table = state.list_placement_groups(cluster.dashboard, filters=[("state", "=", "PENDING")], detail=True)
        return [group.bundles[0].get("label_selector") or {} for group in table]

    job = project.job(name="tidy", train__steps=300, train__exact=True, train__eval_every=100, cluster__workers=[1, 3])
    job = scripted(job, slow_while=str(slow))
    good, bad = living(cluster)
    with RayRun(job) as running:
        running.steps_on(2)
        healthy, doomed = worker_on(good), worker_on(bad)
        worker_groups[0].avoid(frozenset({node_id(good), node_id(bad)}))
        running.until(lambda _: [set(each) for each in pending()] == [{"ray.io/node-id"}])
        running.steps_on(2)
        assert healthy.is_running() and doomed.is_running()

        doomed.kill()
        running.until(lambda _: [set(each) for each in pending()] == [{"ray.io/node-id"}] * 2)
        running.steps_on(1)
        assert ray.available_resources().get("CPU") == 1, "the node has room, and is not used"

        worker_groups[0].avoid(frozenset({node_id(good)}))
        running.steps_on(2)
        assert healthy.is_running() and worker_on(bad) != doomed
        disturbed = time.time() * 1000
        slow.unlink()
        result = running.future.result()
    assert_undisturbed(job, result)

    def tasks():
        listed = state.list_tasks(cluster.dashboard, limit=10_000, detail=True)
        return [task for task in listed if (task.end_time_ms or math.inf) > disturbed]

    wait_for(lambda: all(task.state in ("FINISHED", "FAILED") for task in tasks()) and not leftovers(cluster))
    assert [(task.name, task.error_type) for task in tasks() if task.state == "FAILED"] == []
    names = {task.name for task in state.list_tasks(cluster.dashboard, limit=10_000)}
    assert "tidy: finished at step 300" in names
    assert any(name.startswith("tidy: step 300, dev ") and "accuracy" in name for name in names)


@pytest.mark.skipif(sys.platform != "linux", reason="DeepSpeed is installed on Linux only")
def test_zero_restarts_from_its_checkpoint_on_the_nodes_that_are_left(project, cluster, slow):
    job = project.job(train__steps=40, train__zero=2, cluster__workers=[1, 2], checkpoint__every=3)
    job = scripted(job, slow_while=str(slow))
    with RayRun(job) as running:
        running.steps_on(2)
        running.until(lambda status: status.checkpoint_step)
        living(cluster)[0].kill()
        slow.unlink()
        result = running.future.result()
    assert sizes(job)[-2:] == [2, 1] and result.steps_redone <= 6 and result.preemptions == 1
    plain = changed(job, name="plain", train__zero=0)
    run(plain)
    assert losses(job) == pytest.approx(losses(plain), abs=1e-3)


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_storage_that_is_local_to_each_node_is_refused(project, cluster, monkeypatch):
    monkeypatch.chdir(project.folder)
    with pytest.raises(InputError, match="local to each node"):
        run(project.job(storage="/proc/self/cwd/runs"), launcher=on_ray)  # another folder for each process


def test_labelling_outlives_a_worker_and_predicting_spreads(project, cluster, trained, slow, monkeypatch):
    teacher = gated(trained("classification"), project.folder / "teacher", slow_while=str(slow), poison=-1)
    pool = project.write("pool.jsonl", corpora.classification(2500, seed=5))
    job = project.job(
        distill={"teacher": str(teacher), "unlabeled": str(pool)}, train__exact=True, cluster__workers=[1, 2]
    )
    with RayRun(job) as running:
        running.until(lambda _: list(project.folder.glob("slow-*")))
        psutil.Process(int(next(project.folder.glob("slow-*")).name.partition("-")[2])).kill()
        slow.unlink()
        result = running.future.result()
    assert [line["blocks"] for line in events(job, "labelled")] == [3]
    shutil.rmtree(Path(job.storage, ".cache", "labelled"))
    assert_undisturbed(job, result)

    monkeypatch.setenv("RAY_ADDRESS", cluster.address)
    spread = list(answers_for(result.model, str(pool), (), ["text"], workers=None))
    assert spread == list(raytrain.load(result.model).stream(pool, keep=["text"]))


def test_the_nodes_tokenize_a_corpus(project, cluster, monkeypatch):
    monkeypatch.setattr("raytrain.data.corpus.partitions.PARTITION_BYTES", 2000)
    job = project.job("mlm", [200], cluster__workers=2)
    expected = make_plan(changed(job, storage=project.folder / "here")).data.summary
    monkeypatch.setattr("raytrain.data.executor.map_serially", lambda *_: pytest.fail("the driver had to do it"))
    assert (
        make_plan(job, PrepareOptions(choose_executor(job))).data.summary == expected and len(expected.corpora[0]) > 5
    )


def test_the_nodes_write_questions_through_the_loss_of_one(project, cluster, trained, monkeypatch):
    job = questions_job(project, trained, documents=600)
    monkeypatch.setattr("raytrain.pipeline.executors._is_a_clusters_driver", lambda: False)
    expected = run(changed(job, name="alone"))
    monkeypatch.undo()
    monkeypatch.setattr("raytrain.data.executor.map_serially", lambda *_: pytest.fail("the driver had to do it"))

    class LosesANode(Callback):
        lost = False

        def on_status(self, status):
            if status.message.startswith("2 of") and not self.lost:
                self.lost = True
                living(cluster)[0].kill()

    result = run(changed(job, cluster__workers=2), callback := LosesANode())
    assert callback.lost and result.report == expected.report and pairs_of(result) == pairs_of(expected)


@pytest.mark.trial
def test_a_submitted_job_gets_the_slots_of_a_run_that_has_too_few(project, cluster, monkeypatch):
    monkeypatch.setattr("raytrain.cluster.driver._STARVED_SECONDS", (1, 3))
    job = project.job()
    for split in ("train", "dev", "test"):
        project.write(f"upload/data/{split}.jsonl", (project.folder / f"{split}.jsonl").read_text())
    text = f"task: classification\nmodel: {job.model}\nstorage: {job.storage}\ntrain: {{steps: 5}}\n"
    project.write("upload/jobs/run.yaml", text + "data: {root: ../data, train: train.jsonl, test: test.jsonl}\n")
    submit = [RAY, "job", "submit", f"--address={cluster.dashboard}", "--working-dir", "."]
    command = [sys.executable, "-m", "raytrain", "run", "jobs/run.yaml"]
    with RayRun(changed(job, name="greedy", cluster__workers=3)) as greedy:
        greedy.until(lambda status: status.message == "need 3, have 2")
        with Command(*submit, "--", *command, folder=project.folder / "upload", **LOOPBACK) as submitted:
            assert "run finished: 5 steps" in submitted.ends_with(0)
        greedy.stopping = True
        with pytest.raises(Stopped):
            greedy.future.result()
    assert raytrain.load(folder_of(job)).labels == ("finance", "health", "law")


@pytest.mark.trial
def test_a_sweep_through_ray_job_submit_outlives_a_node_and_its_driver(project, cluster, slow):
    job = scripted(project.job(train__steps=60, train__exact=True, checkpoint__every=2), slow_while=str(slow))
    project.write("upload/own_task.py", Path(sys.modules[scripted.__module__].__file__).read_text())
    project.write("upload/job.yaml", project.job_file(changed(job, task="own_task:Scripted")).read_text())
    rates = [1e-3, 2e-3, 3e-3, 4e-3, 5e-3]
    project.write("upload/rates.yaml", f"job: job.yaml\nspace: {{train.lr: {{grid: {rates}}}}}")
    folder, upload = project.folder / "runs" / "rates", project.folder / "upload"
    submit = [RAY, "job", "submit", f"--address={cluster.dashboard}", "--working-dir", "."]
    submit += ["--", sys.executable, "-m", "raytrain", "tune", "rates.yaml"]
    trials = [changed(job, storage=folder / "trials", name=f"00{n}-s0", train__lr=lr) for n, lr in enumerate(rates, 1)]

    def holder(run):
        return json.loads(max((run / "lease").iterdir()).read_text())["pid"]

    with Command(*submit, folder=upload, PYTHONUNBUFFERED="1", **LOOPBACK) as first:
        first.until(lambda: all(events(trial, "saved") for trial in trials[:2]))
        killed, warned = living(cluster)
        busy = {process.pid for process in processes_of(warned.process.pid)}
        (noticed,) = (trial for trial in trials[:2] if holder(folder_of(trial)) in busy)
        killed.kill()
        drain(cluster, warned, project.folder)
        first.until(lambda: raytrain.status(folder_of(noticed)).state == "stopped")
        assert raytrain.status(folder_of(noticed)).checkpoint_step == lines(noticed)[-1]["step"]
        warned.kill()
        cluster.add_node()
        first.until(lambda: any(events(trial, "resumed") for trial in trials[:2]))
        dashboard, token = re.search(r"dashboard: (\S+) \(it asks for the token in (\S+)\)", first.output).groups()
        bearer = {"Authorization": f"Bearer {Path(token).expanduser().read_text().strip()}"}
        assert [requests.get(f"{dashboard}/api/jobs/", headers=each).ok for each in ({}, bearer)] == [False, True]
        assert requests.get(dashboard).ok
        assert "002-s0 train.lr=0.002 seed=0" in {task.name for task in state.list_tasks(dashboard, limit=10_000)}
        psutil.Process(holder(folder)).kill()
        first.ends_with(1)
    slow.unlink()
    with Command(*submit, folder=upload, **LOOPBACK) as second:
        output = second.ends_with(0)
    assert "rates: 5 finished" in output and "Traceback" not in output
    assert len([actor for actor in state.list_actors(dashboard, limit=1000) if actor.class_name == "TrialActor"]) <= 8
    for trial in trials[:2]:
        assert events(trial, "resumed")
        twin = changed(trial, name=f"twin-{trial.name}", storage=project.folder / "twins")
        run(twin)
        assert weights(trial) == weights(twin)

    command, port = shlex.split(re.search(r"Curves: (.*)", output)[1]), free_port()
    board = [RAY.with_name(command[0]), *command[1:], "--host=127.0.0.1", f"--port={port}", "--load_fast=false"]
    with Command(*board, folder=upload) as shown:
        assert sorted(shown.until(lambda: rates_in_tensorboard(port, len(rates)))) == rates


@pytest.mark.trial
def test_trials_of_two_workers_take_turns_and_a_pruned_one_gives_its_slots_back(project, cluster, slow):
    job = scripted(project.job(train__steps=40, cluster__workers=2), slow_while=str(slow))
    space = {"train.lr": {"grid": [1e30, 1e-2]}}
    sweep = sweep_of(project, job, space=space, scheduler={"kind": "asha", "every": 0.05}, metric="loss")
    for key, said in {"cluster.workers=3": "needs 3 CPUs, and the", "cluster.replica=2": "2 CPUs on one node"}.items():
        with pytest.raises(InputError, match=said):
            raytrain.tune(sweep, [key, "name=greedy"])

    class Hurrying(SweepCallback):
        def trials(self, record, running):
            assert len(running) <= 1
            if "002-s0" in running:
                slow.unlink(missing_ok=True)

    result = run_sweep(TrialJobs(sweep), Hurrying(), tune_callbacks=[log := HookLog()])
    assert log.ended() == ["001-s0", "002-s0"] and log.steps("002-s0") == [*range(2, 41, 2), 40]
    assert result.result_grid().get_best_result().checkpoint.path == f"{result.folder}/trials/002-s0/model"
    assert [trial["status"] for trial in result.trials] == ["pruned", "finished"]
    assert set(sizes(changed(job, storage=Path(result.folder, "trials"), name="002-s0"))) == {2}


def rates_in_tensorboard(port, wanted):
    query = {"allowedStatuses": ["STATUS_UNKNOWN", "STATUS_SUCCESS"], "sliceSize": 99}
    with suppress(requests.RequestException):
        groups = requests.post(f"http://127.0.0.1:{port}/data/plugin/hparams/session_groups", json=query).json()
        found = [group["hparams"]["train.lr"] for group in groups["sessionGroups"] if group["metricValues"]]
        return len(found) == wanted and found
