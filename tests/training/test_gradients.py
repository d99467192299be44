import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from raytrain.cluster.link import Link
from raytrain.cluster.meeting import MeetingPoint
from raytrain.training import gradients as module
from raytrain.training.gradients import ExactGradients, Gradients, buckets_of
from raytrain.training.group import Regroup
from raytrain.training.solo import Solo


def total(micro_batches):
    parameter = torch.nn.Parameter(torch.zeros(len(micro_batches[0])))
    gradients = ExactGradients([parameter])
    gradients.clear(len(micro_batches))
    for values in micro_batches:
        parameter.backward(torch.as_tensor(values).clone())
        gradients.add_loss(torch.tensor(1.0))
    [loss] = gradients.exchange(Solo(None), []).tolist()
    return gradients.flat.tolist(), loss


def test_exact_sums_have_no_order():
    parts = list(torch.randn(4, 100, generator=torch.Generator().manual_seed(0)) * torch.logspace(-6, 3, 100))
    orders = list(itertools.permutations(parts))
    assert len({tuple(sum(order).tolist()) for order in orders}) > 1
    assert len({tuple(total(order)[0]) for order in orders}) == 1
    assert total(parts)[0] == pytest.approx(torch.stack(parts).double().sum(0).tolist(), rel=1e-6, abs=1e-10)


@pytest.mark.parametrize("value", [float("nan"), float("inf"), -1e30, 6e7])
def test_two_values_beyond_the_fixed_point_do_not_cancel(value):
    assert torch.tensor(total([[value], [value]])[1]).isnan()


def test_two_parameters_that_are_handed_one_gradient_are_each_rounded_once():
    first, second = (torch.nn.Parameter(torch.zeros(3)) for _ in range(2))
    gradients = ExactGradients([first, second])
    gradients.clear(1)
    ((first + second) * torch.arange(3)).sum().backward()
    gradients.exchange(Solo(None), [])
    assert gradients.flat.tolist() == [0, 1, 2] * 2


def test_buckets_cover_everything_once_from_the_end(monkeypatch):
    monkeypatch.setattr(module, "BUCKET_VALUES", 10)
    found = [(list(each.parameters), each.values.start, each.values.stop) for each in buckets_of([30, 2, 6, 6, 1])]
    assert found == [([2, 3, 4], 32, 45), ([1], 30, 32), ([0], 0, 30)]


class Peer:
    """One of two workers, joined by gloo."""

    size = 2

    def __init__(self, meeting, rank):
        self.link, self.started = Link("gloo", torch.device("cpu"), meeting.host, lambda: None), 0
        self.link.connect(meeting.address, 1, rank, 2)
        self.wait_for = self.link.wait_for

    def start_sum(self, tensor, wire=None):
        self.started += 1
        return self.link.start_sum(tensor, wire)


def loss_of(rank, layers):
    """Only rank 0 reaches the second layer."""
    states = layers[0](torch.tensor([rank, 2, 2]))
    for layer in layers[1 + rank :]:
        states = layer(states)
    return states.square().sum()


def stacks(count):
    made = []
    for _ in range(count):
        torch.manual_seed(0)
        made.append(torch.nn.Sequential(torch.nn.Embedding(9, 4, sparse=True), *(torch.nn.Linear(4, 4) for _ in "abc")))
    return made


@pytest.mark.parametrize(
    ("kind", "wire", "tolerance"),
    [(Gradients, None, 1e-6), (Gradients, torch.bfloat16, 1e-2), (ExactGradients, None, 1e-6)],
)
def test_buckets_leave_during_the_backward_pass_and_both_workers_get_the_sum(kind, wire, tolerance, monkeypatch):
    monkeypatch.setattr(module, "BUCKET_VALUES", 20)
    meeting, (*models, plain) = MeetingPoint("127.0.0.1"), stacks(3)

    def work(rank):
        peer, gradients = Peer(meeting, rank), kind(list(models[rank].parameters()), wire)
        gradients.clear(2)
        gradients.send_when_ready(peer)
        (loss := loss_of(rank, models[rank])).backward()
        early = peer.started
        gradients.add_loss(loss.detach())
        tail = gradients.exchange(peer, [1001 + rank]).tolist()
        peer.link.close()
        return early, tail, gradients.flat

    with ThreadPoolExecutor(2) as pool:
        early, tails, flats = zip(*pool.map(work, range(2)), strict=True)
    (loss := loss_of(0, plain) + loss_of(1, plain)).backward()
    expected = torch.cat([each.grad.to_dense().flatten() for each in plain.parameters()])
    assert early == (4, 2) and tails[0] == tails[1] == pytest.approx([loss.item(), 2003]) and flats[0].equal(flats[1])
    assert (flats[0] - expected).norm() < tolerance * expected.norm()
    assert flats[0].equal(flats[0].bfloat16().float()) == bool(wire)


def test_an_exchange_that_was_given_up_cannot_write_into_the_next_step():
    held = []

    class Gone:
        size = 2

        def start_sum(self, tensor, wire=None):
            held.append(tensor)

        def wait_for(self, sums):
            raise Regroup

    parameter = torch.nn.Parameter(torch.zeros(3))
    gradients = Gradients([parameter])
    with pytest.raises(Regroup):
        gradients.exchange(Gone(), [])
    gradients.clear(1)
    parameter.backward(torch.ones(3))
    for tensor in held:
        tensor.fill_(9)
    assert gradients.exchange(Solo(None), []).tolist() == [0] and gradients.flat.tolist() == [1, 1, 1]
