"""Every use of a private part of Ray Core and Tune. `pyproject.toml` holds Ray to one minor version for their sake."""

import time
from typing import Any

import ray
from ray._private import ray_constants, services, state, utils, worker
from ray._private.authentication.authentication_token_setup import ensure_token_if_auth_enabled
from ray.core.generated.gcs_pb2 import ActorTableData, PlacementGroupTableData, WorkerTableData
from ray.util.placement_group import PlacementGroup

_DEATH_SECONDS = 15.0


def usable_cores() -> int:
    """Within the container's quota."""
    return max(1, int(utils.get_num_cpus(override_docker_cpu_warning=True)))


def prepare_for_loopback() -> None:
    """Make the token as `ray.init()` would, and keep this driver's own ports on 127.0.0.1."""
    ensure_token_if_auth_enabled(None, create_token_if_missing=True)
    ray_constants.ENABLE_RAY_CLUSTER = False  # read from the environment when Ray was imported


def allow_joining_on_loopback() -> None:
    """`ray start --address` refuses the setting that keeps Ray on 127.0.0.1. The processes it starts still have it."""
    if not ray_constants.ENABLE_RAY_CLUSTER:
        ray_constants.ENABLE_RAY_CLUSTER = True
        services.get_node_ip_address = lambda address=None: "127.0.0.1"


def draining_nodes() -> frozenset[str]:
    return frozenset(state.state.get_draining_nodes())


def autoscaler_limits() -> dict[str, float] | None:
    """The most of each resource that the cluster can grow to, if it can grow."""
    limits: dict[str, float] | None = state.state.get_max_resources_from_cluster_config()
    return limits


def free_resources() -> dict[str, dict[str, float]]:
    """By the id of each live node."""
    return dict(state.available_resources_per_node())


def pending_groups(creators: list[Any]) -> list[tuple[PlacementGroup, dict[str, str]]]:
    """The placement groups that these actors are waiting for, each with its label selector."""
    wanted = {actor._actor_id.binary() for actor in creators}
    table = state.state._connect_and_get_accessor().get_placement_group_table()
    return [
        (PlacementGroup(ray.PlacementGroupID(group.placement_group_id)), dict(group.bundles[0].label_selector))
        for group in map(PlacementGroupTableData.FromString, table)
        if group.creator_actor_id in wanted and group.state == PlacementGroupTableData.PENDING
    ]


def release_orphaned_groups(owner: Any, wait: bool) -> None:
    """Remove the placement groups of the dead actors that `owner` made. Ray would keep them until the job ends."""
    tables = state.state._connect_and_get_accessor()
    job = ray.JobID.from_hex(ray.get_runtime_context().get_job_id())
    deadline = time.monotonic() + _DEATH_SECONDS * wait
    while True:
        actors = list(map(ActorTableData.FromString, tables.get_actor_table(job, None)))
        workers = [actor.address.worker_id for actor in actors if actor.actor_id == owner._actor_id.binary()]
        made = [actor for actor in actors if actor.owner_address.worker_id in workers]
        dead = {actor.actor_id for actor in made if actor.state == ActorTableData.DEAD}
        # An actor is listed as dead seconds before its process ends, and may ask for a new group in between.
        last = time.monotonic() >= deadline or (len(dead) == len(made) and not any(map(_still_runs, made)))
        for group in map(PlacementGroupTableData.FromString, tables.get_placement_group_table()):
            if group.creator_actor_id in dead and group.state != PlacementGroupTableData.REMOVED:
                ray.util.remove_placement_group(PlacementGroup(ray.PlacementGroupID(group.placement_group_id)))
        if last:
            return
        time.sleep(0.1)


def _still_runs(actor: ActorTableData) -> bool:
    process = actor.address.worker_id
    found = process and state.state._connect_and_get_accessor().get_worker_info(ray.WorkerID(process))
    return bool(found and WorkerTableData.FromString(found).is_alive)


def start_taking_demand() -> None:
    """Ray Train's first controller would start this actor only once it is up itself, and then wait seconds for it."""
    from ray.data._internal.cluster_autoscaler import get_or_create_autoscaling_coordinator

    get_or_create_autoscaling_coordinator()


def withdraw_demand(run_ids: list[str]) -> None:
    """Tell the autoscaler that killed Ray Train runs want nothing more. Their requests would stand for 3 minutes."""
    try:
        requests = ray.get_actor("AutoscalingCoordinator", namespace="AutoscalingCoordinator")
    except ValueError:
        return
    calls = [requests.cancel_request.remote(requester_id=f"train-{run_id}") for run_id in run_ids]
    ray.wait(calls, num_returns=len(calls), timeout=5)


def dashboard_address() -> str | None:
    address = worker._global_node.webui_url
    return f"http://{address}" if address else None


def trial_on_paper(name: str, config: dict[str, Any], experiment: str, scratch: str) -> Any:
    """A Tune trial that is only to be written down. `ExperimentAnalysis` replaces `scratch` when it reads one."""
    from ray.train._internal.storage import StorageContext
    from ray.tune import PlacementGroupFactory
    from ray.tune.experiment import Trial

    storage = StorageContext(scratch, experiment, trial_dir_name=f"tune/{name}")
    trial = Trial("raytrain", config=config, trial_id=name, storage=storage, stub=True, _setup_default_resource=False)
    trial.placement_group_factory = PlacementGroupFactory([{"CPU": 1}])
    trial.relative_logdir, trial.custom_trial_name = storage.trial_dir_name, name
    return trial
