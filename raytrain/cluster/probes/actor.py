"""The actor with which `raytrain doctor` looks at a node.

It is sent by value, and answers in plain types, because the node may have another raytrain than the driver, or none.
"""

import hashlib
import importlib.metadata
import importlib.util
import os
import pickle
import platform
import subprocess
import time
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any

LIBRARIES = ("ray", "torch", "transformers", "tokenizers", "safetensors", "numpy", "pydantic", "peft", "deepspeed")
ALL_REDUCE_BYTES = 32 << 20
_ROUNDS = 3


def versions() -> dict[str, str]:
    """Return the versions of Python, of raytrain's source, and of those libraries that are installed."""
    found = {"python": ".".join(platform.python_version_tuple()[:2])}
    for name in LIBRARIES:
        with suppress(importlib.metadata.PackageNotFoundError):
            found[name] = importlib.metadata.version(name)
    package = importlib.util.find_spec("raytrain")
    if package and package.origin:
        sources = sorted(Path(package.origin).parent.rglob("*.py"))  # two checkouts can have one version number
        found["raytrain"] = hashlib.sha256(b"".join(file.read_bytes() for file in sources)).hexdigest()[:8]
    return found


class Probe:
    """An actor with one method for each question that the doctor asks of a node."""

    def __init__(self) -> None:
        if home := os.environ.get("RAYTRAIN_HOME"):  # as a worker does
            os.environ["HOME"] = home

    def versions(self) -> dict[str, str]:
        return versions()

    def cards(self) -> list[tuple[str, str]]:
        """Return the name and the driver's version of each GPU. This touches none, as others may be using them."""
        command = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
        try:
            done = subprocess.run(command, capture_output=True, text=True)
        except FileNotFoundError:
            return []
        if done.returncode:
            raise RuntimeError((done.stdout + done.stderr).strip())
        return [(line.rpartition(", ")[0], line.rpartition(", ")[2]) for line in done.stdout.splitlines()]

    def cuda(self) -> str | None:
        """Return the version of CUDA that torch was built for."""
        import torch

        return torch.version.cuda

    def compute(self) -> bool:
        """Multiply on the GPU that this actor has reserved, and return whether the product is right."""
        import torch

        ones = torch.ones(256, 256, device="cuda")
        return bool((ones @ ones == 256).all())

    def storage(self, payload: bytes) -> dict[str, bool]:
        """Try a folder in which the driver has created the files `seen` and `taken`.

        `payload` is the pickled folder and the driver's access to it. The answer has the fields of a `StorageReport`.
        """
        folder, access = pickle.loads(payload)
        borrowed = bool(access and access.apply())
        found = {"lent_keys": borrowed, "lent_keys_expire": borrowed and access.expires}
        if (folder / "seen").read() is None:
            return found | {"shared": False}
        own = folder / uuid.uuid4().hex
        content = os.urandom(1024)
        created = own.create(b"first")
        own.write(content)
        intact = own.read() == content
        own.delete()
        exclusive = created and not (folder / "taken").create(content)
        return found | {"shared": True, "intact": intact, "exclusive": exclusive}

    def start_rendezvous(self, host: str) -> str:
        """Start the store at which the probes meet for `all_reduce`, and return its address."""
        from raytrain.distributed.rendezvous import RendezvousStore

        self._rendezvous = RendezvousStore(host)
        return self._rendezvous.address

    def all_reduce(self, backend: str, host: str, address: str, rank: int, size: int) -> float:
        """Return the seconds that the best of a few all-reduces took. The driver kills this actor if it hangs."""
        import torch

        from raytrain.distributed.process_group import AbortableProcessGroup

        device = torch.device("cuda", 0) if backend == "nccl" else torch.device("cpu")
        group = AbortableProcessGroup(backend, device, host, lambda: None)
        group.connect(address, 0, rank, size)
        times = []
        for _ in range(_ROUNDS):
            values: Any = torch.full((ALL_REDUCE_BYTES // 4,), rank + 1.0, device=device)
            group.all_reduce(torch.zeros(1, device=device))  # so that all start together
            began = time.perf_counter()
            group.all_reduce(values)
            times.append(time.perf_counter() - began)
            if not (values == size * (size + 1) / 2).all():
                raise ArithmeticError("the sum is wrong")
        return min(times)
