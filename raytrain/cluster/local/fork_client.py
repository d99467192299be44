"""What a local node runs in place of Ray's `setup_worker.py`. It asks `fork_server.py` for the worker.

If the worker needs another environment than the server's, or the server is gone, Ray starts it in the usual way. This
file is run as a script, and imports only the standard library.
"""

import argparse
import json
import os
import socket
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

SOCKET = "RAYTRAIN_FORK_SOCKET"
USUAL_SCRIPT = "RAYTRAIN_SETUP_WORKER"


def suits_the_server(context: dict[str, Any]) -> bool:
    """Return whether a runtime environment only sets variables of Ray's and raytrain's, which no import reads."""
    usual = {"py_executable": sys.executable, "env_vars": context.get("env_vars")}
    if any(value and value != usual.get(key) for key, value in context.items()):
        return False
    return all(name.lstrip("_").startswith("RAY") for name in context.get("env_vars", {}))


def ask_for_a_fork(arguments: list[str], variables: dict[str, str]) -> bool:
    with suppress(OSError), socket.socket(socket.AF_UNIX) as server:
        server.connect(os.environ[SOCKET])
        request = {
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


def main() -> None:
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--serialized-runtime-env-context", dest="context", type=json.loads, default={})
    parser.add_argument("--language")
    known, arguments = parser.parse_known_args()
    is_a_worker = bool(arguments) and arguments[0].endswith("default_worker.py")
    variables = known.context.get("env_vars", {})
    if not (is_a_worker and suits_the_server(known.context) and ask_for_a_fork(arguments, variables)):
        os.execv(sys.executable, [sys.executable, os.environ[USUAL_SCRIPT], *sys.argv[1:]])


if __name__ == "__main__":
    main()
