"""llama.cpp's server on a GGUF file, so that an export is judged by the runtime that will run it."""

import secrets
import shutil
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import requests

from raytrain.errors import ExportError, InputError

_PROGRAM = "llama-server"
_SECONDS = 600
_CERTAIN = 1e4


def require_the_server() -> str:
    program = shutil.which(_PROGRAM)
    if program is None:
        raise InputError(
            f"A GGUF file is checked with llama.cpp, and its {_PROGRAM} is not on the PATH. conda-forge and Homebrew "
            "have it as llama.cpp."
        )
    return program


class LlamaServer:
    """A client of a server that `running` has started."""

    def __init__(self, url: str, session: requests.Session) -> None:
        self.url = url
        self._session = session

    def tokens_of(self, text: str) -> list[int]:
        return list(self._post("tokenize", content=text, add_special=False, parse_special=False)["tokens"])

    def logprob(self, before: Sequence[int], token: int) -> float | None:
        """Return a token's log-probability. The server gives none for one that ends in the middle of a character.

        It reports only the token that it has drawn, so a bias makes it draw this one. The figure is from before that.
        """
        reply = self._post(
            "completion", prompt=list(before), n_predict=1, n_probs=1, temperature=0, logit_bias=[[token, _CERTAIN]]
        )
        drawn = reply.get("completion_probabilities") or [{}]
        return drawn[0]["logprob"] if drawn[0].get("id") == token else None

    def _post(self, route: str, **body: Any) -> Any:
        try:
            reply = self._session.post(f"{self.url}/{route}", json=body, timeout=_SECONDS)
        except requests.RequestException as error:
            raise ExportError(f"{_PROGRAM} has stopped answering ({type(error).__name__}).") from None
        return reply.json() if reply.ok or route == "tokenize" else {}


@contextmanager
def running(file: Path, context: int, threads: int, progress: Callable[[], None]) -> Iterator[LlamaServer]:
    """Start the server on loopback, with a key that only this process knows."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    settings = {"--model": file, "--host": "127.0.0.1", "--port": port, "--ctx-size": context, "--threads": threads}
    settings |= {"--parallel": 1, "--cache-ram": 0}
    with tempfile.NamedTemporaryFile("w") as key, tempfile.TemporaryFile("w+") as log, requests.Session() as session:
        session.trust_env = False  # no proxy
        print(secret := secrets.token_hex(16), file=key, flush=True)
        session.headers["Authorization"] = f"Bearer {secret}"
        arguments = [str(part) for pair in (settings | {"--api-key-file": key.name}).items() for part in pair]
        with subprocess.Popen([require_the_server(), *arguments], stdout=log, stderr=log) as process:
            try:
                while not _is_ready(session, url):
                    if process.poll() is not None:
                        log.seek(0)
                        raise ExportError(f"{_PROGRAM} cannot load the file. It said:\n{log.read()[-1500:]}")
                    progress()
                    time.sleep(0.1)
                yield LlamaServer(url, session)
            finally:
                process.kill()


def _is_ready(session: requests.Session, url: str) -> bool:
    try:
        return session.get(f"{url}/health", timeout=10).ok
    except requests.RequestException:
        return False
