"""Batch scripts under a real Slurm, with three nodes of one CPU and one device that passes for a GPU."""

import shlex
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

import raytrain
from raytrain.commands.slurm import batch_script, scheduler_script
from tests.rigs.project import assert_undisturbed, events, folder_of, lines, sizes
from tests.rigs.scripted import scripted
from tests.rigs.servers import wait_for
from tests.rigs.slurm import NODES, running_slurm


@pytest.fixture
def slurm():
    with running_slurm() as running:
        yield running


@pytest.fixture
def slow(project):
    return project.write("slow", "")


def exact_job(project, slow, workers, steps=600):
    train = {"steps": steps, "batch_size": 8, "micro_batch": 2, "lr": 3e-3, "eval_every": 40, "exact": True}
    job = project.job(train=train, cluster__workers=workers, cluster__gpus=0)
    return scripted(job, slow_while=str(slow))


def script_for(project, job, *overrides):
    return project.write("job.sbatch", batch_script(project.job_file(job), overrides, "spot", "1:00:00", None))


def released_script_for(project, job):
    """As version 0.1.0 printed it, for one or two workers."""
    places = {"PYTHON": sys.executable, "FOLDER": project.folder, "JOB_FILE": project.job_file(job)}
    script = Path(__file__).with_name("released.sbatch").read_text()
    for name, place in places.items():
        script = script.replace(f"@{name}@", shlex.quote(str(place)))
    return project.write("job.sbatch", script)


def trains_on(job, workers):
    return [line["workers"] for line in lines(job)[-2:]] == [workers] * 2


def commands_on(slurm, node):
    found = {}
    for process in slurm.processes(node):
        with suppress(psutil.Error):
            found[process] = " ".join(process.cmdline())
    return found


def raylets(slurm):
    commands = [line for node in NODES for line in commands_on(slurm, node).values()]
    return [line for line in commands if line.partition(" ")[0].endswith("/raylet")]


def resources_of(raylet):
    words = raylet.partition("--static_resource_list=")[2].split()[0].split(",")
    return dict(zip(words[::2], map(float, words[1::2]), strict=True))


def with_workers(project, job, count):
    """Each allocation reads the job file anew. Given a range, a quick worker could finish before another joins."""
    project.job_file(job.with_values("cluster", workers=(count, count)))


@pytest.mark.own_cluster
def test_a_preempted_run_saves_is_requeued_and_ends_as_if_undisturbed(project, slurm, slow):
    job = exact_job(project, slow, workers=[1, 2], steps=60)
    script = script_for(project, job)
    with_workers(project, job, 2)
    batch = slurm.submit(script)
    batch.until(lambda: trains_on(job, 2))
    with_workers(project, job, 1)
    assert [(each["CPU"], each.get("GPU", 0)) for each in map(resources_of, raylets(slurm))] == [(1, 0)] * 2
    slurm.preempt("n2,n3")
    batch.until(lambda: batch["Restarts"] == "1")
    status = raytrain.status(folder_of(job))
    assert (status.state, status.checkpoint_step) == ("stopped", lines(job)[-1]["step"])
    slow.unlink()
    assert "Traceback" not in batch.ends_as("COMPLETED", restarts=1)
    assert sizes(job) == [2, 1]
    assert_undisturbed(job, raytrain.run(job))


@pytest.mark.trial
def test_a_run_whose_first_node_dies_is_requeued_and_ends_as_if_undisturbed(project, slurm, slow):
    job = exact_job(project, slow, workers=[1, 2], steps=40).with_values("checkpoint", every=3)
    slurm.preempt("n3")
    script = script_for(project, job)
    with_workers(project, job, 1)
    batch = slurm.submit(script)
    batch.until(lambda: lines(job))
    saved = batch.until(lambda: raytrain.status(folder_of(job)).checkpoint_step)
    slurm.lose(batch["BatchHost"])
    slow.unlink()
    batch.ends_as("COMPLETED", restarts=1)
    assert events(job, "resumed")[0]["step"] >= saved
    result = raytrain.run(job)
    assert_undisturbed(job, result, redone=result.steps_redone)


@pytest.mark.trial
def test_a_released_script_joins_its_nodes_and_outlives_the_first(project, slurm, slow):
    batch = slurm.submit(released_script_for(project, exact_job(project, slow, workers=2)), "--nodes=2")
    batch.until(lambda: len(raylets(slurm)) == 2)
    slurm.lose(batch["BatchHost"])
    batch.until(lambda: batch["Restarts"] == "1")


@pytest.mark.trial
def test_a_run_outlives_a_node_and_is_requeued_when_too_few_are_left(project, slurm, slow):
    job = exact_job(project, slow, workers=[2, 3])
    batch = slurm.submit(script_for(project, job))
    batch.until(lambda: trains_on(job, 3))
    slurm.lose("n3")
    batch.until(lambda: trains_on(job, 2))
    assert batch["Restarts"] == "0"
    slurm.lose("n2")
    batch.until(lambda: batch["JobState"] == "PENDING")
    status = raytrain.status(folder_of(job))
    assert (status.state, status.checkpoint_step) == ("stopped", lines(job)[-1]["step"])
    assert "needs 2 nodes and has 1 left" in batch.output


@pytest.mark.trial
@pytest.mark.parametrize("library", ["libtorch", "_pydantic_core"])
def test_sigterm_while_a_library_loads_requeues(project, slurm, slow, library):
    def is_loading():
        heads = [process for process, line in commands_on(slurm, "n1").items() if "allocation head" in line]
        return any(library in Path(f"/proc/{process.pid}/maps").read_text() for process in heads)

    batch = slurm.submit(released_script_for(project, exact_job(project, slow, workers=1)), "--nodes=1")
    batch.until(is_loading)
    slurm.run("scancel", "--signal=TERM", batch.id)
    batch.until(lambda: batch["Restarts"] == "1")
    assert "Traceback" not in batch.output


@pytest.mark.trial
def test_sigterm_before_python_has_started_requeues(project, slurm, slow):
    stall = "import sys, time\nif 'head' in sys.orig_argv:\n    print('stalled', flush=True)\n    time.sleep(400)\n"
    site = project.write("site/sitecustomize.py", stall).parent
    script = script_for(project, exact_job(project, slow, workers=1))
    batch = slurm.submit(script, f"--export=ALL,PYTHONPATH={site}:{Path(raytrain.__file__).parents[1]}")
    batch.until(lambda: "stalled" in batch.output)
    slurm.preempt("n1")
    batch.until(lambda: batch["Restarts"] == "1")


@pytest.mark.trial
def test_a_time_limit_that_allows_no_step_is_not_requeued(project, slurm, slow):
    job = exact_job(project, slow, workers=2)  # on one node it waits for ever, so however fast the machine is
    output = slurm.submit(script_for(project, job), "--time=3", "--nodes=1").ends_as("FAILED", restarts=0)
    assert "time limit of 3 min is too short" in output and "Traceback" not in output


@pytest.mark.trial
def test_a_run_that_has_advanced_is_requeued_at_its_time_limit(project, slurm, slow):
    job = exact_job(project, slow, workers=1)
    batch = slurm.submit(script_for(project, job))
    batch.until(lambda: trains_on(job, 1))
    hours, minutes, _ = map(int, batch["RunTime"].split(":"))
    slurm.run("scontrol", "update", f"JobId={batch.id}", f"TimeLimit={60 * hours + minutes + 3}")
    batch.until(lambda: batch["Restarts"] == "1")
    assert raytrain.status(folder_of(job)).checkpoint_step == lines(job)[-1]["step"]


@pytest.mark.trial
def test_a_cancelled_run_and_a_mistaken_one_are_not_requeued(project, slurm, slow):
    job = exact_job(project, slow, workers=1)
    batch = slurm.submit(script_for(project, job))
    batch.until(lambda: trains_on(job, 1))
    slurm.run("scancel", batch.id)
    batch.ends_as("CANCELLED", restarts=0)
    wait_for(lambda: not raylets(slurm))
    mistaken = slurm.submit(script_for(project, job, "name=a (b)", "data.label=kind"))
    assert "kind" in mistaken.ends_as("FAILED", restarts=0)
    assert (mistaken["ExitCode"], batch["JobState"]) == ("2:0", "CANCELLED")


@pytest.mark.trial
def test_ray_is_given_the_allotted_gpus(project, slurm):
    batch = slurm.submit(script_for(project, project.job(cluster__workers=2)))
    batch.until(lambda: len(raylets(slurm)) == 2)
    assert [resources_of(raylet).get("GPU") for raylet in raylets(slurm)] == [1, 1]


@pytest.mark.trial
def test_the_scheduler_runs_in_an_allocation_and_its_queue_outlives_a_preemption(project, slurm, slow):
    long = exact_job(project, slow, workers=[1, 2], steps=200)
    raytrain.submit(long)
    script = scheduler_script([long.storage], "spot", "1:00:00", nodes="1-2", cpus=1, gpus=0)
    batch = slurm.submit(project.write("scheduler.sbatch", script))
    batch.until(lambda: trains_on(long, 2))
    assert [(each["CPU"], each.get("GPU", 0)) for each in map(resources_of, raylets(slurm))] == [(1, 0)] * 2
    slurm.preempt("n2,n3")
    batch.until(lambda: batch["Restarts"] == "1")
    assert raytrain.status(folder_of(long)).checkpoint_step == lines(long)[-1]["step"]
    slow.unlink()
    batch.until(lambda: raytrain.status(folder_of(long)).state == "finished")
    slurm.run("scancel", batch.id)
    assert "Traceback" not in batch.ends_as("CANCELLED", restarts=1)
    assert sizes(long)[-2:] == [2, 1]
    assert_undisturbed(long, raytrain.run(long))
