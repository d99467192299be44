"""Stores on loopback for az:// and gs://, each with explicit keys, so that no test asks a metadata address for some.

Azurite is Microsoft's own emulator. No emulator of Google's takes conditional writes over its XML API, which is S3's
API with other names for a few headers. So gs:// is served by SeaweedFS, behind a relay that renames those.
"""

import base64
import datetime
import hmac
import http.client
import http.server
import json
import os
import secrets
import shutil
import subprocess
import urllib.parse
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import pytest
import requests
from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials

from raytrain.process import free_port
from tests.rigs.servers import serving, wait_for

ACCOUNT = "account"
_VERSION = "2021-08-06"


@dataclass
class Cloud:
    scheme: str
    port: int
    endpoint_variable: str
    settings: dict
    credentials: dict
    wrong_credentials: dict
    endpoint_path: str = ""

    @property
    def environment(self):
        return self.behind(f"http://127.0.0.1:{self.port}") | self.settings | self.credentials

    @property
    def metadata_addresses(self):
        """If a test fails to give credentials, it is this server that is asked for them."""
        address = f"127.0.0.1:{self.port}"
        google = dict.fromkeys(("GCE_METADATA_HOST", "GCE_METADATA_ROOT", "GCE_METADATA_IP"), address)
        return google | {"AZURE_MSI_ENDPOINT": f"http://{address}/token"}

    def behind(self, url):
        return {self.endpoint_variable: url + self.endpoint_path}

    def new_prefix(self):
        return f"{self.scheme}://tests/{secrets.token_hex(4)}"


@contextmanager
def running_azurite(folder):
    if not shutil.which("azurite-blob"):
        pytest.skip("Azure: Azurite's `azurite-blob` is not on PATH; .ci/run shows how to install it")
    port, (key, wrong) = free_port(), (base64.b64encode(os.urandom(32)).decode() for _ in range(2))
    command = ["azurite-blob", "--disableTelemetry", "--inMemoryPersistence", "--silent", "--skipApiVersionCheck"]
    command += ["--blobHost", "127.0.0.1", "--blobPort", str(port)]
    environment = os.environ | {"AZURITE_ACCOUNTS": f"{ACCOUNT}:{key}"}
    with (folder / "log").open("wb") as log:
        process = subprocess.Popen(command, env=environment, cwd=folder, stdout=log, stderr=log)

    def has_a_container():
        assert process.poll() is None, (folder / "log").read_text()
        with suppress(requests.ConnectionError):
            url = f"http://127.0.0.1:{port}/{ACCOUNT}/tests?restype=container&{_account_signature(key)}"
            return requests.put(url).status_code == 201

    try:
        wait_for(has_a_container, what="Azurite")
        credentials = ({"AZURE_STORAGE_ACCOUNT_KEY": each} for each in (key, wrong))
        settings = {"AZURE_STORAGE_ACCOUNT_NAME": ACCOUNT}
        yield Cloud("az", port, "AZURE_STORAGE_ENDPOINT", settings, *credentials, f"/{ACCOUNT}")
    finally:
        process.kill()
        process.wait()


def container_signature(key):
    """A shared access signature that allows everything in the container for a day."""
    expiry = _tomorrow()
    signed = ["racwdl", "", expiry, f"/blob/{ACCOUNT}/tests", "", "", "", _VERSION, "c", *[""] * 7]
    return _signature(key, signed, sr="c", sp="racwdl", se=expiry)


def _account_signature(key):
    expiry = _tomorrow()
    signed = [ACCOUNT, "wc", "b", "c", "", expiry, "", "", _VERSION, "", ""]
    return _signature(key, signed, ss="b", srt="c", sp="wc", se=expiry)


def _signature(key, signed, **fields):
    digest = hmac.digest(base64.b64decode(key), "\n".join(signed).encode(), "sha256")
    return urllib.parse.urlencode(fields | {"sv": _VERSION, "sig": base64.b64encode(digest)})


def _tomorrow():
    return (datetime.datetime.now(datetime.UTC) + datetime.timedelta(days=1)).strftime("%Y-%m-%dT%H:%M:%SZ")


def service_account(token):
    """A key file that the relay accepts. obstore signs its own tokens with such a key, and asks no server."""
    key = subprocess.run(["openssl", "genpkey", "-algorithm", "RSA"], check=True, capture_output=True, text=True).stdout
    account = {"type": "service_account", "client_email": "tests@example.invalid"}
    return json.dumps(account | {"private_key": key, "private_key_id": token})


@contextmanager
def running_gcs(s3_server):
    token, keys = secrets.token_hex(16), s3_server.environment
    signer = S3SigV4Auth(Credentials(keys["AWS_ACCESS_KEY_ID"], keys["AWS_SECRET_ACCESS_KEY"]), "s3", "us-east-1")

    class Relay(http.server.BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def relay(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            status, headers, answer = 401, {}, b""
            if _key_in(self.headers.get("Authorization", "")) == token:
                status, headers, answer = self.ask_s3(body)
            self.send_response_only(status)
            for header in ({"Content-Length": str(len(answer))} | headers).items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(answer)

        def ask_s3(self, body):
            headers = {name: self.headers[name] for name in ("Range", "If-Match") if name in self.headers}
            if self.headers["x-goog-if-generation-match"] == "0":
                headers["If-None-Match"] = "*"
            if source := self.headers["x-goog-copy-source"]:
                headers["x-amz-copy-source"] = _quoted(source)
            path, _, query = self.path.partition("?")
            query = urllib.parse.urlencode(urllib.parse.parse_qsl(query, True), quote_via=urllib.parse.quote)
            target = f"{_quoted(path)}?{query}".rstrip("?")
            signer.add_auth(request := AWSRequest(self.command, keys["AWS_ENDPOINT_URL"] + target, headers, body))
            upstream = http.client.HTTPConnection("127.0.0.1", s3_server.port)
            upstream.request(self.command, target, body, dict(request.headers))
            response = upstream.getresponse()
            kept, answer = dict(response.getheaders()), response.read()
            upstream.close()
            kept.pop("Transfer-Encoding", None)
            return response.status, kept, answer

        do_GET = do_PUT = do_POST = do_HEAD = do_DELETE = relay

    with serving(Relay) as url:
        credentials = ({"GOOGLE_BEARER_TOKEN": each} for each in (token, "wrong"))
        yield Cloud("gs", urllib.parse.urlsplit(url).port, "GOOGLE_BASE_URL", {}, *credentials)


def _key_in(authorization):
    """A plain token, or the name of the key that signed one."""
    head, signed, _ = authorization.removeprefix("Bearer ").partition(".")
    return json.loads(base64.urlsafe_b64decode(f"{head}=="))["kid"] if signed else head


def _quoted(path):
    return urllib.parse.quote(urllib.parse.unquote(path))
