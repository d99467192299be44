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
    """The worker's own card among those that it can see, or the CPU if it has asked for none."""
    import torch

    if not cluster.gpus:
        return torch.device("cpu")
    if reason := missing_gpu():
        raise TrainingError(f"{reason} To train on CPUs, set cluster.gpus=0.")
    own, visible = [str(card) for card in ray.get_gpu_ids()], os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
    return torch.device("cuda", visible.index(own[0]) if own and own[0] in visible else 0)


def missing_gpu() -> str | None:
    """For a process that Ray has given a GPU, why PyTorch cannot use it, if it cannot."""
    import torch

    if torch.cuda.is_available():
        return None
    if torch.version.cuda is None:
        cure = f"PyTorch {torch.__version__} there is built without CUDA: install a build with it."
    else:
        cure = f"Check that nvidia-smi works there, in the container too, with a driver for CUDA {torch.version.cuda}."
    return f"Ray reserved a GPU on the node {socket.gethostname()}, but PyTorch finds none. {cure}"
