"""`raytrain predict`: in this process or, given workers or a cluster, spread over them."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import torch

from raytrain.config.job import Cluster, is_users_own
from raytrain.config.overrides import Overrides
from raytrain.data.records import Record
from raytrain.errors import InputError
from raytrain.inference.files import Answer, answer_file, use_and_reading
from raytrain.inference.model import Model
from raytrain.inference.running import predictions_for
from raytrain.inference.trained import Trained
from raytrain.process import cluster_address
from raytrain.tasks.pretrained import model_location


def answers_for(
    model: str, file: str, overrides: Overrides, keep: Sequence[str], workers: int | None
) -> Iterator[Answer]:
    """With no `workers`, as many as the cluster has GPUs or CPUs."""
    use, reading = use_and_reading(overrides)
    if workers == 1 or (workers is None and not cluster_address()):
        return Model(model, overrides=use).stream(file, reading, keep)
    trained = Trained.find(model, use)
    return answer_file(trained, file, reading, keep, functools.partial(_on_workers, trained, use, workers))


def _on_workers(
    trained: Trained, use: dict[str, Any], workers: int | None, chunks: Iterator[list[Record]]
) -> Iterator[list[Answer]]:
    import ray

    from raytrain.cluster.connection import connect
    from raytrain.cluster.sharing import Surroundings
    from raytrain.cluster.spreading import spread

    first = next(chunks, None)  # a file that cannot be read is refused before any cluster starts
    if first is None:
        return
    wanted = Cluster(workers=(1, workers or 1), gpus=0 if trained.description.onnx else "auto")
    with connect(wanted, show_worker_output=False) as cluster:
        if workers is None:
            room = int(ray.cluster_resources().get("GPU" if cluster.gpus else "CPU", 0))
            cluster = cluster.model_copy(update={"workers": (1, max(room, 1))})
        source = str(model_location(trained.name) or trained.name)
        surroundings = Surroundings.here(is_users_own(trained.description.task), uses_s3=source.startswith("s3://"))
        make = functools.partial(_answerer, source, use, cluster.threads or 1)
        results = spread(cluster, surroundings, make, itertools.chain([first], chunks))
        with closing(results):
            yield from (answers for answers in results if answers is not None)


def _answerer(source: str, use: dict[str, Any], threads: int) -> Callable[[list[Record]], list[Answer]]:
    if source.startswith("/") and not Path(source).is_dir():
        raise InputError(f"A node cannot see {source}. Put the model on a shared disk or in S3, or pass --workers 1.")
    torch.set_num_threads(threads)
    trained = Trained.find(source, use)
    return functools.partial(predictions_for, trained.task, trained.module())
