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
    """What is not installed is left out."""
    found = {"python": ".".join(platform.python_version_tuple()[:2])}
    for name in LIBRARIES:
        with suppress(importlib.metadata.PackageNotFoundError):
            found[name] = importlib.metadata.version(name)
    if (package := importlib.util.find_spec("raytrain")) and package.origin:
        sources = sorted(Path(package.origin).parent.rglob("*.py"))  # two checkouts can have one version number
        found["raytrain"] = hashlib.sha256(b"".join(file.read_bytes() for file in sources)).hexdigest()[:8]
    return found


class Probe:
    def __init__(self) -> None:
        if home := os.environ.get("RAYTRAIN_HOME"):  # as a worker does
            os.environ["HOME"] = home

    def versions(self) -> dict[str, str]:
        return versions()

    def cards(self) -> list[tuple[str, str]]:
        """The name and the driver's version of each GPU. This touches none, as others may be using them."""
        command = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
        try:
            done = subprocess.run(command, capture_output=True, text=True)
        except FileNotFoundError:
            return []
        if done.returncode:
            raise RuntimeError((done.stdout + done.stderr).strip())
        return [(line.rpartition(", ")[0], line.rpartition(", ")[2]) for line in done.stdout.splitlines()]

    def cuda(self) -> str | None:
        """The version of CUDA that torch was built for."""
        import torch

        return torch.version.cuda

    def compute(self) -> bool:
        """Multiply on the GPU that this actor has reserved. Returns whether the product is right."""
        import torch

        ones = torch.ones(256, 256, device="cuda")
        return bool((ones @ ones == 256).all())

    def storage(self, parcel: bytes) -> dict[str, bool]:
        """Try the folder in which the driver has created the files `seen` and `taken`."""
        folder, access = pickle.loads(parcel)
        borrowed = bool(access and access.adopt())
        found = {"lent_keys": borrowed, "lent_keys_expire": borrowed and access.expires}
        if (folder / "seen").read() is None:
            return found | {"shared": False}
        own, content = folder / uuid.uuid4().hex, os.urandom(1024)
        created = own.create(b"first")
        own.write(content)
        intact = own.read() == content
        own.delete()
        exclusive = created and not (folder / "taken").create(content)
        return found | {"shared": True, "intact": intact, "exclusive": exclusive}

    def meeting_point(self, host: str) -> str:
        from raytrain.distributed.rendezvous import RendezvousStore

        self._meeting = RendezvousStore(host)
        return self._meeting.address

    def all_reduce(self, backend: str, host: str, address: str, rank: int, size: int) -> float:
        """The seconds that the best of a few sums took. The driver kills this actor if it waits too long."""
        import torch

        from raytrain.distributed.process_group import AbortableProcessGroup

        device = torch.device("cuda", 0) if backend == "nccl" else torch.device("cpu")
        link, times = AbortableProcessGroup(backend, device, host, lambda: None), []
        link.connect(address, 0, rank, size)
        for _ in range(_ROUNDS):
            values: Any = torch.full((ALL_REDUCE_BYTES // 4,), rank + 1.0, device=device)
            link.sum(torch.zeros(1, device=device))  # so that all start together
            began = time.perf_counter()
            link.sum(values)
            times.append(time.perf_counter() - began)
            if not (values == size * (size + 1) / 2).all():
                raise ArithmeticError("the sum is wrong")
        return min(times)
