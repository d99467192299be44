"""The rendezvous, at which the workers of a new process group find each other."""

import os
import socket
import tempfile
from datetime import timedelta
from pathlib import Path

import torch.distributed as dist

_FILE = "file://"


class RendezvousStore:
    """The server of a torch key-value store. Every worker keeps one, since any may be rank 0 of the next view."""

    def __init__(self, host: str) -> None:
        self.host = host
        if host == "127.0.0.1":  # a TCP store would ask the network's DNS server for this address's name
            self._folder = tempfile.TemporaryDirectory(prefix="raytrain-", dir=os.environ.get("RAY_TMPDIR"))
            self.address = f"{_FILE}{Path(self._folder.name, 'store')}"
            return
        # Left to itself, the store would listen on every interface.
        listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        port = listener.getsockname()[1]
        self._store = dist.TCPStore(
            host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
        )
        self.address = f"{host}:{port}"


def open_store(address: str, timeout: timedelta) -> dist.Store:
    """Connect to the `RendezvousStore` that has this address."""
    if address.startswith(_FILE):
        store = dist.FileStore(address.removeprefix(_FILE))
        store.set_timeout(timeout)
        return store
    host, _, port = address.rpartition(":")
    return dist.TCPStore(host, int(port), timeout=timeout)
