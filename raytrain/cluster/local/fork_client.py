"""A script that asks `fork_server.py` for a process, in place of starting a new Python. It has two uses.

A local node runs it in place of Ray's `setup_worker.py`, and it exits once the worker exists. With `-m MODULE`, it is
the entry point of a Ray job, and stays for as long as that module runs.

If the process needs another environment than the server's, or the server is gone or does not answer, it is started in
the usual way. This file imports only the standard library.
"""

import argparse
import json
import os
import signal
import socket
import sys
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

SOCKET = "RAYTRAIN_FORK_SOCKET"
SCRIPT = "RAYTRAIN_FORK_CLIENT"
"""On a node that forks, this variable has the path of this file."""
USUAL_SCRIPT = "RAYTRAIN_SETUP_WORKER"

_SERVER_SECONDS = 30
"""How long a server may take over its imports. Ray gives a worker twice as long to start."""


def suits_the_server(context: dict[str, Any]) -> bool:
    """Return whether a runtime environment only sets variables of Ray's and raytrain's, which no import reads."""
    usual = {"py_executable": sys.executable, "env_vars": context.get("env_vars")}
    if any(value and value != usual.get(key) for key, value in context.items()):
        return False
    return all(name.lstrip("_").startswith("RAY") for name in context.get("env_vars", {}))


def ask_for_a_fork(server: socket.socket, arguments: list[str], variables: dict[str, str]) -> bool:
    with suppress(OSError):
        server.settimeout(_SERVER_SECONDS)
        server.connect(os.environ[SOCKET])
        server.recv(1)  # nothing is asked for until the server listens, or it would fork for a client that has gone on
        server.settimeout(None)
        request = {
            "python": sys.executable,
            "arguments": arguments,
            "environment": os.environ | variables,
            "folder": str(Path.cwd()),
            "niceness": os.nice(0),
            "oom_score": Path("/proc/self/oom_score_adj").read_text(),
        }
        socket.send_fds(server, [b"1"], [0, 1, 2])
        server.sendall(json.dumps(request).encode() + b"\n")
        return bool(server.recv(1))
    return False


def start_a_worker(server: socket.socket) -> None:
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--serialized-runtime-env-context", dest="context", type=json.loads, default={})
    parser.add_argument("--language")
    known, arguments = parser.parse_known_args()
    is_a_worker = bool(arguments) and arguments[0].endswith("default_worker.py")
    variables = known.context.get("env_vars", {})
    if not (is_a_worker and suits_the_server(known.context) and ask_for_a_fork(server, arguments, variables)):
        os.execv(sys.executable, [sys.executable, os.environ[USUAL_SCRIPT], *sys.argv[1:]])


def run_a_module(server: socket.socket) -> None:
    """End as the module's process ends. That process is killed if this one is."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    if not ask_for_a_fork(server, sys.argv[1:], {}):
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
        os.execv(sys.executable, [sys.executable, *sys.argv[1:]])
    threading.Thread(target=_pass_on_stops, args=[server], daemon=True).start()
    status = int(server.recv(16) or -signal.SIGKILL)
    if status < 0:
        signal.pthread_sigmask(signal.SIG_SETMASK, set())
        signal.raise_signal(-status)
    sys.exit(status)


def _pass_on_stops(server: socket.socket) -> None:
    """Pass on the SIGTERM of `ray job stop`, which comes from this process's parent.

    Slurm and systemd send theirs to every process. The module would then get two, and a second means "do not save".
    """
    while signal.sigwaitinfo({signal.SIGTERM}).si_pid != os.getppid():
        pass
    server.sendall(b"1")


if __name__ == "__main__":
    with socket.socket(socket.AF_UNIX) as connection:
        if sys.argv[1:2] == ["-m"]:
            run_a_module(connection)
        else:
            start_a_worker(connection)
