import copy

import pytest
import torch
from transformers.pytorch_utils import Conv1D

from raytrain.kernels.onednn import route_through_onednn


@pytest.mark.skipif(not hasattr(torch.ops.mkldnn, "_linear_pointwise"), reason="this torch has no oneDNN")
@pytest.mark.parametrize("rows", [(3, 70), (1, 0), (211,), (2, 2)])
def test_the_outputs_and_gradients_of_torchs_own_layers(rows):
    torch.manual_seed(0)
    plain = torch.nn.Sequential(torch.nn.Linear(300, 350), Conv1D(400, 350), torch.nn.Linear(400, 301, bias=False))
    routed, inputs = copy.deepcopy(plain), torch.randn(*rows, 600)
    route_through_onednn(routed)
    found = []
    for model in (plain, routed):
        leaf = inputs.clone().requires_grad_()
        output = model(leaf[..., ::2])
        output.transpose(0, -1).square().sum().backward()
        found.append([output, leaf.grad, {name: parameter.grad for name, parameter in model.named_parameters()}])
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-3)
