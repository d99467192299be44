"""The switch, and what each kernel does when transformers or torch is not as it expects."""

import pytest
import torch
import transformers
from transformers.pytorch_utils import Conv1D

from raytrain.errors import InputError, TrainingError
from raytrain.kernels import attention, compat, cross_entropy, linear, masks, onednn
from raytrain.kernels.dropout import use_fast_dropout
from raytrain.kernels.packing import ENCODERS
from raytrain.kernels.switch import VARIABLE, kernels_are_on
from raytrain.tasks.core.token_logits import logits_at
from tests.kernels.test_kernels import NO_DROPOUT, batch_for, config_of, model_of, plain
from tests.rigs.project import changed, losses, run

INSTALLERS = (use_fast_dropout, linear.use_fast_linear, linear.fuse_activations, attention.use_fast_attention)
needs_onednn = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")


@pytest.fixture(autouse=True)
def _nothing_remembered(monkeypatch):
    monkeypatch.delenv(VARIABLE, raising=False)
    compat.warn_of_fallback.cache_clear()
    onednn._operator_works.cache_clear()
    yield
    onednn._operator_works.cache_clear()


def attentions(model):
    return {compat.attention_of(part) for part in compat.submodels(model)}


def is_untouched(model):
    return attentions(model) == {"sdpa"} and not any(
        type(each).__module__.startswith("raytrain") or each._forward_pre_hooks for each in model.modules()
    )


def chunked_loss(model):
    inputs, positions, labels = batch_for(model, (9, 5))
    return cross_entropy.summed_loss(model, lambda: logits_at(model, inputs, positions), labels)


@pytest.mark.parametrize(
    ("task", "dropouts"),
    [
        ("mlm", ("hidden_dropout_prob", "attention_probs_dropout_prob")),
        ("clm", ("attn_pdrop", "embd_pdrop", "resid_pdrop")),
    ],
)
def test_a_run_has_the_same_losses_with_the_kernels_on_and_off(project, monkeypatch, task, dropouts):
    called = set()

    def spy(owner, name):
        function = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args, **kwargs: called.add(name) or function(*args, **kwargs))

    spy(attention, "_attention_weights")
    spy(cross_entropy, "_loss_in_place_of_logits")
    monkeypatch.setattr(onednn, "_MIN_MULTIPLICATIONS", 1)
    monkeypatch.setattr(linear, "_MIN_WEIGHTS", 1)
    job = project.job(task, [16], config=dict.fromkeys(dropouts, NO_DROPOUT), train__steps=4)
    monkeypatch.setenv(VARIABLE, "off")
    run(off := changed(job, name="off"))
    assert not called
    monkeypatch.setenv(VARIABLE, "on")
    run(job)
    assert len(called) == 2
    assert losses(job) == pytest.approx(losses(off), rel=1e-4)


@pytest.mark.parametrize("kind", ["bert", "gpt2"])
def test_with_the_kernels_off_a_model_is_left_alone(kind, monkeypatch):
    monkeypatch.setenv(VARIABLE, "OFF")
    model = model_of(kind)
    for install in (*INSTALLERS, masks.make_masks_without_waiting):
        install(model)
    assert is_untouched(model)


def test_the_switch_refuses_any_other_word(monkeypatch):
    monkeypatch.setenv(VARIABLE, "0")
    with pytest.raises(InputError, match=r"RAYTRAIN_KERNELS is '0'\. Set it to on or off"):
        kernels_are_on()


@pytest.mark.parametrize("kind", [*masks.MODEL_TYPES, "encoder-decoder"])
def test_no_kernel_falls_back_under_the_installed_transformers(kind, caplog):
    on_a_cpu, on_a_card = model_of(kind), model_of(kind)
    attention.use_fast_attention(on_a_cpu)
    masks.make_masks_without_waiting(on_a_card)
    for model, name, types in ((on_a_cpu, "raytrain", attention), (on_a_card, "raytrain_sdpa", masks)):
        for part in compat.submodels(model):
            assert compat.attention_of(part) == (name if part.config.model_type in types.MODEL_TYPES else "sdpa")
    assert "is not used" not in caplog.text


@needs_onednn
def test_the_layers_are_swapped_under_the_installed_transformers():
    model = model_of("gpt2")
    for install in INSTALLERS:
        install(model)
    assert not {type(each) for each in model.modules()} & {torch.nn.Linear, torch.nn.Dropout, Conv1D}


def test_a_submodel_of_another_type_or_attention_keeps_its_own():
    model = model_of("bert")
    model.own_head = torch.nn.ModuleList(
        [model_of("llama"), transformers.AutoModel.from_config(config_of("bert"), attn_implementation="eager")]
    )
    attention.use_fast_attention(model)
    assert [attentions(each) for each in (model.bert, *model.own_head)] == [{"raytrain"}, {"sdpa"}, {"eager"}]


@pytest.mark.parametrize(
    ("interface", "install"),
    [
        (transformers.AttentionInterface, attention.use_fast_attention),
        (transformers.AttentionMaskInterface, masks.make_masks_without_waiting),
    ],
)
def test_attention_falls_back_if_transformers_own_takes_other_arguments(interface, install, monkeypatch, caplog):
    model = model_of("bert")
    monkeypatch.setitem(interface._global_mapping, "sdpa", lambda module, novelty: None)
    install(model)
    assert is_untouched(model) and "takes other arguments" in caplog.text


def test_nothing_is_packed_if_transformers_declines_to_change_the_attention(monkeypatch):
    model = model_of("bert")
    monkeypatch.setattr(transformers.PreTrainedModel, "set_attn_implementation", lambda *_: None)
    attention.use_fast_attention(model)
    assert is_untouched(model)


def test_packing_falls_back_if_the_layers_have_another_name(monkeypatch, caplog):
    model, twin = model_of("bert"), model_of("bert")
    monkeypatch.setitem(ENCODERS, "bert", "former_name")
    attention.use_fast_attention(twin)
    batch = batch_for(model, (9, 2))
    torch.testing.assert_close(plain(twin, *batch), plain(model, *batch), rtol=1e-3, atol=1e-5)
    assert "packing is not used" in caplog.text


@pytest.mark.parametrize("lengths", [(9, 2), (9, 0)], ids=["shapes clash", "shapes happen to fit"])
def test_packing_that_does_not_reach_attention_is_an_error(lengths):
    model = model_of("bert")
    attention.use_fast_attention(model)
    for layer in model.bert.encoder.layer:
        layer.register_forward_pre_hook(lambda _, args, kwargs: (args, kwargs | {"packing": None}), with_kwargs=True)
    inputs = batch_for(model, lengths)[0]
    if lengths == (9, 0):  # with no mask, nothing else would notice
        model.bert.encoder.register_forward_pre_hook(
            lambda _, args, kwargs: (args, kwargs | {"attention_mask": None}), with_kwargs=True
        )
    with pytest.raises(TrainingError, match="RAYTRAIN_KERNELS=off"):
        model(**inputs)


@pytest.mark.parametrize("change", [lambda logits: logits / 2, lambda logits: logits.mul_(2)], ids=["anew", "in place"])
def test_a_model_that_changes_its_logits_is_an_error_and_not_a_wrong_loss(change, monkeypatch):
    model = model_of("gpt2")
    model.register_forward_hook(lambda _, args, output: setattr(output, "logits", change(output.logits)))
    with pytest.raises(TrainingError, match=r"logits are not those of its output layer.*RAYTRAIN_KERNELS=off"):
        chunked_loss(model)
    assert "forward" not in vars(model.lm_head)
    monkeypatch.setenv(VARIABLE, "off")
    torch.testing.assert_close(chunked_loss(model), plain(model, *batch_for(model, (9, 5)))[0])


def test_an_output_layer_that_is_given_other_rows_is_an_error():
    model = model_of("gpt2")
    inputs, _, labels = batch_for(model, (9, 5))
    with pytest.raises(TrainingError, match="one row for each label"):
        cross_entropy.summed_loss(model, lambda: model(**inputs).logits, labels)


def test_an_output_layer_with_a_forward_of_its_own_gets_the_plain_loss():
    model = model_of("gpt2")
    model.lm_head.forward = own = lambda states: torch.nn.functional.linear(states, model.lm_head.weight).tanh()
    torch.testing.assert_close(chunked_loss(model), plain(model, *batch_for(model, (9, 5)))[0])
    assert model.lm_head.forward is own


@pytest.mark.parametrize("operator", [lambda *_: torch.ops.mkldnn.no_such_operator, lambda inputs, *_: inputs])
def test_onednn_falls_back_if_its_operator_is_missing_or_wrong(operator, monkeypatch, caplog):
    monkeypatch.setattr(onednn, "_onednn_linear", operator)
    monkeypatch.setattr(onednn, "_MIN_MULTIPLICATIONS", 0)
    monkeypatch.setattr(onednn, "is_faster_here", lambda: True)
    assert onednn.linear(torch.ones(1, 2), torch.ones(3, 2)).tolist() == [[2, 2, 2]]
    assert "operator is missing or has changed" in caplog.text


@needs_onednn
def test_a_conv1d_that_computes_something_else_is_left_alone(monkeypatch, caplog):
    monkeypatch.setattr(Conv1D, "forward", lambda self, x: x @ self.weight)
    linear.use_fast_linear(model := model_of("gpt2"))
    assert type(model.transformer.h[0].attn.c_attn) is Conv1D and "Conv1D has changed" in caplog.text


def test_t5_is_not_packed_if_its_bias_is_made_in_another_way(monkeypatch, caplog):
    model = model_of("t5")
    monkeypatch.delattr(type(model.encoder.block[0].layer[0].SelfAttention), "compute_bias")
    attention.use_fast_attention(model)
    assert not model.encoder._forward_pre_hooks and "packing is not used" in caplog.text
