"""The endpoint as a Ray Serve application."""

import logging
import os
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import ray
from ray import serve

from raytrain.cluster.capacity import cluster_capacity
from raytrain.cluster.compat.serve import MetricsStore
from raytrain.cluster.devices import missing_gpu
from raytrain.cluster.worker_env import WorkerEnv
from raytrain.config.service import TOKEN_VARIABLE, Service, service_from
from raytrain.errors import InputError, RaytrainError

_SPARE_REQUESTS = 64  # room for the 429s themselves, and for /health


def build(args: Mapping[str, Any]) -> Any:
    """Return the application. A Serve config names this as its `import_path`, with the keys of `Service` as `args`."""
    for key in ("host", "port"):
        if key in args:
            raise InputError(f"In a Serve config, {key} goes under http_options.")
    return application(service_from(args))


def application(service: Service, own_tasks: bool = False) -> Any:
    """Return the Serve application. With `own_tasks`, replicas get this process's import paths for users' tasks."""
    min_replicas, max_replicas = service.replicas
    if service.gpus is None:
        has_gpus = ray.is_initialized() and cluster_capacity().has_gpus
        if has_gpus is None:
            logging.getLogger("raytrain").warning("Serving on CPUs, as no GPU is in sight. Set gpus to wait for one.")
        service = service.model_copy(update={"gpus": 1.0 if has_gpus else 0.0})
    autoscaling = {
        "min_replicas": min_replicas,
        "max_replicas": max_replicas,
        "target_ongoing_requests": min(16, service.max_queue / 2),
        "upscale_delay_s": 5,
        "look_back_period_s": 15,
        "downscale_delay_s": 300,
    }
    scaling = {"autoscaling_config": autoscaling} if min_replicas < max_replicas else {"num_replicas": max_replicas}
    deployment = serve.deployment(
        serve.ingress()(Models),
        **scaling,
        ray_actor_options={"num_cpus": service.cpus, "num_gpus": service.gpus},
        max_ongoing_requests=service.max_queue + _SPARE_REQUESTS,
        max_queued_requests=max_replicas * service.max_queue,
        backpressure_config={"status_code": 429, "retry_after_s": 1},
        max_surge_percent=100,
        max_constructor_retry_count=3,
        health_check_period_s=2,
        logging_config={"enable_access_log": False},  # a path or a query may hold a user's text
    )
    worker_env = WorkerEnv.capture(" ".join(service.models.values()), own_tasks)
    return deployment.bind(service, worker_env, os.environ.get(TOKEN_VARIABLE), uuid.uuid4().hex[:12])


class Models:
    """Each instance is one replica of the deployment, and holds every model of the service."""

    def __init__(self, service: Service, worker_env: WorkerEnv, token: str | None, build: str) -> None:
        worker_env.apply()
        import torch

        from raytrain.serving.endpoint import Endpoint

        if service.gpus and (reason := missing_gpu()):
            raise RaytrainError(f"{reason} To serve on CPUs, set gpus to 0.")
        service = service.model_copy(update={"threads": service.threads or max(int(service.cpus), 1)})
        torch.set_num_threads(service.threads or 1)
        context = serve.get_replica_context()
        cache_dir = Path(ray.get_runtime_context().get_temp_dir(), "raytrain-models", build)
        token = token or os.environ.get(TOKEN_VARIABLE)
        self._endpoint = Endpoint(
            service, cache_dir, token, context.replica_id.unique_id, MetricsStore(context.app_name)
        )

    def __serve_build_asgi_app__(self) -> Any:
        return self._endpoint.app()
