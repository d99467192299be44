"""`raytrain scheduler` on real Ray nodes. Starting a worker is slow, so each test tells a long story."""

import os
import shlex
import signal
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
import pytest
import ray
from ray.job_submission import JobSubmissionClient

import raytrain
from raytrain.cluster.connection import attached
from raytrain.cluster.local.cluster import LocalCluster
from raytrain.config.stages import jobs_from
from raytrain.data.corpus.partitions import PARTITION_BYTES
from raytrain.pipeline.launchers import in_this_process
from raytrain.pipeline.multi_stage import run_jobs
from raytrain.runs.callbacks import Callback
from raytrain.runs.result import read_result
from raytrain.service.attempts import attempt_numbers, last_attempt, read_attempt
from raytrain.service.queue import Queue
from raytrain.storage import locate
from tests.rigs import corpora
from tests.rigs.autoscaler import AutoscalingCluster, demand, worker_nodes
from tests.rigs.background import Command
from tests.rigs.project import assert_undisturbed, changed, events, lines, run, sizes, weights
from tests.rigs.queue import listed
from tests.rigs.scripted import scripted
from tests.rigs.servers import wait_for, webhook
from tests.rigs.sweeps import sweep_of, tune

pytestmark = pytest.mark.own_cluster


@pytest.fixture(autouse=True)
def _importable_rigs(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]), prepend=os.pathsep)


def scheduler(project, storage, *options, **environment):
    return Command(
        sys.executable, "-m", "raytrain", "scheduler", storage, *options, folder=project.folder, **environment
    )


def slow_job(project, name, workers, steps=400, **keys):
    """An exact job that crawls until `hurry` is called."""
    train = {"steps": steps, "batch_size": 8, "micro_batch": 2, "lr": 3e-3, "eval_every": 50, "exact": True}
    job = project.job(name=name, train=train, cluster={"workers": workers, "gpus": 0}, **keys)
    return scripted(job, slow_while=str(project.write(f"slow-{name}", "")))


def hurry(*jobs):
    for job in jobs:
        Path(job.options["slow_while"]).unlink()


def folder(job):
    return locate(job.storage) / job.name


def state(job):
    return listed(job.storage)[job.name].state


def trains_on(job, workers):
    found = listed(job.storage).get(job.name)
    return found and (found.state, found.workers) == ("training", workers) and sizes(job)[-1:] == [workers]


def assert_right_bytes(job):
    alone = changed(job, name=f"{job.name}-alone", cluster={"workers": 1})
    run(alone)
    assert weights(job) == weights(alone)


def test_a_run_gives_a_worker_to_an_urgent_job_and_takes_it_back(project):
    long = slow_job(project, "long", [1, 2])
    urgent = project.job(name="urgent", train__exact=True)
    with webhook() as (url, calls), scheduler(project, long.storage, "--slots=2", f"--webhook={url}") as command:
        raytrain.submit(long, owner="health")
        command.until(lambda: trains_on(long, 2))
        raytrain.submit(urgent, owner="legal", priority=1)
        command.until(lambda: state(urgent) == "finished")
        command.until(lambda: trains_on(long, 2))
        hurry(long)
        assert list(raytrain.logs(folder(long).path, follow=True))[-1].endswith("long: finished, step 400/400")
        command.until(lambda: len(calls) == 2)
        command.process.terminate()
        assert "Traceback" not in command.ends_with(0)
        wait_for(lambda: not command.survivors(), 30)
    assert sizes(long)[-3:] == [2, 1, 2] and len(events(long, "yielded")) == 1 and not events(long, "resumed", "lost")
    assert [(call["name"], call["event"]) for call in calls] == [("urgent", "finished"), ("long", "finished")]
    assert_undisturbed(long, read_result(folder(long)))
    assert_right_bytes(urgent)


@pytest.mark.trial
def test_after_everything_is_killed_a_new_scheduler_finishes_three_runs(project):
    jobs = [slow_job(project, f"run-{seed}", 1, 60, train__seed=seed, checkpoint__every=2) for seed in range(3)]
    with scheduler(project, jobs[0].storage, "--slots=2") as command:
        for job in jobs:
            raytrain.submit(job)
        command.until(lambda: all(events(job, "saved") for job in jobs[:2]))
        assert [state(job) for job in jobs] == ["training", "training", "queued"]
        doomed = command.survivors()
        for number in (signal.SIGSTOP, signal.SIGKILL):  # so that none has time to notice another's death
            for process in doomed:
                with suppress(psutil.NoSuchProcess):
                    process.send_signal(number)
    hurry(*jobs)
    with scheduler(project, jobs[0].storage, "--slots=2") as command:
        command.until(lambda: state(jobs[0]) == state(jobs[1]) == "finished")
        command.until(lambda: state(jobs[2]) == "finished")
        command.process.terminate()
        command.ends_with(0)
    assert [attempt_numbers(folder(job)) for job in jobs] == [[1, 2], [1, 2], [1]]
    assert all(events(job, "resumed")[0]["step"] for job in jobs[:2])
    for job in jobs:
        assert_right_bytes(job)


@pytest.mark.trial
def test_on_s3_the_queue_outlives_its_scheduler_a_driver_and_the_head(project, bucket):
    long = slow_job(project, "long", [1, 2], steps=900, storage=bucket, checkpoint__every=3)
    by_hand = slow_job(project, "by-hand", 1, storage=bucket)
    with ExitStack() as stack:
        cluster = LocalCluster(cpus=2, dashboard=True)
        with cluster:
            first = stack.enter_context(scheduler(project, bucket, RAY_ADDRESS=cluster.dashboard))
            first.until(lambda: "Scheduling" in first.output)
            second = stack.enter_context(scheduler(project, bucket, RAY_ADDRESS=cluster.address))
            second.until(lambda: "Standing by" in second.output)

            ray_jobs = JobSubmissionClient(cluster.dashboard)
            plain = [sys.executable, "-m", "raytrain", "run", str(project.job_file(by_hand))]
            ray_jobs.submit_job(entrypoint=shlex.join(plain))
            first.until(lambda: trains_on(by_hand, 1))
            raytrain.submit(long)
            first.until(lambda: trains_on(long, 1))
            assert "by-hand (outside the queue, 1 CPU)" in listed(bucket)["long"].message
            assert ray_jobs.get_job_status(last_attempt(folder(long)).job) == "RUNNING"

            first.process.kill()
            first.process.wait()
            stopped = raytrain.stop(f"{bucket}/by-hand")
            assert (stopped.state, stopped.step) == ("stopped", raytrain.status(f"{bucket}/by-hand").checkpoint_step)
            second.until(lambda: trains_on(long, 2))
            assert attempt_numbers(folder(long)) == [1]

            arguments = ["raytrain.service.driver", bucket, "long", "1"]
            next(
                each for each in psutil.process_iter(["cmdline"]) if (each.info["cmdline"] or [])[-4:] == arguments
            ).kill()
            second.until(lambda: len(events(long, "resumed")) == 1 and trains_on(long, 2))
            assert "killed by signal 9" in read_attempt(folder(long), 1).message

        second.until(lambda: "Waiting for the cluster" in second.output)
        with LocalCluster(cpus=2, dashboard=True, address=cluster.address) as cluster:
            second.until(lambda: len(events(long, "resumed")) == 2)
            JobSubmissionClient(cluster.dashboard).stop_job(last_attempt(folder(long)).job)
            second.until(lambda: state(long) == "stopped" and not Queue(locate(bucket)).tickets())
            hurry(long, by_hand)
            raytrain.resume(f"{bucket}/long")
            raytrain.resume(f"{bucket}/by-hand")
            second.until(lambda: state(long) == state(by_hand) == "finished")
        assert "Traceback" not in first.output + second.output
    assert_right_bytes(long)
    assert_undisturbed(by_hand, read_result(folder(by_hand)))


@pytest.mark.trial
def test_a_sweep_shrinks_and_pauses_and_its_trials_do_not_change(project):
    job = slow_job(project, "trial", 1, steps=200)
    sweep = sweep_of(project, job, space={"train.lr": {"grid": [1e-3, 3e-3, 1e-2]}})
    one = slow_job(project, "one", 1, steps=100)
    both = project.job(name="both", train__exact=True, cluster__workers=2)
    with scheduler(project, job.storage, "--slots=2") as command:
        raytrain.submit(sweep)
        command.until(lambda: listed(job.storage)["sweep"].workers == 2)
        raytrain.submit(one, priority=1)
        command.until(lambda: trains_on(one, 1) and listed(job.storage)["sweep"].workers == 1)
        raytrain.submit(both, priority=2)
        command.until(lambda: state(one) == listed(job.storage)["sweep"].state == "paused")
        command.until(lambda: state(both) == "finished")
        hurry(one)
        command.until(lambda: state(one) == "finished" and listed(job.storage)["sweep"].workers == 2)
        assert raytrain.stop(f"{job.storage}/sweep").state == "stopped"
        hurry(job)
        raytrain.resume(f"{job.storage}/sweep")
        command.until(lambda: listed(job.storage)["sweep"].state == "finished")
    assert raytrain.status(f"{job.storage}/sweep").trials == tune(sweep, ["name=undisturbed"]).trials
    trials = locate(job.storage) / "sweep" / "trials"
    assert [read_result(trials / name).steps_redone for name in ("001-s0", "002-s0", "003-s0")] == [0, 0, 0]
    assert_undisturbed(one, read_result(folder(one)))


@pytest.mark.trial
def test_zero_stages_errors_and_a_clean_restart(project):
    zero = changed(slow_job(project, "zero", [1, 2], steps=200), train__exact=False, train__zero=2)
    pool = str(project.write("pool.jsonl", corpora.classification(200, seed=9)))
    stages = {"teacher": {}, "student": {"distill": {"teacher": "@teacher", "unlabeled": pool}}}
    staged = project.staged(project.job(name="staged", train__exact=True), **stages, small={"export": {"max_drop": 1}})
    bad = scripted(project.job(name="bad"), poison=2)
    with scheduler(project, zero.storage, "--slots=2") as command:
        raytrain.submit(zero)
        command.until(lambda: trains_on(zero, 2))
        raytrain.submit(staged, priority=1)
        command.until(lambda: trains_on(zero, 1))
        command.until(lambda: listed(zero.storage)["staged"].state == "finished")
        command.until(lambda: trains_on(zero, 2))
        command.process.terminate()
        command.ends_with(0)
    assert raytrain.status(folder(zero).path).checkpoint_step == lines(zero)[-1]["step"]
    hurry(zero)
    raytrain.submit(bad)
    with scheduler(project, zero.storage, "--slots=3") as command:
        command.until(lambda: (state(zero), state(bad)) == ("finished", "failed"))
    assert read_result(folder(zero)).steps_redone == 0 and attempt_numbers(folder(bad)) == [1]
    assert "this row cannot be learnt" in listed(zero.storage)["bad"].message
    expected = run_jobs(jobs_from(staged, {"name": "alone"}), Callback(), in_this_process)
    assert read_result(locate(zero.storage) / "staged/student").metrics == expected.stages["student"].metrics


@pytest.mark.trial
def test_stages_that_do_not_train_get_workers_for_a_large_corpus(project):
    filler = "".join(f"{row['text']} {number}\n" for number, row in enumerate(corpora.language(2000) * 2))
    project.write("large.txt", filler * (PARTITION_BYTES // len(filler) + 2))
    job = project.job("mlm", rows=(48,), data__train="large.txt", cluster__workers=[1, 2])
    raytrain.submit(project.staged(job, texts={"corpus": {}}, train={"data": {"train": "@texts"}}))
    with scheduler(project, job.storage, "--slots=2") as command:
        command.until(lambda: listed(job.storage)["run"].stage == "train")
        command.until(lambda: state(job) == "finished")
    assert command.output.count("run: granted 2 workers") >= 2


@pytest.mark.trial
def test_single_workers_are_moved_so_that_a_whole_node_is_free(project):
    first, second, third = (slow_job(project, name, 1, steps=300) for name in ("first", "second", "third"))
    whole = project.job(name="whole", train__exact=True, cluster={"workers": 2, "replica": 2})
    with LocalCluster(cpus=0, dashboard=True) as cluster:
        cluster.add_node(cpus=2).wait_until_up()
        with scheduler(project, first.storage, RAY_ADDRESS=cluster.dashboard) as command:
            for job in (first, second, third):
                raytrain.submit(job)
            command.until(lambda: trains_on(first, 1) and trains_on(second, 1))
            cluster.add_node(cpus=2)
            command.until(lambda: trains_on(third, 1))
            raytrain.stop(folder(second).path)
            raytrain.submit(whole)
            command.until(lambda: state(whole) == "finished")
            hurry(first, third)
            command.until(lambda: state(first) == state(third) == "finished")
    assert len(events(first, "left") + events(third, "left")) == 1
    assert [read_result(folder(job)).steps_redone for job in (first, third)] == [0, 0]
    for job in (first, third, whole):
        assert_right_bytes(job)


@pytest.mark.trial
def test_the_queue_scales_a_cluster_from_zero_and_back(project):
    long = slow_job(project, "long", [1, 4], steps=600)
    never = project.job(name="never", cluster={"workers": 3, "gpus": 1})
    urgent = project.job(name="urgent", train__exact=True, cluster__gpus=0)
    with (
        AutoscalingCluster(dashboard=True, idle_minutes=0.7) as cluster,
        attached(cluster.address),
        scheduler(project, long.storage, RAY_ADDRESS=cluster.dashboard) as command,
    ):
        raytrain.submit(never)
        command.until(lambda: "can grow to 2 GPUs" in listed(long.storage)["never"].message)
        assert not demand() and not worker_nodes()
        raytrain.submit(long)
        command.until(lambda: trains_on(long, 2))
        raytrain.submit(urgent, priority=1)
        command.until(lambda: state(urgent) == "finished")
        command.until(lambda: trains_on(long, 2))
        hurry(long)
        command.until(lambda: state(long) == "finished")
        command.until(lambda: not demand() and not worker_nodes())
        assert {node["NodeManagerAddress"] for node in ray.nodes()} == {"127.0.0.1"}
    assert_undisturbed(long, read_result(folder(long)))
