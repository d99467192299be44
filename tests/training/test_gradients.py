import itertools

import pytest
import torch

from raytrain.training.gradients import ExactGradients
from raytrain.training.solo import Solo


def total(micro_batches):
    parameter = torch.nn.Parameter(torch.zeros(len(micro_batches[0])))
    gradients = ExactGradients([parameter])
    for values in micro_batches:
        parameter.grad += torch.as_tensor(values)
        gradients.add(torch.tensor(1.0), of=len(micro_batches))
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
