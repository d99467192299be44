"""A real Slurm on a network of its own, which has only loopback.

Each daemon is the whole of a pid namespace, so a node can be switched off with everything that runs on it. The first
process of each namespace waits for its standard input to close, so nothing outlives the tests.
"""

import os
import re
import secrets
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

from tests.rigs.servers import wait_for

NODES = ("n1", "n2", "n3")
"""No resolver knows these names."""

_PATH = f"{os.environ['PATH']}:/usr/sbin"
_SHARED = ("--net", "--mount", "--uts")
_OWN_PIDS = ("unshare", "--pid", "--fork", "--kill-child", "--mount-proc")

# Slurm's look-ups fail on a machine whose only address is 127.0.0.1.
_NETWORK = """
ip link set lo up && ip address add 127.0.0.2/8 dev lo && hostname lab &&
mount --bind hosts /etc/hosts && mount --bind nsswitch.conf /etc/nsswitch.conf && echo up && read
"""

_CONF = """\
ClusterName=tests
SlurmctldHost=lab(127.0.0.1)
SlurmUser=root
AuthInfo=socket={folder}/munge.socket,cred_expire=10
StateSaveLocation={folder}/state
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/%n.pid
SlurmdSpoolDir={folder}/%n
SlurmdParameters=config_overrides
ProctrackType=proctrack/linuxproc
MailProg=/bin/true
MessageTimeout=60
KillWait=10
ReturnToService=2
SelectType=select/cons_tres
SchedulerParameters=sched_interval=1,batch_sched_delay=0
PreemptType=preempt/partition_prio
PreemptMode=CANCEL
GresTypes=gpu
{nodes}
PartitionName=spot Nodes=ALL Default=YES PriorityTier=1 GraceTime=600
PartitionName=owner Nodes=ALL PriorityTier=2 PreemptMode=OFF
"""
"""Slurm would cancel a preempted job, so one that comes back has requeued itself."""


@contextmanager
def running_slurm():
    if not all(shutil.which(name, path=_PATH) for name in ("slurmctld", "slurmd", "sbatch", "munged", "ip")):
        pytest.skip("Slurm is not installed; .ci/install-slurm installs it")
    if os.geteuid():
        pytest.skip("Slurm's daemons need root")
    trial = subprocess.run(["unshare", *_SHARED, *_OWN_PIDS, "true"], capture_output=True, text=True)
    if trial.returncode:
        pytest.skip(f"Slurm is kept in namespaces, which this machine refuses: {trial.stderr.strip()}")
    with tempfile.TemporaryDirectory(prefix="sl-", dir="/tmp") as folder:  # short, since it holds sockets
        slurm = Slurm(Path(folder))
        try:
            slurm.start()
            yield slurm
        finally:
            slurm.stop()


class Slurm:
    def __init__(self, folder):
        self._folder = folder
        self._machines = {}
        own = {"SLURM_CONF": str(folder / "slurm.conf"), "RAY_TMPDIR": str(folder), "PATH": _PATH}
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(("SLURM", "SBATCH"))}
        self._environment = inherited | own | {"PYTHONPATH": os.pathsep.join(sys.path)}

    def start(self):
        nodes = (
            f"NodeName={node} NodeAddr=127.0.0.1 Port={7001 + n} CPUs=1 Gres=gpu:1" for n, node in enumerate(NODES)
        )
        files = {
            "slurm.conf": _CONF.format(folder=self._folder, nodes="\n".join(nodes)),
            "cgroup.conf": "CgroupPlugin=cgroup/v1\n",  # nothing uses it, but v2 would look for systemd
            "gres.conf": "Name=gpu File=/dev/null\n",
            "hosts": "127.0.0.1 localhost lab\n",
            "nsswitch.conf": "hosts: files\n",
            "munge.key": secrets.token_hex(64),
        }
        for name, content in files.items():
            (self._folder / name).write_text(content)
        (self._folder / "munge.key").chmod(0o600)
        self._switch_on("network", "unshare", *_SHARED, "bash", "-c", _NETWORK)
        wait_for(lambda: self._log("network"), what="the private network")
        assert self._log("network") == "up\n"
        places = (
            f"--{kind}={self._folder}/munge.{kind.split('-')[0]}" for kind in ("key-file", "pid-file", "seed-file")
        )
        self._daemon("munge", "munged", "--foreground", "--force", f"--socket={self._folder}/munge.socket", *places)
        wait_for((self._folder / "munge.socket").exists, what="munge")
        self._daemon("controller", "slurmctld", "-D")
        for node in NODES:
            self._daemon(node, "slurmd", "-D", "-N", node)
        wait_for(lambda: self.run("sinfo", "-h", "-p", "spot", "-o", "%D %t", check=False) == "3 idle", what="Slurm")

    def stop(self):
        for name in reversed(list(self._machines)):
            self._switch_off(name)
        print(self._log("controller")[-2000:])  # pytest shows this if the test has failed

    def run(self, *command, check=True):
        done = subprocess.run(
            [*self._inside, *map(str, command)], env=self._environment, capture_output=True, text=True
        )
        assert not (check and done.returncode), done.stderr
        return done.stdout.strip()

    def submit(self, script, *options):
        """Submit the file `script`. The job's output goes beside it."""
        output = script.with_suffix(".out")
        output.touch()
        return Batch(self, self.run("sbatch", "--parsable", f"--output={output}", *options, script), output)

    def preempt(self, nodes):
        """Submit a job of higher priority, which takes these nodes and keeps them."""
        self.run("sbatch", "--partition=owner", f"--nodelist={nodes}", "--output=/dev/null", "--wrap=sleep infinity")

    def lose(self, node):
        """Switch a node off, and tell Slurm at once. Left to itself, it would wait for `SlurmdTimeout`."""
        self._switch_off(node)
        self.run("scontrol", "update", f"NodeName={node}", "State=DOWN", "Reason=lost")

    def processes(self, node):
        machine = self._machines[node]
        return psutil.Process(machine.pid).children(recursive=True) if machine.poll() is None else []

    @property
    def _inside(self):
        return ["nsenter", f"--target={self._machines['network'].pid}", *_SHARED]

    def _daemon(self, name, *command):
        self._switch_on(name, *self._inside, *_OWN_PIDS, "bash", "-c", '"$@" & read', name, *command)

    def _switch_on(self, name, *command):
        with (self._folder / f"{name}.log").open("wb") as log:
            self._machines[name] = subprocess.Popen(
                command, cwd=self._folder, env=self._environment, stdin=subprocess.PIPE, stdout=log, stderr=log
            )

    def _switch_off(self, name):
        self._machines[name].stdin.close()
        self._machines[name].wait()

    def _log(self, name):
        return (self._folder / f"{name}.log").read_text(errors="replace")


class Batch:
    """A submitted job. `batch["JobState"]` is a field of `scontrol show job`."""

    def __init__(self, slurm, number, output):
        self.id = number
        self._slurm = slurm
        self._output = output

    def __getitem__(self, field):
        return re.search(rf"\s{field}=(\S*)", self._slurm.run("scontrol", "show", "job", self.id))[1]

    @property
    def output(self):
        return self._output.read_text()

    def until(self, condition):
        def met():
            assert not self._ending(), self.output
            return condition()

        return self._wait_for(met)

    def ends_as(self, state, restarts):
        """Wait for the job to end, check how it ended, and return its output."""
        assert (self._wait_for(self._ending), int(self["Restarts"])) == (state, restarts), self.output
        return self.output

    def _ending(self):
        state = self["JobState"]
        return state if state in ("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "PREEMPTED", "NODE_FAIL") else None

    def _wait_for(self, condition):
        def unhurried():
            time.sleep(0.25)  # each look starts a process
            return condition()

        try:
            return wait_for(unhurried, 400)
        except AssertionError:
            print(self.output)
            raise
