"""A process that imports Ray Train, torch and transformers once for a local node, and forks its other processes.

Each of Ray's actors and jobs is a new Python process, which would spend seconds on those imports. The server lives and
dies with its node. `fork_client.py` is the other end.
"""

import gc
import importlib
import json
import os
import runpy
import signal
import socket
import sys
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

from raytrain.process import collect_less_often, return_to_own_home, use_large_pages

WITH_TORCH = "--with-torch"

_FOR_EVERY_NODE = ("ray.train.v2.api.data_parallel_trainer", "ray.data")
_FOR_WORKERS = (
    "transformers.modeling_utils",
    "transformers.modeling_layers",
    "transformers.generation.utils",
    "transformers.models.auto.modeling_auto",
    "transformers.models.auto.tokenization_auto",
    "torch._dynamo",
)
_GPU_DRIVERS = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")


def is_safe_here() -> bool:
    """A process cannot use a GPU's driver once its parent has, and macOS's libraries do not survive a fork at all."""
    return sys.platform == "linux" and not any(map(os.path.exists, _GPU_DRIVERS))


def preload(with_torch: bool) -> None:
    """Import with the settings that a worker would have made before it imported."""
    collect_less_often()
    use_large_pages()
    return_to_own_home()
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # as Ray sets it, and no pool of threads may start before a fork
    for name in _FOR_EVERY_NODE + (_FOR_WORKERS if with_torch else ()):
        importlib.import_module(name)
    gc.freeze()  # or a collection in each worker would copy all the pages that they share


def fork_on_request(listener: socket.socket) -> dict[str, Any]:
    """Serve for ever. Only the children return, each with its client's request, and with its client's streams."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while True:
        connection, _ = listener.accept()
        with connection:
            if os.fork():
                continue
            listener.close()
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            os.setpgid(0, 0)  # when a worker ends, Ray kills its process group
            try:
                connection.sendall(b"1")
                _, streams, _, _ = socket.recv_fds(connection, 1, 3)
            except OSError:
                streams = []
            if not streams:  # the client has given up waiting
                os._exit(0)
            for target, stream in enumerate(streams):
                os.dup2(stream, target)
                os.close(stream)
            with connection.makefile() as lines:
                request: dict[str, Any] = json.loads(lines.readline())
            if request["python"] != sys.executable:
                os._exit(0)
            connection.sendall(b"1")
            if request["arguments"][0] == "-m" and (child := os.fork()):
                _watch(child, connection)
            return request


def _watch(child: int, client: socket.socket) -> NoReturn:
    """Send the client the child's exit status. Until then, a byte from the client stops the child."""

    def follow_the_client() -> None:
        with suppress(OSError):
            while client.recv(1):
                os.kill(child, signal.SIGTERM)
        os.killpg(0, signal.SIGKILL)

    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    threading.Thread(target=follow_the_client, daemon=True).start()
    _, status = os.waitpid(child, 0)
    with suppress(OSError):
        client.sendall(str(os.waitstatus_to_exitcode(status)).encode())
    os.killpg(0, signal.SIGKILL)  # with whatever the child has left behind
    os._exit(0)


def run_as_asked(request: dict[str, Any]) -> None:
    """Become the Python process that the client would have been."""
    os.environ.clear()
    os.environ.update(request["environment"])
    os.chdir(request["folder"])
    os.nice(max(request["niceness"] - os.nice(0), 0))
    Path("/proc/self/oom_score_adj").write_text(request["oom_score"])
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed()
    for name in [name for name in sys.modules if name.partition(".")[0] == "raytrain"]:
        del sys.modules[name]  # so that a node that stays up takes up a new version of them
    if request["arguments"][0] == "-m":
        sys.argv = request["arguments"][1:]
        sys.path[0] = request["folder"]
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    else:
        sys.argv = request["arguments"]
        sys.path[0] = str(Path(sys.argv[0]).parent)
        runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    preload(with_torch=WITH_TORCH in sys.argv)
    run_as_asked(fork_on_request(socket.socket(fileno=int(sys.argv[1]))))
