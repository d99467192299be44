"""Every use of a private part of Ray Core. `pyproject.toml` holds Ray to one minor version for their sake."""

import os
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import ray
from ray._private import ray_constants, services, state, utils, worker
from ray._private.authentication.authentication_token_setup import ensure_token_if_auth_enabled
from ray._private.authentication.authentication_utils import is_token_auth_enabled
from ray._private.node import Node
from ray.core.generated.autoscaler_pb2 import GetClusterResourceStateReply
from ray.core.generated.gcs_pb2 import ActorTableData, JobTableData, PlacementGroupTableData, WorkerTableData
from ray.util.placement_group import PlacementGroup
from ruamel.yaml import YAML, YAMLError

HEAD = "node:__internal_head__"
"""A resource that only the head node has."""

_DEATH_SECONDS = 15.0
_HEAD_SECONDS = 60.0
_LIMITS = ("available_node_types", "head_node_type", "max_workers")


def usable_cores() -> int:
    """Return the number of cores, or the container's quota if that is smaller."""
    return max(1, int(utils.get_num_cpus(override_docker_cpu_warning=True)))


def prepare_for_loopback() -> None:
    """Make the token as `ray.init()` would, and keep this driver's own ports on 127.0.0.1."""
    ensure_token_if_auth_enabled(None, create_token_if_missing=True)
    ray_constants.ENABLE_RAY_CLUSTER = False  # read from the environment when Ray was imported


def allow_joining_on_loopback() -> None:
    """Let `ray start --address` run although it refuses the setting that keeps Ray on 127.0.0.1.

    The processes that it starts still have the setting.
    """
    if not ray_constants.ENABLE_RAY_CLUSTER:
        ray_constants.ENABLE_RAY_CLUSTER = True
        services.get_node_ip_address = lambda address=None: "127.0.0.1"


def replace_setup_worker(script: str) -> str:
    """Have the node that this process starts begin each worker with this script, and return the usual one."""
    usual = Path(services.__file__).parent / "workers" / ray_constants.SETUP_WORKER_FILENAME
    ray_constants.SETUP_WORKER_FILENAME = script  # Ray joins it to a folder, which an absolute path overrules
    return str(usual)


def leave_out_the_client_server() -> None:
    """Have the head that this process starts take no `ray://` clients, which Ray has no option for."""
    Node.start_ray_client_server = lambda self: None


def leave_out_the_dashboard() -> None:
    """Spare the node that this process starts two things that Ray runs even with no dashboard.

    One is the dashboard's own process. The other is its agent's reporter, which keeps measuring every process.
    """
    services.start_api_server = lambda *_, **__: (None, None)
    utils.get_dashboard_dependency_error = lambda: ImportError("left out")


def draining_nodes() -> frozenset[str]:
    """Return the ids of the nodes that have had notice to shut down."""
    return frozenset(state.state.get_draining_nodes())


@dataclass(frozen=True)
class LiveNode:
    """A node that is up."""

    resources: dict[str, float]
    node_type: str = ""
    """The name of its type in the autoscaler's config."""

    @property
    def is_head(self) -> bool:
        return HEAD in self.resources


def live_nodes() -> list[LiveNode]:
    reply = GetClusterResourceStateReply.FromString(worker.global_worker.gcs_client.get_cluster_resource_state())
    types = {node.node_id.hex(): node.ray_node_type_name for node in reply.cluster_resource_state.node_states}
    return [LiveNode(node["Resources"], types.get(node["NodeID"], "")) for node in ray.nodes() if node["Alive"]]


def autoscaler_config() -> dict[str, Any] | None:
    """Return the autoscaler's node types and limits: empty if there is no autoscaler, and None if that is unknown."""
    if reported := state.state.get_cluster_config():  # a hosted cluster reports this, and open-source Ray does not
        types: dict[str, dict[str, Any]] = {}
        for group in reported.node_group_configs:
            types[group.name] = {"resources": dict(group.resources)}
            if group.max_count >= 0:
                types[group.name]["max_workers"] = group.max_count
        return {"available_node_types": types}
    found = _config_of_the_monitor()
    if found is not None:
        return found
    ask = ray.remote(num_cpus=0, resources={HEAD: 0.001}, max_calls=1, scheduling_strategy="DEFAULT")
    try:
        found = ray.get(ask(_config_of_the_monitor).remote(), timeout=_HEAD_SECONDS)
    except ray.exceptions.RayError:
        return None
    return found


def _config_of_the_monitor() -> dict[str, Any] | None:
    """Read the config of the autoscaler that runs on this node, if one does.

    Every head but KubeRay's runs the autoscaler as `monitor.py`, which only watches unless it is given a config.
    """
    logs = f"--logs-dir={worker._global_node.get_logs_dir_path()}"
    for process in psutil.process_iter(["cmdline"]):
        command = process.info["cmdline"] or []
        if logs not in command or not any(Path(word).name == "monitor.py" for word in command):
            continue
        files = [word.partition("=")[2] for word in command if word.startswith("--autoscaling-config=")]
        if not files:
            return {}
        with suppress(OSError, psutil.Error, YAMLError):
            config = YAML(typ="safe").load(Path(process.cwd(), Path(files[0]).expanduser()))
            if isinstance(config, dict) and "available_node_types" in config:
                return {key: config[key] for key in _LIMITS if key in config}  # the rest may hold secrets
    return None


def reservations() -> list[tuple[str, str, dict[str, float]]]:
    """Return the job's id, the node's id and the resources of each placed bundle, and of each actor outside one."""
    tables = state.state._connect_and_get_accessor()
    found = []
    for group in map(PlacementGroupTableData.FromString, tables.get_placement_group_table()):
        if group.state in (PlacementGroupTableData.CREATED, PlacementGroupTableData.RESCHEDULING):
            job = group.creator_job_id.hex()
            found += [(job, each.node_id.hex(), dict(each.unit_resources)) for each in group.bundles if each.node_id]
    for actor in map(ActorTableData.FromString, tables.get_actor_table(None, "ALIVE")):
        # Within a placement group, resources go by other names than CPU and GPU.
        found.append((actor.job_id.hex(), actor.node_id.hex(), dict(actor.required_resources)))
    return found


def job_metadata() -> dict[str, dict[str, str]]:
    """Return the metadata of each job that has had a driver, by the job's id."""
    jobs = map(
        JobTableData.FromString,
        state.state._connect_and_get_accessor().get_job_table(
            skip_submission_job_info_field=True, skip_is_running_tasks_field=True
        ),
    )
    return {job.job_id.hex(): dict(job.config.metadata) for job in jobs}


def named_actors(namespace: str) -> dict[str, str]:
    """Return the name of one live actor in this namespace for each job that has any, by the job's id."""
    actors = map(ActorTableData.FromString, state.state._connect_and_get_accessor().get_actor_table(None, "ALIVE"))
    return {actor.job_id.hex(): actor.name for actor in actors if actor.ray_namespace == namespace and actor.name}


def jobs_api_address(address: str) -> str:
    """Return the URL of the dashboard of the cluster whose head is at `host:port`, or is found by `auto`."""
    from ray.dashboard.utils import ray_address_to_api_server_url

    return str(ray_address_to_api_server_url(address))


def token_headers() -> dict[str, str]:
    """Return the HTTP headers that give the dashboard this process's token, if tokens are in use."""
    from ray._private.authentication.http_token_authentication import get_auth_headers_if_auth_enabled

    return dict(get_auth_headers_if_auth_enabled({}))


def free_resources() -> dict[str, dict[str, float]]:
    """Return the resources that nothing has reserved, by the id of each live node."""
    return dict(state.available_resources_per_node())


def pending_groups(creators: list[Any]) -> list[tuple[PlacementGroup, dict[str, str]]]:
    """Return the placement groups that these actors are waiting for, each with its label selector."""
    wanted = {actor._actor_id.binary() for actor in creators}
    table = state.state._connect_and_get_accessor().get_placement_group_table()
    return [
        (PlacementGroup(ray.PlacementGroupID(group.placement_group_id)), dict(group.bundles[0].label_selector))
        for group in map(PlacementGroupTableData.FromString, table)
        if group.creator_actor_id in wanted and group.state == PlacementGroupTableData.PENDING
    ]


def release_orphaned_groups(owner: Any, wait: bool) -> None:
    """Remove the placement groups of the dead actors that `owner` made. Ray would keep them until the job ends.

    With `wait`, keep doing so until all those actors are dead, or for a limited time.
    """
    tables = state.state._connect_and_get_accessor()
    job = ray.JobID.from_hex(ray.get_runtime_context().get_job_id())
    deadline = time.monotonic() + (_DEATH_SECONDS if wait else 0)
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
    if not process:
        return False
    found = state.state._connect_and_get_accessor().get_worker_info(ray.WorkerID(process))
    return bool(found and WorkerTableData.FromString(found).is_alive)


def start_autoscaling_coordinator() -> None:
    """Start the actor through which Ray Train asks the autoscaler for nodes.

    The first controller would start it only once it is up itself, and then wait seconds for it.
    """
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


def token_location() -> str | None:
    """Return where this process has the token that the dashboard asks for, or None if it asks for none."""
    if not is_token_auth_enabled():
        return None
    if os.environ.get("RAY_AUTH_TOKEN"):
        return "$RAY_AUTH_TOKEN"
    return os.environ.get("RAY_AUTH_TOKEN_PATH") or "~/.ray/auth_token"
