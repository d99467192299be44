"""The batch script that runs a job, or the scheduler, on a preemptible Slurm partition."""

import math
import re
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path

from raytrain.commands.scontrol import NOTICE_SECONDS, seconds_in
from raytrain.config.stages import as_list, jobs_from
from raytrain.errors import InputError
from raytrain.pipeline.signals import RESUMABLE

_LEAST_MINUTES = 5

_SCRIPT = """\
#!/bin/bash
{directives}
# Give sbatch whatever else the site needs, such as --account or --mem.
set -u
cd {folder} || exit
task=({python} -m raytrain.cli.allocation)

# A port and a token of this allocation's own, so that two jobs can share a host.
RAYTRAIN_HEAD=$("${{task[@]}}" address) && RAY_AUTH_TOKEN=$("${{task[@]}}" token) || exit
export RAYTRAIN_HEAD RAY_AUTH_TOKEN RAY_AUTH_MODE=token
# With fewer nodes than this left, the job starts afresh.
export RAYTRAIN_LEAST_NODES=$((SLURM_JOB_NUM_NODES < {least} ? SLURM_JOB_NUM_NODES : {least}))
each=(--ntasks-per-node=1 --cpus-per-task="$SLURM_CPUS_PER_TASK")

others=$((SLURM_JOB_NUM_NODES - 1))
if ((others)); then
  srun "${{each[@]}}" --nodes=$others --ntasks=$others --exclude="$SLURMD_NODENAME" \\
    --no-kill --kill-on-bad-exit=0 --wait=0 "${{task[@]}}" node &
fi
srun "${{each[@]}}" --nodes=1 --ntasks=1 --nodelist="$SLURMD_NODENAME" "${{task[@]}}" {role} {arguments}
status=$?

# The run saved before a preemption or the time limit, or SIGTERM (143) came before it began. A cancelled job stays so.
if ((status == {resumable} || status == 143)); then
  "${{task[@]}}" requeue
fi
exit $status
"""


def batch_script(file: Path, overrides: Sequence[str], partition: str | None, time: str, per_node: int | None) -> str:
    """Return a script for `sbatch` that asks for enough nodes for the job's largest stage."""
    jobs = as_list(jobs_from(file, overrides))
    job = max(jobs, key=lambda stage: (stage.cluster.most_workers, stage.cluster.least_workers))
    per_node = per_node or job.cluster.replica
    if per_node % job.cluster.replica:
        raise InputError(f"--per-node must be a multiple of cluster.replica, which is {job.cluster.replica}.")
    least = math.ceil(max(each.cluster.least_workers for each in jobs) / per_node)
    most = math.ceil(job.cluster.most_workers / per_node)
    gpus = math.ceil(per_node * max(1 if each.cluster.gpus == "auto" else each.cluster.gpus for each in jobs))
    cpus = math.ceil(per_node * max(each.cluster.cpus for each in jobs))
    arguments = [str(file.expanduser().absolute()), *overrides]
    return _script("head", arguments, job.name, partition, time, (least, most), cpus, gpus)


def scheduler_script(
    arguments: Sequence[str], partition: str | None, time: str, nodes: str, cpus: int, gpus: int
) -> str:
    """Return a script for `sbatch` that runs `raytrain scheduler` with these arguments on a range of nodes."""
    found = re.fullmatch(r"([1-9]\d{0,3})(?:-([1-9]\d{0,3}))?", nodes)
    if not found or int(found[1]) > int(found[2] or found[1]):
        raise InputError(f"--nodes is {nodes!r}. Write a number, or a range such as 2-8.")
    bounds = int(found[1]), int(found[2] or found[1])
    return _script("scheduler", arguments, "raytrain-scheduler", partition, time, bounds, cpus, gpus)


def _script(
    role: str,
    arguments: Sequence[str],
    name: str,
    partition: str | None,
    time: str,
    nodes: tuple[int, int],
    cpus: int,
    gpus: int,
) -> str:
    """`role` is what `cli/allocation.py` does on the first node. `cpus` and `gpus` are each node's."""
    if partition is not None and not re.fullmatch(r"[\w.,-]+", partition):
        raise InputError(f"{partition!r} is not the name of a partition.")
    if not re.fullmatch(r"(\d+-)?\d+(:\d+){0,2}", time):
        raise InputError(f"--time is {time!r}. Write it as Slurm does, such as 12:00:00 or 2-00:00:00.")
    if 0 < seconds_in(time) < _LEAST_MINUTES * 60:  # to Slurm, 0 is no limit
        raise InputError(
            f"--time is {time}, which Slurm reads as {seconds_in(time)} s. The notice to stop comes 2 to 3 minutes "
            f"before the limit, so the run would never train. Give it at least {_LEAST_MINUTES} minutes; 2:00:00 is "
            "two hours."
        )
    least, most = nodes
    directives = [f"--job-name={shlex.quote(name)}"]
    if partition:
        directives.append(f"--partition={partition}")
    # One task to a node is the default. Given --ntasks-per-node, Slurm 22.05 grants only the least of a range.
    directives.append(f"--nodes={least}-{most}" if least < most else f"--nodes={most}")
    directives.append(f"--cpus-per-task={cpus}")
    if gpus:
        directives.append(f"--gres=gpu:{gpus}")
    directives += [
        f"--time={time}",
        f"--signal=TERM@{NOTICE_SECONDS}",
        "--requeue",
        "--no-kill",
        "--open-mode=append",
    ]
    return _SCRIPT.format(
        directives="\n".join(f"#SBATCH {directive}" for directive in directives),
        folder=shlex.quote(str(Path.cwd())),
        python=shlex.quote(sys.executable),
        arguments=shlex.join(arguments),
        role=role,
        least=least,
        resumable=RESUMABLE,
    )
