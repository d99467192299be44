"""What a process on another node needs from the driver, and the check that its node can see the run's storage."""

import os
import socket
import sys
import uuid
from dataclasses import dataclass, field

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from raytrain.cluster.blob_access import Access, access_to
from raytrain.errors import InputError
from raytrain.kernels.switch import kernels_are_on, set_kernels
from raytrain.process import MODULES, collect_less_often, return_to_own_home, use_large_pages
from raytrain.storage import Location, locate
from raytrain.storage.stores import stores_in

_PROBE_SECONDS = 30


@dataclass(frozen=True)
class WorkerEnv:
    """The part of the driver's environment that is sent to workers. The driver captures it, and each applies it."""

    marker: Location | None
    """A file that the driver has just written to the storage, and that the worker must be able to see."""
    stores: list[Access]
    import_paths: list[str]
    kernels: bool = field(default_factory=kernels_are_on)
    """The driver's `RAYTRAIN_KERNELS` overrules each node's own, so that all workers compute alike."""
    modules: str | None = field(default_factory=lambda: os.environ.get(MODULES))

    @classmethod
    def capture(cls, addresses: str, own_task: bool, marker: Location | None = None) -> "WorkerEnv":
        """Capture this process's access to each object store that the text `addresses` names, and to no other.

        With `own_task`, also capture the import paths, through which a worker finds the user's own modules.
        """
        import_paths = [path for path in sys.path if path] if own_task else []
        return cls(marker, [access_to(store) for store in stores_in(addresses)], import_paths)

    def apply(self) -> None:
        """Set this process up as a worker. Raise `InputError` if it cannot see the marker."""
        collect_less_often()
        use_large_pages()
        set_kernels(self.kernels)
        return_to_own_home()
        for access in self.stores:
            access.apply()
        if self.modules:
            os.environ[MODULES] = self.modules  # a trial's actor passes it on to its workers
            sys.path.insert(0, str(locate(self.modules).fetch()))
        sys.path.extend(path for path in self.import_paths if path not in sys.path)
        if self.marker:
            check_marker(self.marker)


def leave_marker(folder: Location) -> Location:
    """Write a new file in the folder and return it. Raise `InputError` if a node that has CPUs cannot see it.

    Storage on a node's own disk would be lost with that node.
    """
    marker = folder / f"marker-{uuid.uuid4().hex}"
    marker.write(b"")
    if marker.path is not None:
        _check_on_other_nodes(marker)
    return marker


def check_marker(marker: Location) -> None:
    """Raise `InputError` if this node cannot see the file that the driver wrote."""
    if not marker.is_file():
        raise InputError(
            f"The node {socket.gethostname()} cannot see {str(marker).rsplit('/', 2)[0]}, so that storage is local to "
            "each node. Set `storage` to a shared file system or to s3://bucket/prefix (or gs:// or az://)."
        )


def _check_on_other_nodes(marker: Location) -> None:
    this_node = ray.get_runtime_context().get_node_id()
    nodes = [node["NodeID"] for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
    check = ray.remote(num_cpus=0, max_retries=0, max_calls=1)(check_marker)
    places = [NodeAffinitySchedulingStrategy(node, soft=False) for node in nodes if node != this_node]
    calls = [check.options(scheduling_strategy=place).remote(marker) for place in places]
    if not calls:
        return
    answered, _ = ray.wait(calls, num_returns=len(calls), timeout=_PROBE_SECONDS)
    for call in answered:
        try:
            ray.get(call)
        except InputError as error:
            raise InputError(str(getattr(error, "cause", error))) from None
        except ray.exceptions.RayError:  # the node was preempted; each worker checks again anyway
            continue
