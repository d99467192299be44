"""Real servers on loopback: SeaweedFS for S3, a proxy that can fail in front of it, and a web server."""

import functools
import http.client
import http.server
import json
import os
import secrets
import shutil
import subprocess
import threading
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import boto3
import pytest
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from raytrain.process import free_port


@dataclass
class S3Server:
    port: int
    environment: dict

    def new_prefix(self):
        return f"s3://tests/{secrets.token_hex(4)}"


@contextmanager
def running_s3(folder):
    if not shutil.which("weed"):
        pytest.skip("S3: SeaweedFS's `weed` is not on PATH; .ci/run shows how to install it")
    port = free_port()
    keys = {"AWS_ACCESS_KEY_ID": secrets.token_hex(8), "AWS_SECRET_ACCESS_KEY": secrets.token_hex(16)}
    command = ["weed", "server", f"-dir={folder}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false"]
    command += ["-master.peers=none", "-master.volumeSizeLimitMB=64", "-volume.max=100", "-volume.preStopSeconds=0"]
    command += ["-s3", f"-s3.port={port}", "-s3.port.iceberg=0", f"-s3.port.grpc={free_port()}"]
    command += [f"-{part}.port{kind}={free_port()}" for part in ("master", "volume", "filer") for kind in ("", ".grpc")]
    url = f"http://127.0.0.1:{port}"
    credentials = {name.lower(): value for name, value in keys.items()}
    client = boto3.client(
        "s3", "us-east-1", endpoint_url=url, config=Config(retries={"max_attempts": 0}), **credentials
    )
    with (folder / "log").open("wb") as log:
        process = subprocess.Popen(command, env=os.environ | keys, cwd=folder, stdout=log, stderr=log)
    try:
        for attempt in (
            lambda: client.create_bucket(Bucket="tests"),
            lambda: client.put_object(Bucket="tests", Key="x"),
        ):
            wait_for(functools.partial(_succeeds, attempt), what="the S3 server")
        yield S3Server(port, keys | {"AWS_ENDPOINT_URL": url, "AWS_DEFAULT_REGION": "us-east-1"})
    finally:
        process.kill()
        process.wait()


def _succeeds(request):
    with suppress(BotoCoreError, ClientError):
        return request()


def wait_for(condition, seconds=150, what=None):
    """The limit is only there to end a hang."""
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what or condition}"
        time.sleep(0.05)
    return found


@contextmanager
def serving(handler):
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler)
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    try:
        yield f"http://127.0.0.1:{server.server_port}"
    finally:
        server.shutdown()
        server.server_close()


def web_server(folder):
    return serving(functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder))


def failing_proxy(port, fails):
    """Passes requests on to `port`, unless `fails(method, path)`.

    That gives True for 503, another status, "cut" for half of the real answer's body, or "lost" for none of the answer.
    """

    class Handler(http.server.BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def relay(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            fault = fails(self.command, self.path)
            status, headers, answer = fault if type(fault) is int else 503, [("Content-Length", "0")], b""
            if not fault or fault in ("cut", "lost"):
                upstream = http.client.HTTPConnection("127.0.0.1", port)
                upstream.request(
                    self.command, self.path, body, {k: v for k, v in self.headers.items() if k != "Expect"}
                )
                response = upstream.getresponse()
                status, answer = response.status, response.read()
                headers = [(name, value) for name, value in response.getheaders() if name != "Transfer-Encoding"]
                headers += [("Content-Length", str(len(answer)))] * (response.getheader("Content-Length") is None)
                upstream.close()
            self.close_connection = fault in ("cut", "lost")
            if fault == "lost":
                return
            self.send_response_only(status)
            for header in headers:
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(answer[: len(answer) // 2] if fault == "cut" else answer)

        do_GET = do_PUT = do_POST = do_HEAD = do_DELETE = relay

    return serving(Handler)


@contextmanager
def webhook(*statuses):
    """A server that answers with these statuses and then with 200. Yields its URL, and the bodies that it accepted."""
    accepted, answers = [], list(statuses)

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            status = answers.pop(0) if answers else 200
            if status == 200:
                accepted.append(body)
            self.send_response_only(status)
            self.end_headers()

    with serving(Handler) as url:
        yield f"{url}/secret-path", accepted
