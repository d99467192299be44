"""The batch script as a text, and as bash reads it. `test_under_slurm.py` submits it."""

import json
import os
import subprocess
import sys

import pytest

from raytrain import InputError
from raytrain.commands.scontrol import seconds_in
from raytrain.commands.slurm import batch_script
from tests.rigs.background import Command


def test_users_values_arrive_as_typed(project, monkeypatch):
    odd = "it's $(touch owned) `touch owned` \"; x\n#SBATCH --y"
    file = project.write(f"{odd}/job.yaml", project.job_file(project.job()).read_text())
    monkeypatch.chdir(file.parent)
    script = project.write("job.sbatch", batch_script(file, [f"data.text={odd}", "name=a (b)"], None, "5", None))
    echo = '#!/bin/bash\nprintf "%s\\0" "$PWD" "$RAYTRAIN_HEAD" "$RAY_AUTH_TOKEN" "${@: -3}"\n'
    project.write("bin/srun", echo).chmod(0o755)
    allocation = {"SLURM_JOB_NUM_NODES": "1", "SLURM_CPUS_PER_TASK": "1", "SLURMD_NODENAME": "n1"}
    path, heard = f"{project.folder}/bin:{os.environ['PATH']}", []
    for _ in range(2):
        with Command("bash", script, folder=project.folder, PATH=path, **allocation) as batch:
            heard.append(batch.ends_with(0).split("\0")[:-1])
    folder, address, token, *arguments = heard[0]
    assert (folder, arguments) == (str(file.parent), [str(file), f"data.text={odd}", "name=a (b)"])
    assert address.startswith("127.0.0.1:") and address != heard[1][1] and token != heard[1][2]
    assert not list(project.folder.rglob("owned"))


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
    first, second = {"cluster": {"gpus": 0, "workers": [1, 8]}}, {"cluster": {"cpus": 4, "workers": 3}}
    tree = project.staged(project.job(), first=first, second=second)
    script = batch_script(project.write("job.yaml", json.dumps(tree)), [], None, "1:00:00", None)
    assert "--gres=gpu:1" in script and "--cpus-per-task=4" in script and "--nodes=3-8" in script


def test_a_time_is_read_as_slurm_reads_it_and_must_leave_room_to_train(project):
    times = {"2": 120, "4:59": 299, "1:02:03": 3723, "1-2": 93600, "0-0:03": 180, "0-1:02:03": 3723}
    assert {time: seconds_in(time) for time in times} == times
    file = project.job_file(project.job())
    for time in ("2", "4:59", "0-0:03"):
        with pytest.raises(InputError, match="at least 5 minutes"):
            batch_script(file, [], None, time, None)
    assert all(f"--time={time}\n" in batch_script(file, [], None, time, None) for time in ("5", "0-1", "0"))
