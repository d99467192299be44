"""Kubernetes' real API server on loopback, with KubeRay's resource definitions. It has no node, so no pod runs."""

import gzip
import json
import os
import secrets
import shutil
import subprocess
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from raytrain.process import free_port
from tests.rigs.servers import wait_for


@contextmanager
def running_kubernetes(folder):
    """Yield a function that runs `kubectl` with some text as its input."""
    if not all(map(shutil.which, ("etcd", "kube-apiserver", "kubectl", "openssl"))) or "KUBERAY_CRDS" not in os.environ:
        pytest.skip("Kubernetes: docs/developing.md says what to install, and what KUBERAY_CRDS is")
    token = secrets.token_hex(16)
    (folder / "tokens.csv").write_text(f"{token},tests,1,system:masters\n")
    subprocess.run(["openssl", "genrsa", "-out", folder / "key", "2048"], check=True, capture_output=True)
    etcd, peers, port = f"http://127.0.0.1:{free_port()}", f"http://127.0.0.1:{free_port()}", free_port()
    store = ["etcd", f"--data-dir={folder}/etcd", f"--listen-client-urls={etcd}", f"--advertise-client-urls={etcd}"]
    store += [
        f"--listen-peer-urls={peers}",
        f"--initial-advertise-peer-urls={peers}",
        f"--initial-cluster=default={peers}",
    ]
    server = ["kube-apiserver", f"--etcd-servers={etcd}", f"--cert-dir={folder}", f"--secure-port={port}"]
    server += ["--bind-address=127.0.0.1", "--advertise-address=127.0.0.1", "--endpoint-reconciler-type=none"]
    server += ["--service-cluster-ip-range=10.0.0.0/24", f"--token-auth-file={folder}/tokens.csv"]
    server += ["--authorization-mode=RBAC", "--service-account-issuer=https://127.0.0.1"]
    server += [f"--service-account-{kind}-file={folder}/key" for kind in ("key", "signing-key")]
    client = ["kubectl", f"--kubeconfig={os.devnull}", f"--cache-dir={folder}/cache", f"--token={token}"]
    client += [f"--server=https://127.0.0.1:{port}", f"--certificate-authority={folder}/apiserver.crt"]

    def kubectl(*arguments, text=""):
        text = text if isinstance(text, str) else json.dumps(text)
        return subprocess.run([*client, *arguments], input=text, capture_output=True, text=True)

    with ExitStack() as stack:
        log = stack.enter_context((folder / "log").open("wb"))
        for command in (store, server):
            stack.callback(stack.enter_context(subprocess.Popen(command, stdout=log, stderr=log)).kill)
        wait_for(lambda: not kubectl("get", "--raw", "/readyz").returncode, what="the API server")
        for file in Path(os.environ["KUBERAY_CRDS"]).glob("*.yaml*"):
            content = gzip.decompress(file.read_bytes()) if file.suffix == ".gz" else file.read_bytes()
            assert not kubectl("create", "-f", "-", text=content.decode()).returncode
        wait_for(lambda: not kubectl("wait", "--for=condition=Established", "crd", "--all").returncode, 60)
        yield kubectl
