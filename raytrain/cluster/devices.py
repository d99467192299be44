"""The device that Ray has reserved for this process."""

import os
import socket
from typing import TYPE_CHECKING

import ray

from raytrain.config.job import Cluster
from raytrain.errors import TrainingError

if TYPE_CHECKING:
    import torch


def worker_device(cluster: Cluster) -> "torch.device":
    """Return the worker's own GPU among those that it can see, or the CPU if it has asked for none."""
    import torch

    if not cluster.gpus:
        return torch.device("cpu")
    if reason := missing_gpu():
        raise TrainingError(f"{reason} To train on CPUs, set cluster.gpus=0.")
    own = [str(gpu) for gpu in ray.get_gpu_ids()]
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
    index = visible.index(own[0]) if own and own[0] in visible else 0
    return torch.device("cuda", index)


def missing_gpu() -> str | None:
    """Return why PyTorch cannot use the GPU that Ray has given this process, or None if it can."""
    import torch

    if torch.cuda.is_available():
        return None
    if torch.version.cuda is None:
        advice = f"PyTorch {torch.__version__} there is built without CUDA: install a build with it."
    else:
        advice = (
            f"Check that nvidia-smi works there, in the container too, with a driver for CUDA {torch.version.cuda}."
        )
    return f"Ray reserved a GPU on the node {socket.gethostname()}, but PyTorch finds none. {advice}"
