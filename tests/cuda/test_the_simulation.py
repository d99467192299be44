"""The simulated card catches what it is meant to catch."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist

from tests.rigs.card import DEVICE, simulated_card

pytestmark = pytest.mark.usefixtures("no_real_card")


def test_devices_do_not_mix_and_waits_are_counted():
    with simulated_card() as card:
        there = torch.ones(3).to(DEVICE, non_blocking=True) * 2
        assert there.is_cuda and there[1:].device == DEVICE and not card.waits
        with pytest.raises(RuntimeError, match="same device"):
            there + torch.ones(3)
        with pytest.raises(TypeError, match="numpy"):
            there.numpy()
        assert (there.sum().item(), there.cpu().numpy().tolist(), len(there[there > 0])) == (6, [2, 2, 2], 3)
        assert card.waits.total() == 3 and all(place.startswith("cuda/test_the_simulation") for place in card.waits)
    assert not there.is_cuda and not torch.cuda.is_available()


def test_a_gradient_is_on_the_card_in_its_hook():
    seen = []
    with simulated_card():
        layer = torch.nn.Linear(2, 2).to(DEVICE)
        layer.weight.register_post_accumulate_grad_hook(lambda weight: seen.append(weight.grad.is_cuda))
        layer(torch.ones(2, device=DEVICE)).sum().backward()
    assert seen == [True]


def test_collectives_hold_up_their_stream_until_they_end_or_are_aborted():
    store = dist.HashStore()

    def member(rank):
        group, values = dist.ProcessGroupNCCL(store, rank, 2), torch.full([2], rank + 1.0, device=DEVICE)
        group.allreduce([values], dist.AllreduceOptions()).wait()
        return group, values.tolist()

    with simulated_card(), ThreadPoolExecutor(2) as pool:
        (first, sums), _ = pool.map(member, range(2))
        assert sums == [3, 3]
        alone = torch.ones(2, device=DEVICE)
        with torch.cuda.stream(side := torch.cuda.Stream()):
            work = first.broadcast(alone, 1)
            work.wait()
        assert not (work.is_completed() or side.query()) and alone.tolist() == [1, 1]
        first.abort()
        assert work.wait() and side.query()
        with pytest.raises(dist.DistBackendError, match="aborted"):
            first.allreduce(alone)
