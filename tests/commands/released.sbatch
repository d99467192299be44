#!/bin/bash
#SBATCH --job-name=run
#SBATCH --partition=spot
#SBATCH --nodes=1-2
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=1
#SBATCH --time=1:00:00
#SBATCH --signal=TERM@120
#SBATCH --requeue
#SBATCH --no-kill
#SBATCH --open-mode=append
# Give sbatch whatever else the site needs, such as --account or --mem.
set -u
cd @FOLDER@ || exit
task=(@PYTHON@ -m raytrain.cli.allocation)

# A port and a token of this allocation's own, so that two jobs can share a host.
RAYTRAIN_HEAD=$("${task[@]}" address) && RAY_AUTH_TOKEN=$("${task[@]}" token) || exit
export RAYTRAIN_HEAD RAY_AUTH_TOKEN RAY_AUTH_MODE=token
each=(--ntasks-per-node=1 --cpus-per-task="$SLURM_CPUS_PER_TASK")

others=$((SLURM_JOB_NUM_NODES - 1))
if ((others)); then
  srun "${each[@]}" --nodes=$others --ntasks=$others --exclude="$SLURMD_NODENAME" \
    --no-kill --kill-on-bad-exit=0 --wait=0 "${task[@]}" node &
fi
srun "${each[@]}" --nodes=1 --ntasks=1 --nodelist="$SLURMD_NODENAME" "${task[@]}" head @JOB_FILE@
status=$?

# The run saved before a preemption or the time limit. After scancel this shell is gone, so nothing is requeued.
if ((status == 75)); then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit $status
