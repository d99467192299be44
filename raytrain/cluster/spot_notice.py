"""Wait for EC2's notice that this spot instance is to be taken away, and then drain its Ray node.

Run it on each worker node, as `python -m raytrain.cluster.spot_notice --metadata URL --address HEAD:PORT`.
"""

import argparse
import http.client
import json
import logging
import os
import subprocess
import sys
import time
import urllib.error
import urllib.request
from datetime import datetime

log = logging.getLogger("raytrain.spot_notice")

_NOTICE_SECONDS = 120
_ANSWER_SECONDS = 2


def seconds_left(metadata: str) -> float | None:
    """Ask the instance metadata service at `metadata` (IMDSv2) once. Return None if there is no notice."""
    token = _request(f"{metadata}/latest/api/token", "PUT", {"X-aws-ec2-metadata-token-ttl-seconds": "60"})
    try:
        notice = _request(
            f"{metadata}/latest/meta-data/spot/instance-action", "GET", {"X-aws-ec2-metadata-token": token}
        )
    except urllib.error.HTTPError as error:
        if error.code == http.client.NOT_FOUND:
            return None
        raise
    try:
        return max(datetime.fromisoformat(json.loads(notice)["time"]).timestamp() - time.time(), 0)
    except (ValueError, KeyError, TypeError):  # it is a notice all the same
        return _NOTICE_SECONDS


def _request(url: str, method: str, headers: dict[str, str]) -> str:
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))  # a proxy would answer for its own machine
    with direct.open(urllib.request.Request(url, headers=headers, method=method), timeout=_ANSWER_SECONDS) as answer:
        return str(answer.read().decode(errors="replace"))


def wait_for_notice(metadata: str, every: float) -> float:
    """Wait for a notice, and return the seconds that are left. Each new failure of the service is logged once."""
    last_failure = ""
    while True:
        try:
            seconds = seconds_left(metadata)
            if seconds is not None:
                return seconds
            last_failure = ""
        except (OSError, http.client.HTTPException) as error:
            if str(error) != last_failure:
                log.warning("Cannot ask %s for a spot notice, and will keep trying: %s", metadata, error)
            last_failure = str(error)
        time.sleep(every)


def drain(address: str, seconds: float, node_id: str | None) -> bool:
    """Drain the node, and return whether that worked. Its workers leave at a step boundary, and it gets no others."""
    command = [sys.executable, "-m", "ray.scripts.scripts", "drain-node", f"--address={address}"]
    command += ["--reason=DRAIN_NODE_REASON_PREEMPTION", "--reason-message=spot notice"]
    command += [f"--deadline-remaining-seconds={seconds:.0f}"]
    if node_id:
        command.append(f"--node-id={node_id}")
    # To find out which node it is on, the command joins the cluster that the environment names.
    return subprocess.run(command, env=os.environ | {"RAY_ADDRESS": address}, check=False).returncode == 0


def parse(arguments: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--metadata", required=True, help="the URL of the instance metadata service")
    parser.add_argument("--address", required=True, help="the Ray head's host:port")
    parser.add_argument("--node-id", help="the node to drain; by default the one on this machine")
    parser.add_argument("--every", type=float, default=2, help="seconds between two questions")
    return parser.parse_args(arguments)


def main() -> None:
    options = parse(sys.argv[1:])
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    while not drain(options.address, wait_for_notice(options.metadata.rstrip("/"), options.every), options.node_id):
        log.warning("The node was not drained. Trying again.")
        time.sleep(options.every)
    log.info("The node has had its notice, and is drained.")


if __name__ == "__main__":
    main()
