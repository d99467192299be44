"""Ray's Jobs API, over HTTP. Ray's own client has no time limit, and would hang on a head that is frozen."""

import shlex
import socket
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import ray
import requests

from raytrain.cluster.compat import core as ray_compat
from raytrain.cluster.local import fork_client
from raytrain.errors import InputError, RaytrainError
from raytrain.process import TIME_TO_SAVE

UNDER_WAY = ("PENDING", "RUNNING")

_TIMEOUT_SECONDS = (3, 20)


class ClusterUnreachable(RaytrainError):
    """The cluster's head did not answer, or answered with an error."""


class JobsApi:
    """The jobs of the cluster at an address: its dashboard's URL, its head's `host:port`, or `auto`."""

    def __init__(self, address: str) -> None:
        if "://" in address and not address.startswith(("http://", "https://")):
            raise InputError(f"RAY_ADDRESS is {address}. Set it to the dashboard's address, as in http://HEAD:8265.")
        self._address = address
        self.url = address.rstrip("/") if "://" in address else None
        """The dashboard's address, once it is known."""

    def start(self, job: str, module: str, arguments: Sequence[str], metadata: Mapping[str, str]) -> None:
        """Run a module of raytrain on the head, with this process's Python if that path exists there."""
        python = f'"$(command -v {shlex.quote(sys.executable)} || command -v python)"'
        forked = f'${{{fork_client.SCRIPT}:+"${fork_client.SCRIPT}"}}'  # nothing, on a node that does not fork
        body = {
            "submission_id": job,
            "entrypoint": f"exec {python} {forked} -m {module} {shlex.join(arguments)}",
            "metadata": dict(metadata),
            "runtime_env": {"env_vars": TIME_TO_SAVE},
        }
        self._request("POST", "", body)

    def status(self, job: str) -> str | None:
        """Return `PENDING`, `RUNNING`, `SUCCEEDED`, `FAILED` or `STOPPED`, or None if the cluster has no such job."""
        found = self._request("GET", job)
        return str(found["status"]) if found else None

    def last_words(self, job: str) -> str:
        """Return how a job ended, and then the last lines that it printed."""
        found = self._request("GET", job) or {}
        status = found.get("driver_exit_code")
        if status is None:
            return str(found.get("message") or "Ray gives no reason.")
        lines = str(found.get("message")).splitlines()[1:]
        ending = f"was killed by signal {-status}" if status < 0 else f"ended with status {status}"
        return "\n".join([f"Its process {ending}.", *lines[-10:]])

    def stop(self, job: str) -> None:
        self._request("POST", f"{job}/stop")

    def _request(self, method: str, path: str, body: Any = None) -> Any:
        """Return the answer, or None if there is no such job."""
        url = self.url or self._find_the_dashboard()
        try:
            headers = ray_compat.token_headers()
            answer = requests.request(
                method, f"{url}/api/jobs/{path}", json=body, headers=headers, timeout=_TIMEOUT_SECONDS
            )
            if answer.status_code == 404 and answer.text.startswith("Job "):
                return None
            if answer.status_code in (401, 403):
                raise ClusterUnreachable(f"{url} refuses this token. Set RAY_AUTH_TOKEN to the cluster's.")
            if not answer.ok:
                reason = answer.text.strip().rpartition("\n")[2][:200]
                raise ClusterUnreachable(f"{url} answered {answer.status_code}: {reason}")
            return answer.json()
        except requests.RequestException as error:
            if "://" not in self._address:
                self.url = None  # a new head may have another
            raise ClusterUnreachable(f"{url} does not answer ({type(error).__name__}).") from error

    def _find_the_dashboard(self) -> str:
        host, _, port = self._address.rpartition(":")
        try:
            if port.isdecimal():  # Ray would go on trying for minutes
                socket.create_connection((host.strip("[]"), int(port)), timeout=3).close()
            if host == "127.0.0.1":
                ray_compat.prepare_for_loopback()
            self.url = ray_compat.jobs_api_address(self._address)
        except (OSError, ValueError, ray.exceptions.RayError) as error:
            raise ClusterUnreachable(
                f"Cannot find the dashboard of the cluster at {self._address}, which takes its jobs: {error}"
            ) from error
        return self.url
