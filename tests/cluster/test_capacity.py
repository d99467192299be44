"""What is decided from an autoscaler's config and the nodes that are up. `test_autoscaler.py` has the real thing."""

import math

import pytest
import torch

from raytrain import InputError, TrainingError
from raytrain.cluster.capacity import capacity_of, cluster_capacity
from raytrain.cluster.compat import core as ray_compat
from raytrain.cluster.compat.core import HEAD, LiveNode
from raytrain.cluster.connection import fitted_to_cluster
from raytrain.cluster.dashboard import Titles
from raytrain.cluster.devices import worker_device
from raytrain.commands.predict import sized_for
from raytrain.config.job import Cluster
from raytrain.runs.events import Evaluated, GroupChanged, StepMetrics
from raytrain.sweep.tune.resources import ResourceBudget
from tests.rigs.card import simulated_card

HEAD_NODE = LiveNode({HEAD: 1}, "head")
CPU, GPU = {"CPU": 4}, {"CPU": 4, "GPU": 1}


def config(most=None, **types):
    """Each type is its resources and its most nodes."""
    listed = {name: {"resources": resources, "max_workers": nodes} for name, (resources, nodes) in types.items()}
    tree = {"head_node_type": "head", "available_node_types": {"head": {"resources": {"CPU": 0}}} | listed}
    return tree | ({} if most is None else {"max_workers": most})


def fitted(given, nodes=(), **keys):
    return fitted_to_cluster(Cluster(**keys), False, capacity_of(given, [HEAD_NODE, *nodes]))


@pytest.mark.parametrize(
    ("given", "nodes", "gpus"),
    [
        (config(gpu=(GPU, 2)), [], 1),
        (config(cpu=(CPU, 2), gpu=(GPU, 2)), [LiveNode(CPU, "cpu")], 1),
        (config(cpu=(CPU, 2), gpu=(GPU, 0)), [], 0),
        (config(undeclared=(CPU, 2)), [LiveNode(GPU, "undeclared")], 1),
        (config(cpu=(CPU, 2)), [LiveNode(GPU)], 1),
        ({}, [LiveNode(CPU)], 0),
        (None, [LiveNode(GPU)], 1),
    ],
)
def test_auto_asks_for_gpus_if_the_cluster_has_or_can_start_any(given, nodes, gpus):
    assert fitted(given, nodes).gpus == gpus


@pytest.mark.parametrize("given", [None, config(silent=({}, 2))])
def test_where_the_limits_are_unknown_nothing_is_guessed_or_refused(given):
    with pytest.raises(InputError, match=r"Set cluster\.gpus=1 to ask for GPUs"):
        fitted(given, [LiveNode(CPU)])
    assert fitted(given, [LiveNode(CPU)], gpus=1, workers=50).workers == (50, 50)


def test_with_no_autoscaler_auto_waits_for_the_first_node(monkeypatch, caplog):
    seen = iter([[HEAD_NODE], [HEAD_NODE], [HEAD_NODE, LiveNode(GPU)]])
    monkeypatch.setattr(ray_compat, "autoscaler_config", dict)
    monkeypatch.setattr(ray_compat, "live_nodes", lambda: next(seen))
    monkeypatch.setattr("raytrain.cluster.capacity._POLL_SECONDS", 0)
    assert cluster_capacity(await_a_worker=True).has_gpus and "Waiting for one" in caplog.text


@pytest.mark.parametrize(
    ("given", "keys", "said"),
    [
        (config(gpu=(GPU, 2)), {"workers": 50}, "needs 50 CPUs, and the cluster can grow to only 8"),
        (config(gpu=(GPU, 2)), {"workers": 3}, "needs 3 GPUs, and the cluster can grow to only 2"),
        (config(2, small=(GPU, 8), large=({"CPU": 8, "GPU": 2}, 1)), {"workers": 4}, "4 GPUs, .* only 3"),
        (config(cpu=(CPU, 2)), {"gpus": 1}, "1 GPUs, .* only 0"),
        (config(gpu=(GPU, 2)), {"workers": 2, "replica": 2}, "2 CPUs and 2 GPUs on one node"),
        (config(cpu=(CPU, 3)), {"workers": 4, "cpus": 3}, "4 workers, .* only 3"),
    ],
)
def test_workers_that_the_cluster_can_never_hold_are_refused(given, keys, said):
    with pytest.raises(InputError, match=said):
        fitted(given, **keys)


@pytest.mark.parametrize("keys", [{"workers": 2}, {"workers": (1, 50)}, {"workers": 6, "gpus": 0.33}])
def test_workers_that_it_can_grow_to_hold_are_not(keys):
    assert fitted(config(gpu=(GPU, 2)), **keys).gpus


def test_a_node_that_is_up_is_not_counted_twice():
    assert capacity_of(config(gpu=(GPU, 2)), [HEAD_NODE, LiveNode(GPU, "gpu")]).total("GPU") == 2
    assert capacity_of(config(gpu=(GPU, math.inf)), [HEAD_NODE]).total("GPU") == math.inf


def trials_at_once(room, job):
    return next(count for count in range(99) if not room.takes(job, [job] * count))


def test_a_sweep_fills_the_cluster_that_it_can_have(project, monkeypatch):
    job, nodes = project.job(), [HEAD_NODE]
    monkeypatch.setattr(ray_compat, "live_nodes", lambda: nodes)
    limited = ResourceBudget(math.inf, capacity_of(config(gpu=(GPU, 3)), nodes))
    limited.refuse_the_impossible(job)
    assert trials_at_once(limited, job) == 3

    nodes += [LiveNode(GPU)] * 2
    unknown, fixed = (ResourceBudget(math.inf, capacity_of(given, nodes)) for given in (None, {}))
    assert (trials_at_once(unknown, job), trials_at_once(fixed, job)) == (3, 2)
    assert trials_at_once(ResourceBudget(5, unknown.capacity), job) == 5
    unknown.refuse_the_impossible(project.job(cluster__workers=50))
    with pytest.raises(InputError, match="A trial needs 3 GPUs, and the cluster has only 2"):
        fixed.refuse_the_impossible(project.job(cluster__workers=3))

    del nodes[1:]
    assert [room.fit(job).gpus for room in (unknown, fixed)] == [1, 1], "losing the nodes does not move it to CPUs"


def test_predict_takes_as_many_workers_as_the_cluster_can_have(caplog):
    def sized(given, gpus="auto", workers=None):
        cluster = sized_for(capacity_of(given, [HEAD_NODE]), Cluster(gpus=gpus), workers)
        return cluster.workers[1], cluster.gpus

    growing = config(gpu=(GPU, 3))
    assert [sized(growing), sized(growing, gpus=0), sized(growing, workers=2)] == [(3, 1), (12, 0), (2, 1)]
    assert not caplog.text
    assert sized(None) == (8, 0) and "Predicting on CPUs" in caplog.text


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
def test_a_worker_takes_its_own_card_and_never_the_cpu_instead(monkeypatch):
    assert worker_device(Cluster(gpus=0)).type == "cpu"
    with pytest.raises(TrainingError, match=r"reserved a GPU on the node .* finds none.*cluster\.gpus=0"):
        worker_device(Cluster(gpus=1))
    monkeypatch.setattr("ray.get_gpu_ids", lambda: [5])
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,5")
    with simulated_card():
        assert worker_device(Cluster(gpus=1)) == torch.device("cuda:1")


def test_the_dashboard_shows_each_evaluation_and_a_step_now_and_then():
    titles, step = Titles("demo"), StepMetrics(step=7, loss=0.25, workers=2)
    scored = Evaluated(step=8, metrics={"f1": 0.5, "loss": None})
    lines = [GroupChanged(), step, step, scored]
    assert titles.of(lines, 0) == ["demo: step 7, loss 0.25, workers 2", "demo: step 8, dev f1 0.5"]
    assert [len(titles.of([step], now)) for now in (10, 40)] == [0, 1]
