"""Real Ray Serve. Starting it is slow, so each test tells a long story."""

import json
import re
import shutil
import signal
import sys
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest
import requests
from ruamel.yaml import YAML

from raytrain.cluster.compat import serve as serve_compat
from raytrain.cluster.local.cluster import LOOPBACK, LocalCluster
from raytrain.process import free_port
from tests.rigs.background import Command
from tests.rigs.project import run
from tests.rigs.servers import wait_for

pytestmark = pytest.mark.own_cluster

ROOT = Path(__file__).parents[2]
HEADERS = {"Authorization": "Bearer s3cret"}


@contextmanager
def under_load(url):
    """Counts replies by their status and their model's hash."""
    seen, done = Counter(), threading.Event()

    def client():
        with requests.Session() as session:
            while not done.wait(0.05):
                try:
                    reply = session.post(f"{url}/models/m?PRIVATE", json={"inputs": "a PRIVATE loan"}, headers=HEADERS)
                    seen[reply.status_code, reply.headers.get("X-Model-Hash")] += 1
                except requests.ConnectionError:
                    seen["cut off", None] += 1

    with ThreadPoolExecutor(3) as pool:
        clients = [pool.submit(client) for _ in range(3)]
        try:
            wait_for(lambda: seen)
            yield seen
        finally:
            done.set()
        for each in clients:
            each.result()


def test_the_command_through_a_swap_a_kill_and_a_stop(project, trained):
    newer = run(project.job(export={"model": trained("classification")})).model
    live = project.folder / "live"
    live.symlink_to(trained("classification"))
    arguments = [sys.executable, "-m", "raytrain", "serve", "m=live", "--port=0", "--replicas=2", "--watch=0.5"]
    with Command(*arguments, folder=project.folder, RAYTRAIN_SERVE_TOKEN="s3cret", PYTHONUNBUFFERED="1") as command:
        url = command.until(lambda: re.search(r"The API is at (\S+)/docs", command.output))[1]
        processes = psutil.Process(command.process.pid).children(recursive=True)
        listening = {each.laddr.ip for process in processes for each in _sockets(process) if each.status == "LISTEN"}
        assert listening <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}
        assert sys.platform != "linux" or "haproxy" in {process.name() for process in processes}
        assert requests.post(f"{url}/models/m", json={"inputs": "a"}).status_code == 401
        assert requests.post(f"{url}/models/m", b"x" * 3_000_000, headers=HEADERS).status_code == 413

        with under_load(url) as seen:
            (project.folder / "next").symlink_to(newer)
            (project.folder / "next").replace(live)
            command.until(lambda: "onnxruntime int8" in command.output and len(seen) > 1)
            wait_for(
                lambda: (
                    len(set(re.findall(r'replica="(\w+)"', requests.get(f"{url}/metrics", headers=HEADERS).text))) == 2
                )
            )
        assert {status for status, _ in seen} == {200}

        with under_load(url) as seen:
            next(process for process in processes if "ServeReplica" in "".join(_title(process))).kill()
            before = seen.total()
            wait_for(lambda: seen.total() > before + 100)
        assert sum(count for (status, _), count in seen.items() if status != 200) <= 3, "only those in flight"

        scratch = Path(next(process for process in processes if process.name() == "raylet").environ()["HOME"])
        assert not [log for log in scratch.rglob("logs/**/*") if log.is_file() and b"PRIVATE" in log.read_bytes()]
        command.process.send_signal(signal.SIGTERM)
        assert "Traceback" not in command.ends_with(0) and not command.survivors()


def test_ctrl_c_ends_the_command_and_its_cluster(project, trained):
    arguments = [sys.executable, "-m", "raytrain", "serve", f"m={trained('classification')}", "--port=0"]
    with Command(*arguments, folder=project.folder, PYTHONUNBUFFERED="1") as command:
        command.until(lambda: "The API is at" in command.output)
        command.process.send_signal(signal.SIGINT)
        assert "Traceback" not in command.ends_with(0) and not command.survivors()


@pytest.mark.trial
def test_proxies_that_are_slow_to_start_give_an_answer_or_a_clear_error(project, trained):
    """Serve replaces a proxy that is not ready in time, as on a busy machine. Whether one survives is a race."""
    model = f"m={trained('classification')}"
    arguments = [sys.executable, "-m", "raytrain", "serve", model, "--port=0", "--ask=a loan"]
    with (
        LocalCluster(cpus=2, settings=lambda _: {"RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S": "0.001"}) as cluster,
        Command(*arguments, folder=project.folder, RAY_ADDRESS=cluster.address, **LOOPBACK) as command,
    ):
        status = command.process.wait(300)
    assert "Traceback" not in command.output
    assert ('"score"' if status == 0 else "Ray Serve's proxy did not start") in command.output


def test_serve_deploy_with_a_new_model_and_with_a_broken_one(project, trained):
    config, port = YAML(typ="safe").load(ROOT / "serve" / "models.yaml"), free_port()
    config["http_options"]["port"], url = port, f"http://127.0.0.1:{port}"
    hook = {"worker_process_setup_hook": f"{serve_compat.__name__}.keep_to_loopback"}
    config["applications"][0]["runtime_env"] = hook

    def serve(*arguments):
        program = Path(sys.executable).with_name("serve")
        with Command(program, *arguments, "--address", cluster.dashboard, folder=project.folder, **LOOPBACK) as command:
            return command.ends_with(0)

    def deploy(model):
        config["applications"][0]["args"] |= {"models": {"m": str(model)}, "replicas": 1}
        serve("deploy", project.write("config.yaml", json.dumps(config)))

    def ready():
        with suppress(requests.ConnectionError):
            return requests.get(f"{url}/ready").ok

    broken = Path(shutil.copytree(trained("classification"), project.folder / "broken"))
    (broken / "model.safetensors").write_bytes(b"half a file")
    with LocalCluster(cpus=2, dashboard=True) as cluster:
        deploy(trained("classification"))
        wait_for(ready)
        with under_load(url) as seen:
            deploy(broken)
            logs = cluster.nodes[0].folder / "ray" / "session_latest" / "logs" / "serve"
            wait_for(lambda: any("Cannot load the weights" in log.read_text() for log in logs.glob("controller*")))
            deploy(trained("classification", "distilbert"))
            wait_for(lambda: len(seen) > 1)
        assert [status for status, _ in seen] == [200, 200] and ready()


def _sockets(process):
    with suppress(psutil.Error):
        return process.net_connections("tcp")
    return []


def _title(process):
    with suppress(psutil.Error):
        return process.cmdline()
    return []
