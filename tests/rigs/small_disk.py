"""A real disk of a few megabytes, in a mount namespace of its own, and commands that run with it.

One process holds the namespace and forks each command, which saves importing torch for every one.
"""

import gc
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

import pytest

from raytrain.tasks.classification import Classification


class Chatty(Classification):
    """A task that gives `ray.log` something to hold."""

    def row_losses(self, logits, batch):
        print("a worker's chatter " * 20)
        return super().row_losses(logits, batch)


class SmallDisk:
    def __init__(self, holder, path, outside):
        self.path, self._holder, self._output = path, holder, outside / "output.txt"
        self.seen = Path(f"/proc/{holder.pid}/root{path}")
        """The same folder, from outside the namespace."""

    def fill(self):
        with (self.seen / "ballast").open("ab", buffering=0) as ballast, suppress(OSError):
            room = os.statvfs(self.seen)
            with suppress(OSError):
                os.posix_fallocate(ballast.fileno(), ballast.tell(), room.f_bavail * room.f_frsize)
            while True:
                ballast.write(bytes(4096))

    def make_room(self):
        (self.seen / "ballast").unlink(missing_ok=True)

    def run(self, arguments, on_ray, meanwhile=lambda is_over: None):
        """Run `raytrain`, and return its exit status and all that it printed."""
        print(json.dumps([arguments, on_ray, str(self._output)]), file=self._holder.stdin, flush=True)
        pid = int(self._holder.stdout.readline())
        with ThreadPoolExecutor(1) as pool:
            ending = pool.submit(self._holder.stdout.readline)
            watching = ThreadPoolExecutor(1).submit(meanwhile, ending.done)
            try:
                status = int(ending.result(timeout=300))
            except TimeoutError:
                os.kill(pid, 9)
                pytest.fail(f"The command hung:\n{self._output.read_text()}")
        watching.result()
        return status, self._output.read_text()


@contextmanager
def small_disk(folder, megabytes):
    path = folder / "disk"
    path.mkdir()
    unshare = ["unshare", "--mount", *(["--map-root-user"] if os.geteuid() else [])]
    mount = f'mount -t tmpfs -o size={megabytes}m small "$0" && mkdir "$0/tmp" && exec "$@"'
    if subprocess.run([*unshare, "sh", "-c", mount, path, "true"], capture_output=True).returncode:
        pytest.skip("a small disk: this user may not mount a tmpfs")
    command = [*unshare, "sh", "-c", mount, path, sys.executable, "-m", __name__]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "TMPDIR": str(path / "tmp")}
    environment["ORT_DISABLE_TELEMETRY"] = "1"  # it would use the network, and its thread does not survive a fork
    environment.pop("PYTHONUNBUFFERED", None)
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment) as holder:
        assert holder.stdout.readline() == "ready\n"
        yield SmallDisk(holder, path, folder)


def _serve():
    import transformers

    import raytrain.inference.onnx.convert
    import raytrain.pipeline.plan
    import raytrain.pipeline.stages.export
    import raytrain.pipeline.stages.train
    import raytrain.training.local  # noqa: F401
    from raytrain.cli.app import main
    from raytrain.pipeline import benchmark, launchers, multi_stage

    assert transformers.BertForSequenceClassification
    benchmark.TIMED_SECONDS = 0.01
    gc.freeze()  # or each command spends seconds on these modules as it exits
    print("ready", flush=True)
    while order := sys.stdin.readline():
        arguments, on_ray, output = json.loads(order)
        if not (pid := os.fork()):
            descriptor = os.open(output, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_APPEND)
            for number in (1, 2):
                os.dup2(descriptor, number)
            if on_ray:
                os.execv(sys.executable, [sys.executable, "-m", "raytrain", *arguments])
            multi_stage.on_one_cluster = lambda *_: nullcontext(launchers.in_this_process)
            main(arguments)
        print(pid, flush=True)
        print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), flush=True)


if __name__ == "__main__":
    _serve()
