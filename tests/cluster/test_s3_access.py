"""What a worker takes from its driver, against the real S3 server. This process plays one and then the other."""

import http.server
import json
import os
import pickle
import select
import socket
import socketserver
import ssl
import subprocess
import threading
from contextlib import contextmanager, suppress
from unittest import mock

import pytest

from raytrain import StorageError
from raytrain.cluster.worker_env import WorkerEnv
from raytrain.storage import locate
from tests.rigs.servers import serving

WRONG = {"AWS_ACCESS_KEY_ID": "expired", "AWS_SECRET_ACCESS_KEY": "expired", "AWS_SESSION_TOKEN": "expired"}


@pytest.fixture
def keys(s3_server):
    return {name: value for name, value in s3_server.environment.items() if "KEY" in name}


@pytest.fixture
def sends(s3_server):
    """`sends(driver, worker)` writes a file from a worker, given the environment of each."""

    def send(driver, worker):
        file = locate(s3_server.new_prefix()) / "file"
        with mock.patch.dict(os.environ, s3_server.environment | driver):
            del os.environ["AWS_EC2_METADATA_DISABLED"]  # each worker has it, or an address on loopback
            payload = pickle.dumps(WorkerEnv.capture("s3://bucket", own_task=False))
        with mock.patch.dict(os.environ, worker):
            pickle.loads(payload).apply()
            file.write(b"sent")
        with mock.patch.dict(os.environ, s3_server.environment):
            assert file.read() == b"sent"

    return send


@contextmanager
def behind_tls(port, folder):
    """Gives the address, the certificate's file, and all that clients have sent."""
    certificate, key, heard = folder / "certificate.pem", folder / "key.pem", bytearray()
    command = ["openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes"]
    command += ["-subj", "/CN=tests", "-addext", "subjectAltName=IP:127.0.0.1", "-out", certificate, "-keyout", key]
    subprocess.run(command, check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)

    class Relay(socketserver.BaseRequestHandler):
        def handle(self):
            upstream = socket.create_connection(("127.0.0.1", port))
            with upstream, suppress(OSError), context.wrap_socket(self.request, server_side=True) as client:
                while True:
                    source = select.select([client, upstream], [], [])[0][0]
                    if not (content := source.recv(1 << 16)):
                        return
                    if source is client:
                        heard.extend(content.lower())
                    (upstream if source is client else client).sendall(content)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Relay) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"https://127.0.0.1:{server.server_address[1]}", certificate, heard
        finally:
            server.shutdown()


def instance_metadata(keys):
    """What an EC2 instance tells of its role. With no keys, it has none."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def answer(self):
            content = "trainer"  # the role's name, which also does as the service's token
            if self.path.endswith("/trainer"):
                role = {"AccessKeyId": keys["AWS_ACCESS_KEY_ID"], "SecretAccessKey": keys["AWS_SECRET_ACCESS_KEY"]}
                content = json.dumps(role | {"Token": "", "Expiration": "2999-01-01T00:00:00Z"})
            self.send_response(200 if keys or self.command == "PUT" else 404)
            self.end_headers()
            self.wfile.write(content.encode())

        do_GET = do_PUT = answer

    return serving(Handler)


def on_an_instance(url):
    patient = {"AWS_METADATA_SERVICE_TIMEOUT": "60"}
    return {"AWS_EC2_METADATA_SERVICE_ENDPOINT": url, "AWS_EC2_METADATA_DISABLED": "false"} | patient


def test_a_worker_with_no_credentials_takes_the_drivers_whole(sends):
    sends({}, {"AWS_SESSION_TOKEN": "left over"})
    with instance_metadata(None) as url:
        sends({}, on_an_instance(url))
    with pytest.raises(StorageError):  # so the server does look at them
        sends({"AWS_SECRET_ACCESS_KEY": "wrong"}, {})


def test_a_worker_keeps_its_own_keys_profile_or_role(sends, keys, tmp_path):
    sends(WRONG, keys)
    profile = tmp_path / "credentials"
    profile.write_text("[default]\n" + "".join(f"{name.lower()} = {value}\n" for name, value in keys.items()))
    sends(WRONG, {"AWS_SHARED_CREDENTIALS_FILE": str(profile)})
    with instance_metadata(keys) as url:
        sends(WRONG, on_an_instance(url))


def test_a_worker_keeps_its_own_endpoint(sends, s3_server):
    sends({"AWS_ENDPOINT_URL_S3": "nowhere"}, {"AWS_ENDPOINT_URL": s3_server.environment["AWS_ENDPOINT_URL"]})


def test_certificates_and_checksum_settings_reach_a_worker(sends, s3_server, keys, tmp_path):
    with behind_tls(s3_server.port, tmp_path) as (url, certificate, heard):
        driver = {"AWS_ENDPOINT_URL": url, "AWS_CA_BUNDLE": str(certificate)}
        sends(driver | WRONG, keys)
        assert b"x-amz-checksum" in heard and b"x-amz-security-token" not in heard
        heard.clear()
        sends(driver | {"AWS_REQUEST_CHECKSUM_CALCULATION": "when_required"}, {})
        assert b"put /tests/" in heard and b"x-amz-checksum" not in heard


def test_secrets_stay_out_of_what_may_be_logged(bucket, keys):
    assert keys["AWS_SECRET_ACCESS_KEY"] not in repr(WorkerEnv.capture("s3://bucket", own_task=False))
