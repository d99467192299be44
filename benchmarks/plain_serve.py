"""The peer: a Ray Serve deployment that calls `transformers.pipeline` for each request."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ray import serve

from raytrain.cluster.compat import serve as serve_compat
from raytrain.cluster.connection import attached, cores_here
from raytrain.cluster.local.cluster import LocalCluster
from raytrain.process import free_port


class Pipeline:
    def __init__(self, model: str) -> None:
        import transformers

        self._pipeline = transformers.pipeline("text-classification", model)

    async def __call__(self, request: Any) -> Any:
        return self._pipeline((await request.json())["inputs"], truncation=True)


@contextmanager
def plain(model: str) -> Iterator[str]:
    """Ray Serve's defaults, with every core."""
    port, hook = free_port(), f"{serve_compat.__name__}.keep_to_loopback"
    with LocalCluster(cores_here()) as cluster, attached(cluster.address, setup_hook=hook):
        serve.start(http_options={"host": "127.0.0.1", "port": port})
        serve.run(serve.deployment(Pipeline, ray_actor_options={"num_cpus": cores_here()}).bind(model))
        yield f"http://127.0.0.1:{port}"
