"""Ray's real autoscaler (v2) on loopback. Its provider starts each node as processes on this machine.

The nodes advertise a GPU that is not there. `plug_in_a_card` gives their workers a simulated one.
"""

import json
import os
from contextlib import ExitStack

import ray
from ray._private import worker
from ray.autoscaler._private.fake_multi_node import node_provider
from ray.autoscaler.v2.sdk import get_cluster_resource_state

from raytrain.cluster.compat.core import HEAD
from raytrain.cluster.local.cluster import LocalCluster
from raytrain.process import free_port

MOST_NODES = 2
_WORKER_TYPE = "one_gpu"
_EMPTY_LISTS = "cluster_synced_files rsync_exclude rsync_filter initialization_commands setup_commands"
_EMPTY_LISTS += " head_setup_commands worker_setup_commands head_start_ray_commands worker_start_ray_commands"
_plugged_in = ExitStack()


class AutoscalingCluster(LocalCluster):
    """A head with no CPUs. Its nodes inherit the settings and the home that keep a local cluster on the machine."""

    def __init__(self, dashboard=False, idle_minutes=0.1):
        super().__init__(cpus=0, dashboard=dashboard)
        self._idle_minutes = idle_minutes

    def _head_arguments(self):
        provider = node_provider.FakeMultiNodeProvider
        config = {name: [] for name in _EMPTY_LISTS.split()} | {
            "cluster_name": "tests",
            "max_workers": MOST_NODES,
            "idle_timeout_minutes": self._idle_minutes,
            "upscaling_speed": 10,
            "provider": {
                "type": "external",  # the wheel lacks the files that the type `fake_multinode` reads
                "module": f"{provider.__module__}.{provider.__name__}",
                "gcs_address": self.address,
                "launch_multiple": True,
                "use_node_id_as_ip": True,
                "disable_node_updaters": True,
                "disable_launch_config_check": True,
            },
            "head_node_type": node_provider.FAKE_HEAD_NODE_TYPE,
            "available_node_types": {
                node_provider.FAKE_HEAD_NODE_TYPE: {"resources": {"CPU": 0}, "node_config": {}, "max_workers": 0},
                _WORKER_TYPE: {
                    "resources": {"CPU": 1, "GPU": 1, "object_store_memory": 80 << 20},
                    "node_config": {},
                    "min_workers": 0,
                    "max_workers": MOST_NODES,
                },
            },
            "auth": {},
            "docker": {},
            "file_mounts": {},
            "file_mounts_sync_continuously": False,
        }
        file = self._scratch / "autoscaler.yaml"
        file.write_text(json.dumps(config))
        return [*super()._head_arguments(), f"--autoscaling-config={file}"]

    def _environment(self, folder):
        return super()._environment(folder) | {
            "RAY_FAKE_CLUSTER": "1",
            "RAY_enable_autoscaler_v2": "1",
            "RAY_CLOUD_INSTANCE_ID": node_provider.FAKE_HEAD_NODE_ID,
            "RAY_NODE_TYPE_NAME": node_provider.FAKE_HEAD_NODE_TYPE,
            "AUTOSCALER_UPDATE_INTERVAL_S": "1",
            "AUTOSCALER_METRIC_PORT": str(free_port()),
            "CUDA_VISIBLE_DEVICES": "99",  # Ray wants an id for each GPU, and no machine has a card with this one
        }


def plug_in_a_card():
    """A set-up hook for Ray's worker processes. Those on the head are spared the import of torch."""
    if os.environ["RAY_NODE_TYPE_NAME"] == _WORKER_TYPE:
        from tests.rigs.card import simulated_card

        _plugged_in.enter_context(simulated_card())


def worker_nodes():
    return {node["NodeID"] for node in ray.nodes() if node["Alive"] and HEAD not in node["Resources"]}


def gpus_in_use():
    return ray.cluster_resources().get("GPU", 0) - ray.available_resources().get("GPU", 0)


def demand():
    """Return all that the autoscaler is being asked for."""
    state = get_cluster_resource_state(worker.global_worker.gcs_client)
    lasting = [request for each in state.cluster_resource_constraints for request in each.resource_requests]
    return [*lasting, *state.pending_resource_requests, *state.pending_gang_resource_requests]
