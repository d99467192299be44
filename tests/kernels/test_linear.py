"""The linear layers and the classifier's last layer, against what torch and transformers compute."""

import copy
from contextlib import nullcontext

import pytest
import torch
import transformers
from transformers.activations import NewGELUActivation
from transformers.pytorch_utils import Conv1D

from raytrain.kernels import onednn
from raytrain.kernels.attention import use_fast_attention
from raytrain.kernels.dropout import use_fast_dropout
from raytrain.kernels.first_token import skip_unread_tokens
from raytrain.kernels.linear import adding_in_place, fuse_activations, use_fast_linear
from tests.kernels.test_kernels import batch_for, config_of


def gradients(model):
    return {name: parameter.grad for name, parameter in model.named_parameters()}


@pytest.mark.parametrize("by_onednn", [False, hasattr(torch.ops.mkldnn, "_linear_pointwise")])
@pytest.mark.parametrize("rows", [(3, 70), (1, 0), (211,), (2, 2)])
def test_the_outputs_and_the_summed_gradients_of_torchs_own_layers(rows, by_onednn, monkeypatch):
    monkeypatch.setattr(onednn, "is_faster_here", lambda: by_onednn)
    torch.manual_seed(0)
    layers = torch.nn.Linear(300, 350), Conv1D(400, 350), NewGELUActivation(), torch.nn.Linear(400, 301, bias=False)
    plain = torch.nn.Sequential(*layers, torch.nn.ReLU(inplace=True))
    fast, inputs = copy.deepcopy(plain), torch.randn(*rows, 600)
    use_fast_linear(fast)
    fuse_activations(fast)
    found = []
    for model in (plain, fast):
        model[0].weight.register_hook(lambda gradient: gradient * 2)
        leaf = inputs.clone().requires_grad_()
        for block in (adding_in_place, adding_in_place, nullcontext):
            output = model(leaf[..., ::2])
            with block():
                output.transpose(0, -1).square().sum().backward()
        found.append([output, leaf.grad, gradients(model)])
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("lengths", [(9, 5, 2), (9, 9)])
@pytest.mark.parametrize("kind", ["bert", "electra", "roberta", "xlm-roberta"])
def test_a_classifier_that_skips_unread_tokens_has_the_same_gradient_and_dropout(kind, lengths):
    config = config_of(kind)
    config.hidden_dropout_prob = 0.3
    plain = transformers.AutoModelForSequenceClassification.from_config(config).train()
    fast = copy.deepcopy(plain)
    inputs = batch_for(plain, lengths)[0]
    found, rows = [], []
    for model in (plain, fast):
        use_fast_dropout(model)
        use_fast_attention(model)
    skip_unread_tokens(fast)
    fast.base_model.encoder.layer[-1].intermediate.dense.register_forward_pre_hook(
        lambda _, args: rows.append(len(args[0]))
    )
    for model in (plain, fast):
        torch.manual_seed(0)
        logits = model(**inputs).logits
        logits.square().sum().backward()
        seen = [model.base_model(**inputs).last_hidden_state]
        with model.base_model.register_forward_hook(lambda _, args, output, seen=seen: seen.append(output[0])):
            model(**inputs)
        seen.append(model(**inputs, output_hidden_states=True).hidden_states[-1])
        found.append([logits, gradients(model), seen])
    torch.testing.assert_close(*found)
    assert rows[0] == len(lengths)
