import itertools
from concurrent.futures import Future, ThreadPoolExecutor

import pytest
import torch

from raytrain.distributed.process_group import AbortableProcessGroup
from raytrain.distributed.rendezvous import RendezvousStore
from raytrain.training.engines import gradients as module
from raytrain.training.engines.gradients import ExactGradients, Gradients, buckets_of
from raytrain.training.group import MembershipChanged

NO_SIGNALS = torch.zeros(0, dtype=torch.float64)


def total(micro_batches):
    parameter = torch.nn.Parameter(torch.zeros(len(micro_batches[0])))
    gradients = ExactGradients([parameter])
    gradients.clear(len(micro_batches))
    for values in micro_batches:
        parameter.backward(torch.as_tensor(values).clone())
        gradients.add_loss(torch.tensor(1.0))
    [loss] = gradients.exchange(None, NO_SIGNALS).tolist()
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
    gradients.exchange(None, NO_SIGNALS)
    assert gradients.flat.tolist() == [0, 1, 2] * 2


def test_buckets_cover_everything_once_from_the_end(monkeypatch):
    monkeypatch.setattr(module, "BUCKET_VALUES", 10)
    found = [(list(each.parameters), each.values.start, each.values.stop) for each in buckets_of([30, 2, 6, 6, 1])]
    assert found == [([2, 3, 4], 32, 45), ([1], 30, 32), ([0], 0, 30)]


class Peer:
    """One of two workers, joined by gloo."""

    size = 2

    def __init__(self, meeting, rank):
        self.link, self.started = AbortableProcessGroup("gloo", torch.device("cpu"), meeting.host, lambda: None), 0
        self.link.connect(meeting.address, 1, rank, 2)
        self.all_reduce, self.wait_for, self.values_sent = self.link.all_reduce, self.link.wait_for, 0

    def all_reduce_async(self, tensor, wire=None):
        self.started, self.values_sent = self.started + 1, self.values_sent + tensor.numel()
        return self.link.all_reduce_async(tensor, wire)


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
    meeting, (*models, plain) = RendezvousStore("127.0.0.1"), stacks(3)

    def work(rank):
        peer, gradients = Peer(meeting, rank), kind(list(models[rank].parameters()), wire)
        gradients.clear(2)
        gradients.send_when_ready(peer)
        (loss := loss_of(rank, models[rank])).backward()
        early = peer.started
        gradients.add_loss(loss.detach())
        tail = gradients.exchange(peer, torch.tensor([1001.0 + rank]).double()).tolist()
        peer.link.close()
        return early, tail, gradients.flat

    with ThreadPoolExecutor(2) as pool:
        early, tails, flats = zip(*pool.map(work, range(2)), strict=True)
    (loss := loss_of(0, plain) + loss_of(1, plain)).backward()
    expected = torch.cat([each.grad.to_dense().flatten() for each in plain.parameters()])
    assert early == (4, 2) and tails[0] == tails[1] == pytest.approx([loss.item(), 2003]) and flats[0].equal(flats[1])
    assert (flats[0] - expected).norm() < tolerance * expected.norm()
    assert flats[0].equal(flats[0].bfloat16().float()) == bool(wire)


@pytest.mark.parametrize("kind", [Gradients, ExactGradients])
@pytest.mark.parametrize("ranks_that_compute", [(0, 1), (1,), ()])
def test_of_an_embedding_only_the_rows_that_were_used_are_exchanged(kind, ranks_that_compute, monkeypatch):
    monkeypatch.setattr(module, "BUCKET_VALUES", 20)
    meeting = RendezvousStore("127.0.0.1")

    def work(rank, model, tables):
        peer, gradients = Peer(meeting, rank), kind(list(model.parameters()), tables=tables)
        gradients.clear(2)
        if rank in ranks_that_compute:
            gradients.send_when_ready(peer)
            loss_of(rank, model).backward()
        gradients.exchange(peer, NO_SIGNALS)
        peer.link.close()
        return peer.values_sent, gradients.flat.tolist()

    with ThreadPoolExecutor(2) as pool:
        whole = list(pool.map(work, range(2), stacks(2), [(), ()]))
        meeting = RendezvousStore("127.0.0.1")
        sparse = list(pool.map(work, range(2), stacks(2), [[0], [0]]))
    unused = 9 - len({*ranks_that_compute, 2} if ranks_that_compute else ())
    assert sparse == [(sent - 4 * unused, flat) for sent, flat in whole]


@pytest.mark.parametrize("kind", [Gradients, ExactGradients])
@pytest.mark.parametrize("frozen", [True, False], ids=["frozen peer", "dead peer"])
def test_after_a_broken_exchange_the_buffer_is_replaced_only_if_gloo_may_still_write_to_it(kind, frozen):
    held = []

    class Gone:
        size = 2

        def all_reduce_async(self, tensor, wire=None):
            held.append(tensor)
            call = Future()
            if not frozen:
                call.set_exception(RuntimeError("connection closed by peer"))
            return call

        def wait_for(self, sums):
            raise MembershipChanged

    parameter = torch.nn.Parameter(torch.zeros(3))
    gradients = kind([parameter])
    with pytest.raises(MembershipChanged):
        gradients.exchange(Gone(), NO_SIGNALS)
    gradients.clear(1)
    parameter.backward(torch.ones(3))
    assert held[0].any() != frozen, "the old buffer is used again exactly if that is safe"
    for tensor in held if frozen else ():
        tensor.fill_(9)
    assert gradients.exchange(None, NO_SIGNALS).tolist() == [0] and gradients.flat.tolist() == [1, 1, 1]


def test_the_norm_is_taken_in_pieces_that_a_card_accepts(monkeypatch):
    dot = torch.Tensor.dot
    monkeypatch.setattr(module, "_DOT_VALUES", 16)
    monkeypatch.setattr(torch.Tensor, "dot", lambda a, b: dot(a, b) if len(a) <= 16 else pytest.fail("too long"))
    parameter, values = torch.nn.Parameter(torch.zeros(100)), torch.arange(100.0)
    gradients = Gradients([parameter])
    parameter.backward(values)
    assert gradients.norm().item() == pytest.approx(values.norm().item())
