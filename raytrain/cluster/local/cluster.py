"""Ray nodes on this machine that report to nobody and leave nothing behind. By default they stay on loopback."""

import json
import os
import shutil
import signal
import site
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from raytrain.cluster.compat import core as ray_compat
from raytrain.cluster.local import node_supervisor
from raytrain.errors import RaytrainError
from raytrain.process import TIME_TO_SAVE, free_port, set_port_aside

LOOPBACK = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on Linux too, this is what keeps Ray on 127.0.0.1
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}
_NO_USAGE_STATS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "nowhere",  # with statistics off, Ray still posts one report to say so
}
_LEAN = {
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "RAY_enable_metrics_collection": "0",
    "RAY_health_check_period_ms": "1000",  # a dead node is noticed after 5 of these
    "RAY_health_check_initial_delay_ms": "1000",
}
_OBJECT_STORE_BYTES = 80 << 20  # about the least that Ray accepts; nothing large goes through it
_START_SECONDS = 180


@dataclass(frozen=True)
class Node:
    """A Ray node on this machine. `process` is its supervisor, and `folder` has its files and logs."""

    process: subprocess.Popen[bytes]
    folder: Path

    def wait_until_up(self) -> Self:
        deadline = time.monotonic() + _START_SECONDS
        while not (self.folder / "ray" / "ray_current_cluster").exists():
            if self.process.poll() is not None or time.monotonic() > deadline:
                log_tail = (self.folder / "start.log").read_text(errors="replace").strip().splitlines()[-10:]
                raise RaytrainError("A local Ray node did not start:\n  " + "\n  ".join(log_tail))
            time.sleep(0.05)
        return self

    def kill(self) -> None:
        """Send SIGKILL to all its processes, as when a machine is taken away."""
        node_supervisor.kill_node(self.process.pid)
        self.process.communicate()


class LocalCluster:
    """Ray nodes that run on this machine for the length of a block.

    The first node ignores SIGTERM, because a scheduler sends that to every process, and the driver needs Ray to save.
    """

    def __init__(
        self,
        cpus: int,
        gpus: int | None = 0,
        dashboard: bool = False,
        address: str | None = None,
        head: bool = True,
        settings: Callable[[Path], dict[str, str]] = lambda scratch: {},
    ) -> None:
        """`cpus` and `gpus` are the first node's. With `gpus=None`, Ray counts them.

        Unless that node is the `head`, it joins the cluster at `address`. `settings` is given the cluster's scratch
        folder, and returns further environment variables for the nodes.
        """
        self._cpus = cpus
        self._gpus = gpus
        self._head = head
        self._settings = settings
        self.address = address or f"127.0.0.1:{free_port()}"
        set_port_aside(int(self.address.rpartition(":")[2]))
        self.dashboard = f"http://127.0.0.1:{free_port()}" if dashboard else None
        self.nodes: list[Node] = []
        self._on_loopback = self.address.startswith("127.0.0.1:")

    def __enter__(self) -> Self:
        self.start()
        try:
            self.nodes[0].wait_until_up()
        except BaseException:
            self.__exit__()
            raise
        return self

    def start(self) -> None:
        """Start the first node and return at once. The caller must see to it that `__exit__` is called."""
        if self._on_loopback:
            ray_compat.prepare_for_loopback()
        # Socket paths under it must stay within about 100 characters, which a user's TMPDIR may not allow.
        self._scratch = Path(tempfile.mkdtemp(prefix="rt-", dir=os.environ.get("RAY_TMPDIR", "/tmp")))
        # Without this file in its home, Ray asks the cloud metadata addresses where it is running.
        (self._scratch / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        arguments = self._head_arguments() if self._head else [f"--address={self.address}"]
        try:
            before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})  # every descendant inherits the mask
            try:
                self._start(arguments, self._cpus, self._gpus)
            finally:
                signal.pthread_sigmask(signal.SIG_SETMASK, before)
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *_: object) -> None:
        for node in reversed(self.nodes):
            if node.process.returncode is None:
                node.kill()
        shutil.rmtree(self._scratch, ignore_errors=True)

    @property
    def is_up(self) -> bool:
        """Whether the first node is alive. Ray ends it when any of its vital processes dies."""
        return self.nodes[0].process.poll() is None

    def add_node(self, cpus: int = 1, gpus: int = 0) -> Node:
        """Start another node and return at once. It joins in a few seconds."""
        return self._start([f"--address={self.address}"], cpus, gpus)

    def _head_arguments(self) -> list[str]:
        host, _, port = self.address.rpartition(":")
        arguments = ["--head", f"--port={port}", f"--include-dashboard={bool(self.dashboard)}"]
        if self.dashboard:
            arguments.append(f"--dashboard-port={self.dashboard.rpartition(':')[2]}")
        if not self._on_loopback:
            arguments.append(f"--node-ip-address={host}")
        return arguments

    def _start(self, arguments: Sequence[str], cpus: int, gpus: int | None) -> Node:
        folder = self._scratch / str(len(self.nodes))
        folder.mkdir()
        settings = node_supervisor.NodeSettings(
            str(self._scratch),
            str(folder),
            needs_torch=cpus > 0 or bool(self.dashboard),
            may_have_a_dashboard=bool(self.dashboard) or not self._head,
        )
        command = [sys.executable, "-m", node_supervisor.__name__, json.dumps(vars(settings)), "start", "--block"]
        command += arguments
        command += [f"--num-cpus={cpus}", f"--object-store-memory={_OBJECT_STORE_BYTES}"]
        command += [f"--temp-dir={folder / 'ray'}"]  # in the head's, nodes that start together race for a socket's name
        if gpus is not None:
            command.append(f"--num-gpus={gpus}")
        command += ["--min-worker-port=0", "--max-worker-port=0", f"--dashboard-agent-listen-port={free_port()}"]
        with (folder / "start.log").open("wb") as log:
            process = subprocess.Popen(
                command,
                env=self._environment(folder),
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=subprocess.STDOUT,
                start_new_session=True,  # so Ctrl-C reaches the driver alone, which has to save first
            )
        self.nodes.append(Node(process, folder))
        return self.nodes[-1]

    def _environment(self, folder: Path) -> dict[str, str]:
        inherited = {name: value for name, value in os.environ.items() if name != "RAY_ADDRESS"}
        token = Path.home() / ".ray" / "auth_token"
        defaults = _LEAN | TIME_TO_SAVE | self._settings(self._scratch)
        if token.exists():
            defaults["RAY_AUTH_TOKEN_PATH"] = str(token)
        home = {"HOME": str(self._scratch), "RAYTRAIN_HOME": str(Path.home()), "PYTHONUSERBASE": site.getuserbase()}
        private = _NO_USAGE_STATS | {"RAY_TMPDIR": str(folder)}
        return defaults | inherited | (LOOPBACK if self._on_loopback else {}) | home | private
