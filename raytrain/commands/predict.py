"""`raytrain predict`: in this process or, given workers or a cluster, spread over them."""

import functools
import itertools
import logging
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from raytrain.config.job import Cluster, is_users_own
from raytrain.config.overrides import Overrides
from raytrain.data.records import Record
from raytrain.errors import InputError
from raytrain.inference.batching import check_probabilities, predictions_for
from raytrain.inference.files import Predictor, answer_file, split_overrides
from raytrain.inference.output import Answer, MakeEntry, plain_entry
from raytrain.inference.saved_model import SavedModel
from raytrain.inference.shots import with_shots_from
from raytrain.models.hf import model_location
from raytrain.process import cluster_address

if TYPE_CHECKING:
    from raytrain.cluster.capacity import Capacity

_WORKERS_WITHOUT_A_LIMIT = 8


def answers_for(
    model: str,
    file: str,
    overrides: Overrides,
    keep: Sequence[str],
    workers: int | None,
    probabilities: bool = False,
    entry: MakeEntry = plain_entry,
    shots: int = 0,
    shots_from: str | None = None,
) -> Iterator[Answer]:
    """Yield a model's answer for each record of a file, in order.

    With no `workers`, a cluster gives one for each GPU, or else each CPU, that it has or can start.
    """
    use, reading = split_overrides(overrides)
    use = with_shots_from(model, use, shots, shots_from, reading)
    saved = SavedModel.find(model, use)
    if probabilities:
        check_probabilities(saved.task)
    for warning in saved.warnings:
        logging.getLogger("raytrain").warning(warning)
    return answer_file(saved, file, reading, keep, predictor_for(saved, use, probabilities, workers), entry)


def predictor_for(saved: SavedModel, use: dict[str, Any], probabilities: bool, workers: int | None) -> Predictor:
    """Return a predictor that works in this process, or on `workers`. `use` are the overrides that `saved` has."""
    if workers == 1 or (workers is None and not cluster_address()):
        return functools.partial(map, _answer(saved, probabilities))
    return functools.partial(_on_workers, saved, use, probabilities, workers)


def _on_workers(
    saved: SavedModel, use: dict[str, Any], probabilities: bool, workers: int | None, chunks: Iterator[list[Record]]
) -> Iterator[list[Answer]]:
    from raytrain.cluster.actor_pool import map_on_actors
    from raytrain.cluster.capacity import cluster_capacity
    from raytrain.cluster.connection import connect, has_a_cluster, joined
    from raytrain.cluster.worker_env import WorkerEnv

    first = next(chunks, None)  # a file that cannot be read is refused before any cluster starts
    if first is None:
        return
    wanted = Cluster(workers=(1, workers or 1), gpus=0 if saved.metadata.onnx else "auto")
    with ExitStack() as stack:
        if has_a_cluster():
            stack.enter_context(joined(show_worker_output=False))
            wanted = sized_for(cluster_capacity(await_a_worker=True), wanted, workers)
        cluster = stack.enter_context(connect(wanted, show_worker_output=False))
        source = str(model_location(saved.name) or saved.name)
        worker_env = WorkerEnv.capture(source, is_users_own(saved.metadata.task))
        make = functools.partial(_answerer, source, use, probabilities, cluster.threads or 1)
        results = map_on_actors(cluster, worker_env, make, itertools.chain([first], chunks))
        with closing(results):
            yield from (answers for answers in results if answers is not None)


def sized_for(capacity: "Capacity", wanted: Cluster, workers: int | None) -> Cluster:
    """Return `wanted` with its GPUs decided and, unless `workers` is given, as many workers as there is room for."""
    gpus = 1 if wanted.gpus == "auto" and capacity.has_gpus else 0
    if wanted.gpus == "auto" and capacity.has_gpus is None:
        logging.getLogger("raytrain").warning(
            "Predicting on CPUs: no node with a GPU is up, and the autoscaler's config cannot be read."
        )
    room = capacity.room_for({"CPU": 1, "GPU": gpus})
    if capacity.growth == "unknown" or math.isinf(room):
        room = max(sum(node.holds({"CPU": 1, "GPU": gpus}) for node in capacity.fixed), _WORKERS_WITHOUT_A_LIMIT)
    return wanted.model_copy(update={"gpus": gpus, "workers": (1, workers or max(int(room), 1))})


def _answerer(
    source: str, use: dict[str, Any], probabilities: bool, threads: int
) -> Callable[[list[Record]], list[Answer]]:
    """Load the model in a worker, and return the function that answers a chunk of records."""
    if source.startswith("/") and not Path(source).is_dir():
        raise InputError(f"A node cannot see {source}. Put the model on a shared disk or in S3, or pass --workers 1.")
    torch.set_num_threads(threads)
    return _answer(SavedModel.find(source, use), probabilities)


def _answer(saved: SavedModel, probabilities: bool) -> Callable[[list[Record]], list[Answer]]:
    return functools.partial(predictions_for, saved.task, saved.module(), probabilities=probabilities)
