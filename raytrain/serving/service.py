"""Running a service from its start to its end, on the cluster that this process is in or on one of its own."""

import functools
import logging
import math
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress

import ray
import requests
import torch
from ray import serve
from ray.exceptions import RayError

from raytrain.cluster.compat import serve as serve_compat
from raytrain.cluster.connection import attached, cores_here, has_a_cluster, joined
from raytrain.cluster.local.cluster import LocalCluster
from raytrain.config.job import is_users_own
from raytrain.config.service import Service
from raytrain.errors import InputError, RaytrainError
from raytrain.inference.saved_model import SavedModel
from raytrain.process import set_port_aside
from raytrain.serving.deployment import application
from raytrain.serving.reloader import ModelVersion

APPLICATION = "raytrain"
_PROXY_SECONDS = 60


@contextmanager
def serving(service: Service) -> Iterator[str]:
    """Run the service within this block. Its URL is yielded once every model answers."""
    models = [_open_and_try(source) for source in service.models.values()]
    if all(model.metadata.onnx for model in models) and service.gpus is None:
        service = service.model_copy(update={"gpus": 0})
    with ExitStack() as stack:
        service = service.model_copy(update={"port": _free_port(service.host, service.port)})
        set_port_aside(service.port)
        if has_a_cluster():
            stack.enter_context(joined(show_worker_output=False))
            stack.callback(_start_serve(service))
        else:
            service = _fitted_to_machine(service)
            settings = functools.partial(serve_compat.local_settings, service.host)
            _, max_replicas = service.replicas
            cpus = math.ceil(max_replicas * service.cpus)
            cluster = stack.enter_context(LocalCluster(cpus, None if service.gpus else 0, settings=settings))
            hook = f"{serve_compat.__name__}.{serve_compat.keep_to_loopback.__name__}"
            stack.enter_context(attached(cluster.address, setup_hook=hook))
            _start_serve(service)
        own_tasks = any(is_users_own(model.metadata.task) for model in models)
        try:
            serve.run(application(service, own_tasks), name=APPLICATION)
        except RuntimeError as error:
            raise RaytrainError(f"The replicas did not start: {str(error).strip().splitlines()[-1]}") from error
        url = _url_of(service)
        if ray.get_runtime_context().get_node_id() in serve.status().proxies:  # a worker node may have none
            _wait_for_proxy(url)
        yield url


def _wait_for_proxy(url: str) -> None:
    """Wait until the URL answers. `serve.run` can return while Serve replaces a proxy that was slow to start."""
    deadline = time.monotonic() + _PROXY_SECONDS
    with requests.Session() as session:
        session.trust_env = False  # an HTTP_PROXY would answer for its own machine
        while time.monotonic() < deadline:
            with suppress(requests.RequestException):
                if session.get(f"{url}/health", timeout=10).ok:
                    return
            time.sleep(0.2)
    raise _proxy_error(f"no answer in {_PROXY_SECONDS} s")


def _proxy_error(cause: str) -> RaytrainError:
    return RaytrainError(f"Ray Serve's proxy did not start ({cause}). The machine may be too busy; try again.")


def _url_of(service: Service) -> str:
    host = "127.0.0.1" if service.host == "0.0.0.0" else service.host
    if ":" in host:
        host = f"[{host}]"
    return f"http://{host}:{service.port}"


def _open_and_try(source: str) -> SavedModel:
    """Try a model on one text, so that one which cannot answer is refused before any cluster starts."""
    saved = SavedModel.find(source)
    return ModelVersion.load(saved.folder, source, "cpu", None).saved


def _free_port(host: str, port: int) -> int:
    try:
        with socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET) as probe:
            return int(probe.getsockname()[1])
    except OSError as error:
        raise InputError(f"Cannot listen on {host}:{port}: {error.strerror}. Choose another port or host.") from None


def _fitted_to_machine(service: Service) -> Service:
    """Share this machine's cores and GPUs among the most replicas that the service may have."""
    _, replicas = service.replicas
    cards = torch.cuda.device_count()
    gpus = math.floor(100 / math.ceil(replicas / cards)) / 100 if cards else 0
    if service.gpus and not cards:
        raise InputError("The service asks for a GPU, and this machine has none.")
    threads = service.threads or max(cores_here() // replicas, 1)
    return service.model_copy(update={"gpus": gpus if service.gpus is None else service.gpus, "threads": threads})


def _start_serve(service: Service) -> Callable[[], None]:
    """Start Ray Serve, and return the function that stops it."""
    logging.getLogger("ray.serve").setLevel(logging.WARNING)
    if serve.status().proxies:
        raise InputError(
            "Ray Serve is already running on this cluster, with a host and port of its own. "
            "Add the models to its config, as in serve/models.yaml, and use `serve deploy`."
        )
    quiet = {"log_level": "WARNING", "enable_access_log": False}
    try:
        serve.start(http_options={"host": service.host, "port": service.port}, logging_config=quiet)
    except (RayError, TimeoutError) as error:
        serve.shutdown()
        raise _proxy_error(type(error).__name__) from error
    stop: Callable[[], None] = serve.shutdown
    return stop
