"""The batch script, run by bash against stand-ins for Slurm's commands. Its nodes are real, on this host."""

import json
import os
import signal
import subprocess
import sys

import pytest

import raytrain
from raytrain import InputError
from raytrain.pipeline.slurm import batch_script
from tests.rigs.background import Command
from tests.rigs.project import folder_of, lines
from tests.rigs.scripted import scripted
from tests.rigs.servers import wait_for

SRUN = 'while [[ $1 == --* ]]; do shift; done; exec "$@"'


def submit(project, script, nodes, srun=SRUN):
    for name, body in {"srun": srun, "scontrol": f'echo "$@" >> "{project.folder}/scontrol.log"'}.items():
        project.write(f"bin/{name}", f"#!/bin/bash\n{body}\n").chmod(0o755)
    allocation = {"SLURM_JOB_ID": "41", "SLURM_JOB_NUM_NODES": str(nodes), "SLURM_CPUS_PER_TASK": "1"}
    path = f"{project.folder}/bin:{os.environ['PATH']}"
    file = project.write("job.sbatch", script)
    return Command("bash", file, folder=project.folder, PATH=path, SLURMD_NODENAME="localhost", **allocation)


@pytest.mark.own_cluster
def test_a_preempted_allocation_saves_and_requeues(project):
    job = project.job(train__steps=999, cluster__workers=2, cluster__gpus=0)
    job = scripted(job, slow_while=str(project.write("slow", "")))
    with submit(project, batch_script(project.job_file(job), [], "spot", "1:00:00", None), nodes=2) as batch:
        batch.until(lambda: len(lines(job)) > 1)
        raylets = [" ".join(process.cmdline()) for process in batch.survivors() if process.name() == "raylet"]
        assert len(raylets) == 2 and all("CPU,1," in raylet and "GPU" not in raylet for raylet in raylets)
        for process in batch.survivors():
            if process.pid != batch.process.pid:  # Slurm signals every process of every step
                process.send_signal(signal.SIGTERM)
        batch.ends_with(75)
        wait_for(lambda: not batch.survivors(), 60)
    status = raytrain.status(folder_of(job))
    assert (status.state, status.checkpoint_step, lines(job)[0]["workers"]) == ("stopped", lines(job)[-1]["step"], 2)
    assert (project.folder / "scontrol.log").read_text() == "requeue 41\n"


@pytest.mark.parametrize("status", [0, 1, 2])
def test_users_values_arrive_as_typed_and_only_a_stop_requeues(project, monkeypatch, status):
    odd = "it's $(touch owned) `touch owned` \"; x\n#SBATCH --y"
    file = project.write(f"{odd}/job.yaml", project.job_file(project.job()).read_text())
    monkeypatch.chdir(file.parent)
    script = batch_script(file, [f"data.text={odd}", "name=a (b)"], None, "5", None)
    srun = f'printf "%s\\0" "$PWD" "$RAYTRAIN_HEAD" "$RAY_AUTH_TOKEN" "${{@: -3}}"; exit {status}'
    heard = []
    for _ in range(2):
        with submit(project, script, nodes=1, srun=srun) as batch:
            heard.append(batch.ends_with(status).split("\0")[:-1])
    folder, address, token, *arguments = heard[0]
    assert (folder, arguments) == (str(file.parent), [str(file), f"data.text={odd}", "name=a (b)"])
    assert address.startswith("127.0.0.1:") and address != heard[1][1] and token != heard[1][2]
    assert not list(project.folder.rglob("owned")) and not (project.folder / "scontrol.log").exists()


def test_the_allocation_follows_the_job(project):
    file = project.job_file(project.job(cluster={"workers": [4, 16], "replica": 4, "cpus": 6}))
    command = [sys.executable, "-m", "raytrain", "slurm", file, "--partition", "spot"]
    directives = {line.split()[1] for line in subprocess.check_output(command, text=True).splitlines() if "#SB" in line}
    assert {"--nodes=1-4", "--cpus-per-task=24", "--gres=gpu:4", "--partition=spot", "--requeue"} <= directives


@pytest.mark.parametrize(("partition", "time", "per_node"), [("a\nb", "5", 2), ("a", "5 h", 2), ("a", "5", 3)])
def test_what_slurm_would_misread_is_refused(project, partition, time, per_node):
    file = project.job_file(project.job(cluster={"workers": 4, "replica": 2}))
    with pytest.raises(InputError, match=r"partition|--time|--per-node"):
        batch_script(file, [], partition, time, per_node)


def test_an_allocation_has_what_any_stage_needs(project):
    tree = project.staged(project.job(), first={"cluster": {"gpus": 0}}, second={"cluster": {"cpus": 4}})
    script = batch_script(project.write("job.yaml", json.dumps(tree)), [], None, "1:00:00", None)
    assert "--gres=gpu:1" in script and "--cpus-per-task=4" in script
