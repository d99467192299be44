"""What every node needs from the driver. Above all it must see the storage: its own disk would die with it."""

import os
import socket
import sys
import uuid
from dataclasses import dataclass, field, replace

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from raytrain.cluster.blob_access import Access, access_to
from raytrain.cluster.s3_access import S3Access
from raytrain.errors import InputError
from raytrain.kernels.switch import kernels_are_on, set_kernels
from raytrain.process import collect_less_often, use_large_pages
from raytrain.storage import Location
from raytrain.storage.stores import stores_in

_PROBE_SECONDS = 30


@dataclass(frozen=True)
class WorkerEnv:
    marker: Location | None
    """A file that the driver has just written to the storage."""
    stores: list[Access]
    import_paths: list[str]
    kernels: bool = field(default_factory=kernels_are_on)
    """The driver's `RAYTRAIN_KERNELS` overrules each node's own, so that all workers compute alike."""

    @classmethod
    def here(cls, own_task: bool, uses_s3: bool, marker: Location | None = None) -> "WorkerEnv":
        import_paths = [path for path in sys.path if path] if own_task else []
        return cls(marker, [S3Access.here()] if uses_s3 else [], import_paths)

    @classmethod
    def reaching(cls, addresses: str, own_task: bool, marker: Location | None = None) -> "WorkerEnv":
        """With the driver's access to each store that the text `addresses` names, and to no other."""
        return replace(cls.here(own_task, False, marker), stores=[access_to(store) for store in stores_in(addresses)])

    def adopt(self) -> None:
        collect_less_often()
        use_large_pages()
        set_kernels(self.kernels)
        if home := os.environ.get("RAYTRAIN_HOME"):  # a local cluster runs in a home of its own
            os.environ["HOME"] = home
        for access in self.stores:
            access.adopt()
        sys.path.extend(path for path in self.import_paths if path not in sys.path)
        if self.marker:
            refuse_if_unseen(self.marker)


def leave_marker(folder: Location) -> Location:
    """Write a new file, and refuse the storage if a node that could take a worker cannot see it."""
    marker = folder / f"marker-{uuid.uuid4().hex}"
    marker.write(b"")
    if marker.path is not None:
        here = ray.get_runtime_context().get_node_id()
        nodes = [node["NodeID"] for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
        probe = ray.remote(num_cpus=0, max_retries=0, max_calls=1)(refuse_if_unseen)
        places = [NodeAffinitySchedulingStrategy(node, soft=False) for node in nodes if node != here]
        probes = [probe.options(scheduling_strategy=place).remote(marker) for place in places]
        for answer in ray.wait(probes, num_returns=len(probes), timeout=_PROBE_SECONDS)[0] if probes else ():
            try:
                ray.get(answer)
            except InputError as error:
                raise InputError(str(getattr(error, "cause", error))) from None
            except ray.exceptions.RayError:  # the node was preempted; each worker looks again anyway
                continue
    return marker


def refuse_if_unseen(marker: Location) -> None:
    if not marker.is_file():
        raise InputError(
            f"The node {socket.gethostname()} cannot see {str(marker).rsplit('/', 2)[0]}, so that storage is local to "
            "each node. Set `storage` to a shared file system or to s3://bucket/prefix (or gs:// or az://)."
        )
