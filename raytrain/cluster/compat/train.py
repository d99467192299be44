"""Ray Train, set up to place, watch and replace workers and to do nothing else.

`TorchTrainer` would import torch in each controller on the head node, and make a process group that a replica has no
use for. Its base class does neither.
"""

import logging
import uuid
from collections import Counter
from collections.abc import Callable
from typing import Any, Self

import pyarrow as pa
import ray
from pyarrow import fs
from ray.train import FailureConfig, RunConfig, ScalingConfig
from ray.train.backend import Backend, BackendConfig
from ray.train.v2._internal.exceptions import WorkerGroupStartupTimeoutError
from ray.train.v2._internal.execution.callback import ControllerCallback
from ray.train.v2._internal.execution.failure_handling import DefaultFailurePolicy, FailureDecision
from ray.train.v2._internal.execution.scaling_policy import ElasticScalingPolicy, FixedScalingPolicy, ScalingPolicy
from ray.train.v2._internal.execution.worker_group import placement_group_handle, state, worker_group
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer
from ray.train.v2.api.exceptions import ControllerError

from raytrain.cluster.compat import core as ray_compat
from raytrain.config.job import Cluster
from raytrain.distributed.strategies.base import Scaling

_RESIZE_CHECK_SECONDS = 10.0


def make_trainer(
    name: str, work: Callable[[], None], cluster: Cluster, scaling: Scaling, launcher: Any
) -> DataParallelTrainer:
    """Return one of the Ray Train runs that `scaling` describes. It takes instructions from the actor `launcher`."""
    min_workers, max_workers = scaling.workers
    resources: dict[str, Any] = {"CPU": cluster.cpus}
    if cluster.gpus:
        resources["GPU"] = cluster.gpus
    scaling_config = ScalingConfig(
        num_workers=scaling.workers if min_workers < max_workers else max_workers,
        use_gpu=bool(cluster.gpus),
        resources_per_worker=resources,
        placement_strategy="STRICT_PACK" if scaling.on_one_node else "PACK",
        elastic_resize_monitor_interval_s=_RESIZE_CHECK_SECONDS,
    )
    run = RunConfig(
        name=f"{name}-{uuid.uuid4().hex[:8]}",
        storage_path="/",
        storage_filesystem=fs.PyFileSystem(_NullFileSystem()),
        failure_config=FailureConfig(max_failures=-1),  # the coordinator decides when to give up
    )
    configs = {"scaling_config": scaling_config, "run_config": run, "backend_config": _VisibleGpusConfig()}
    return _Trainer(launcher, work, scaling.broadcasts, **configs)


class _Trainer(DataParallelTrainer):
    """A trainer with the scaling and failure policies below, and without the callbacks that it has no use for."""

    def __init__(self, launcher: Any, work: Callable[[], None], broadcasts: bool, **configs: Any) -> None:
        super().__init__(work, **configs)
        self._broadcasts = broadcasts
        self._launcher = launcher

    def _initialize_and_run_controller(self, **parts: Any) -> Any:
        policy = _ElasticPolicy if self.scaling_config.elasticity_enabled else _FixedPolicy
        parts["scaling_policy"] = policy(self.scaling_config, self._launcher)
        parts["failure_policy"] = _QuietFailurePolicy(self.run_config.failure_config)
        return super()._initialize_and_run_controller(**parts)

    def _create_default_callbacks(self) -> list[Any]:
        # Each of these is one more process on the head for each replica. No data goes through Ray Data, and the
        # cleaner needs the dashboard and misses groups that are pending.
        unwanted = ("DatasetsCallback", "PlacementGroupCleanerCallback")
        callbacks = [each for each in super()._create_default_callbacks() if type(each).__name__ not in unwanted]
        return callbacks if self._broadcasts else [*callbacks, _NoSynchronizationActor()]


class _NoSynchronizationActor(ControllerCallback):
    """Keeps a controller from starting the actor behind Ray Train's own collectives, which is as large as itself.

    This object stands in for that actor's class. The change is made in a controller's own process.
    """

    def after_controller_start(self, train_run_context: Any) -> None:
        vars(worker_group)["SynchronizationActor"] = self
        vars(state)["_shutdown_sync_actor"] = lambda handle: None

    def options(self, **_: Any) -> Self:
        return self

    def remote(self, **_: Any) -> str:
        return "no actor"


class _ClosingError(Exception):
    """The launcher ends this run. Only an error that is not retried ends a controller with no failed task to show."""


class _LauncherPolicy(ScalingPolicy):
    """A scaling policy that asks the launcher for its instructions before each decision.

    The nodes to avoid go into both the placement group and the request to the autoscaler. Without the latter, an
    avoided node would count as meeting the demand, and so never be shut down and replaced.
    """

    def __init__(self, scaling: ScalingConfig, launcher: Any) -> None:
        super().__init__(scaling)
        self._launcher = launcher
        self._avoided: frozenset[str] = frozenset()
        self._own_run_id = ""

    def after_controller_start(self, train_run_context: Any) -> None:
        # The launcher cancels pending groups on purpose, which deserves no warning.
        logging.getLogger(placement_group_handle.__name__).setLevel(logging.ERROR)
        self._own_run_id = train_run_context.run_id
        controller = ray.get_runtime_context().current_actor
        if ray.get(self._launcher.register.remote(train_run_context.run_id, controller)):
            super().after_controller_start(train_run_context)

    def make_decision_for_non_running_worker_group(self) -> Any:
        self._apply_instructions(self._own_run_id)
        return super().make_decision_for_non_running_worker_group()

    def make_decision_for_running_worker_group(self, worker_group_state: Any, worker_group_status: Any) -> Any:
        self._apply_instructions()
        return super().make_decision_for_running_worker_group(worker_group_state, worker_group_status)

    def on_controller_start_worker_group(self, **_: Any) -> Any:
        return self.scaling_config.label_selector

    def _apply_instructions(self, unplaced_run: str | None = None) -> None:
        instructions = ray.get(self._launcher.instructions.remote(unplaced_run))
        if instructions.closing:
            raise ControllerError(_ClosingError())
        if instructions.avoided != self._avoided:
            self._avoided = instructions.avoided
            self.scaling_config.label_selector = instructions.label_selector or None
            self._send_resource_request()


class _FixedPolicy(_LauncherPolicy, FixedScalingPolicy):
    """The policy of a run that has a fixed number of workers."""


class _ElasticPolicy(_LauncherPolicy, ElasticScalingPolicy):
    """The policy of a run that Ray Train resizes.

    Ray Train counts the room for workers without regard to label selectors, and would ask for too many for ever.
    """

    _worker_nodes: tuple[str, ...] = ()
    """The node of each of its workers."""
    _running = False

    def make_decision_for_non_running_worker_group(self) -> Any:
        self._running = False
        return super().make_decision_for_non_running_worker_group()

    def make_decision_for_running_worker_group(self, worker_group_state: Any, worker_group_status: Any) -> Any:
        self._running = True
        self._worker_nodes = tuple(worker.metadata.node_id for worker in worker_group_state.workers)
        return super().make_decision_for_running_worker_group(worker_group_state, worker_group_status)

    def before_controller_execute_resize_decision(self, resize_decision: Any) -> None:
        self._worker_nodes = ()

    def _get_reserved_resources(self) -> Any:
        if not self._avoided:
            return super()._get_reserved_resources()
        each = self.scaling_config.resources_per_worker
        held = Counter(self._worker_nodes)
        room = {}
        for node, free in ray_compat.free_resources().items():
            if node not in self._avoided:
                room[node] = {name: free.get(name, 0) + held[node] * amount for name, amount in each.items()}
            elif self._running:  # healthy workers stay where they are
                room[node] = {name: held[node] * amount for name, amount in each.items()}
        return room


class _QuietFailurePolicy(DefaultFailurePolicy):
    """A failure policy that logs no traceback for a wait for a node, or for the end of the run."""

    def make_decision(self, training_failed_error: Any) -> Any:
        cause = getattr(training_failed_error, "controller_failure", None)
        if isinstance(cause, WorkerGroupStartupTimeoutError):
            return FailureDecision.RETRY
        if isinstance(cause, _ClosingError):
            return FailureDecision.RAISE
        return super().make_decision(training_failed_error)


class _VisibleGpus(Backend):
    share_cuda_visible_devices = True  # NCCL uses NVLink only between cards that it can see


class _VisibleGpusConfig(BackendConfig):
    @property
    def backend_cls(self) -> type[Backend]:
        return _VisibleGpus


def _unused(*_: object) -> None:
    raise NotImplementedError("raytrain stores nothing through Ray Train")


class _NullFileSystem(fs.FileSystemHandler):
    """A file system that stores nothing, since raytrain has storage of its own.

    Ray Train insists on storage that all nodes share, and tests it with a marker file, which this pretends to have.
    """

    def get_type_name(self) -> str:
        return "nowhere"

    def normalize_path(self, path: str) -> str:
        return path

    def get_file_info(self, paths: list[str]) -> list[Any]:
        return [
            fs.FileInfo(path, fs.FileType.File if path.endswith(".validate_storage_marker") else fs.FileType.NotFound)
            for path in paths
        ]

    def create_dir(self, path: str, recursive: bool) -> None:
        pass

    def open_output_stream(self, path: str, metadata: Any) -> Any:
        return pa.BufferOutputStream()

    get_file_info_selector = delete_dir = delete_dir_contents = delete_root_dir_contents = delete_file = _unused
    move = copy_file = open_input_stream = open_input_file = open_append_stream = _unused
