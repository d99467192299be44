"""Ray Train, set up to place, watch and replace workers and to do nothing else.

`TorchTrainer` would import torch in each controller on the head node, and make a process group that a replica has no
use for. Its base class does neither.
"""

import uuid
from collections.abc import Callable
from typing import Any

import pyarrow as pa
from pyarrow import fs
from ray.train import FailureConfig, RunConfig, ScalingConfig
from ray.train.backend import Backend, BackendConfig
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

from raytrain.config.job import Cluster

_RESIZE_CHECK_SECONDS = 10.0


def make_trainer(name: str, work: Callable[[], None], cluster: Cluster, gang: bool) -> DataParallelTrainer:
    """One replica or, with `gang`, one group of all the workers that Ray Train resizes."""
    least, most = cluster.workers
    resources = {"CPU": cluster.cpus} | ({"GPU": cluster.gpus} if cluster.gpus else {})
    scaling = ScalingConfig(
        num_workers=(cluster.workers if least < most else most) if gang else cluster.replica,
        use_gpu=bool(cluster.gpus),
        resources_per_worker=resources,
        placement_strategy="PACK" if gang else "STRICT_PACK",
        elastic_resize_monitor_interval_s=_RESIZE_CHECK_SECONDS,
    )
    run = RunConfig(
        name=f"{name}-{uuid.uuid4().hex[:8]}",
        storage_path="/",
        storage_filesystem=fs.PyFileSystem(_Nowhere()),
        failure_config=FailureConfig(max_failures=-1),  # the coordinator decides when to give up
    )
    return _Trainer(work, scaling_config=scaling, run_config=run, backend_config=_VisibleGpusConfig())


class _Trainer(DataParallelTrainer):
    def _create_default_callbacks(self) -> list[Any]:
        # Each of these is one more process on the head for each replica. No data goes through Ray Data, and the
        # cleaner needs the dashboard and misses groups that are pending.
        unwanted = ("DatasetsCallback", "PlacementGroupCleanerCallback")
        return [callback for callback in super()._create_default_callbacks() if type(callback).__name__ not in unwanted]


class _VisibleGpus(Backend):
    share_cuda_visible_devices = True  # NCCL uses NVLink only between cards that it can see


class _VisibleGpusConfig(BackendConfig):
    @property
    def backend_cls(self) -> type[Backend]:
        return _VisibleGpus


def _unused(*_: object) -> None:
    raise NotImplementedError("raytrain stores nothing through Ray Train")


class _Nowhere(fs.FileSystemHandler):
    """Ray Train insists on storage that all nodes share, and tests it with a marker file. raytrain has its own."""

    def get_type_name(self) -> str:
        return "nowhere"

    def normalize_path(self, path: str) -> str:
        return path

    def get_file_info(self, paths: list[str]) -> list[Any]:
        kinds = {True: fs.FileType.File, False: fs.FileType.NotFound}
        return [fs.FileInfo(path, kinds[path.endswith(".validate_storage_marker")]) for path in paths]

    def create_dir(self, path: str, recursive: bool) -> None:
        pass

    def open_output_stream(self, path: str, metadata: Any) -> Any:
        return pa.BufferOutputStream()

    get_file_info_selector = delete_dir = delete_dir_contents = delete_root_dir_contents = delete_file = _unused
    move = copy_file = open_input_stream = open_input_file = open_append_stream = _unused
