"""Each against the same model as transformers and torch run it."""

import copy
from unittest import mock

import pytest
import torch
import transformers
from torch.nn.functional import cross_entropy

from raytrain.kernels import attention, masks
from raytrain.kernels import cross_entropy as chunked
from raytrain.kernels.dropout import dropout
from raytrain.kernels.packing import ENCODERS
from raytrain.models.hf import make_config
from raytrain.tasks.core.batch import Batch
from raytrain.tasks.core.token_logits import logits_at
from tests.rigs.card import DEVICE, simulated_card

SIZE = {"vocab_size": 50, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "pad_token_id": 0}
OWN = {
    "t5": {"d_kv": 8, "d_ff": 32, "num_decoder_layers": 1},
    "bart": {"decoder_layers": 1, "decoder_attention_heads": 2, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32},
    "distilbert": {"hidden_dim": 32},
    "elmo": {"intermediate_size": 32, "filters": [4, 4], "spellings": [str(number) for number in range(50)]},
    "gpt2": {"bos_token_id": 1, "eos_token_id": 1},
}
NO_DROPOUT = 1e-9
"""Enough to take the path that drops, and too little to drop anything."""


def model_of(kind):
    if kind == "encoder-decoder":
        config = transformers.EncoderDecoderConfig.from_encoder_decoder_configs(config_of("bert"), config_of("bert"))
    else:
        config = config_of(kind)
    head = "MaskedLM" if kind in (*ENCODERS, "modernbert") else "Seq2SeqLM" if config.is_encoder_decoder else "CausalLM"
    head = "PreTraining" if kind == "elmo" else head
    torch.manual_seed(0)
    model = getattr(transformers, f"AutoModelFor{head}").from_config(config).train()
    for parameter in model.parameters():  # large enough for attention to be far from even
        torch.nn.init.normal_(parameter, std=0.3)
    return model


def config_of(kind):
    grouped = {"num_key_value_heads": 1} if kind in ("llama", "mistral", "qwen2", "qwen3") else {}
    config = make_config(kind, **SIZE, **OWN.get(kind, {"intermediate_size": 32}), **grouped)
    config.update({key: NO_DROPOUT for key in config.to_dict() if "drop" in key and "layerdrop" not in key})
    return config


def batch_for(model, lengths):
    mask = (torch.arange(9) < torch.tensor(lengths)[:, None]).long()
    ids = torch.randint(3, 50, mask.shape, generator=torch.Generator().manual_seed(0)) * mask
    inputs = {"input_ids": ids, "attention_mask": mask}
    positions = mask.flatten().nonzero()[:, 0]
    read = {"decoder_input_ids": ids.roll(1, 0)} if model.config.is_encoder_decoder else {}
    return inputs | read, positions, ids.flatten()[positions].roll(1)


def outcome(model, loss):
    (loss / 7).backward()
    return loss, {name: each.grad for name, each in model.named_parameters() if each.grad is not None}


def plain(model, inputs, positions, labels):
    logits = model(**inputs, use_cache=False).logits.flatten(0, 1)[positions].float()
    return outcome(model, cross_entropy(logits, labels, reduction="sum"))


@pytest.mark.parametrize("lengths", [(9, 5, 2), (9, 9)])
@pytest.mark.parametrize("kind", [*attention.MODEL_TYPES, "encoder-decoder"])
def test_attention_and_packing_change_no_loss_or_gradient(kind, lengths):
    model, fast, rows = model_of(kind), model_of(kind), []
    attention.use_fast_attention(fast)
    first = next(
        part for name, part in fast.named_modules() if name.endswith(("query", "q_lin", ".q", "q_proj", "c_attn"))
    )
    first.register_forward_pre_hook(lambda _, inputs: rows.append(inputs[0].shape[:2].numel()))
    batch = batch_for(model, lengths)
    torch.testing.assert_close(plain(fast, *batch), plain(model, *batch), rtol=1e-3, atol=1e-5)
    assert rows[0] == (9 * len(lengths) if kind in ("bart", "gpt2") else sum(lengths))
    assert "raytrain" not in fast.config.to_json_string()


@pytest.mark.parametrize("lengths", [(9, 5, 2), (9, 9)])
@pytest.mark.parametrize("kind", [*masks.MODEL_TYPES, "encoder-decoder"])
def test_masks_made_without_waiting_change_no_loss_or_gradient(kind, lengths):
    model, twin = model_of(kind), model_of(kind)
    inputs, *answers = batch_for(model, lengths)
    masks.make_masks_without_waiting(twin)
    fused = mock.Mock(wraps=torch.nn.functional.scaled_dot_product_attention)
    with simulated_card() as card, mock.patch("torch.nn.functional.scaled_dot_product_attention", fused):
        twin.to(DEVICE), card.waits.clear()
        batch = Batch(inputs, dict(zip("ab", answers, strict=True))).to(DEVICE)
        found = plain(twin, batch.inputs, *batch.answers.values())
    assert not card.waits
    torch.testing.assert_close(found, plain(model, inputs, *answers), rtol=1e-3, atol=1e-5)
    if kind != "t5":  # whose positions come as a mask
        assert (fused.call_args_list[0].kwargs["attn_mask"] is None) == (lengths == (9, 9))


def test_a_mask_that_is_written_to_is_no_longer_taken_for_all_ones():
    model, twin = model_of("bert"), model_of("bert")
    masks.make_masks_without_waiting(twin)
    inputs, *answers = batch_for(model, (9, 9))
    masks.note_no_padding(inputs["attention_mask"])
    inputs["attention_mask"][0, 4:] = 0
    torch.testing.assert_close(plain(twin, inputs, *answers), plain(model, inputs, *answers), rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("kind", ["bert", "t5"])
def test_packing_under_activation_checkpointing(kind):
    model, fast = model_of(kind), model_of(kind)
    attention.use_fast_attention(fast)
    fast.activation_checkpointing_enable({"use_reentrant": False})
    batch = batch_for(model, (9, 5, 2))
    torch.testing.assert_close(plain(fast, *batch), plain(model, *batch), rtol=1e-3, atol=1e-5)


def test_hidden_states_come_out_padded():
    model = model_of("bert")
    attention.use_fast_attention(model)
    states = model(**batch_for(model, (9, 2))[0], output_hidden_states=True).hidden_states
    assert {each.shape for each in states} == {(2, 9, 16)}


@pytest.mark.parametrize("kind", [*sorted(chunked.PLAIN_HEADS), "bart"])
@pytest.mark.parametrize(("alignment", "rows"), [(1, 100), (64, 3)])
def test_the_chunked_loss_and_its_gradient(kind, alignment, rows, monkeypatch):
    monkeypatch.setitem(chunked.ALIGNMENT, "cpu", alignment)
    monkeypatch.setitem(chunked.LOGITS_AT_A_TIME, "cpu", 50 * rows)
    model = model_of(kind)
    twin, (inputs, positions, labels) = copy.deepcopy(model), batch_for(model, (9, 5, 2))
    found = outcome(twin, chunked.summed_loss(twin, lambda: logits_at(twin, inputs, positions), labels))
    torch.testing.assert_close(found, plain(model, inputs, positions, labels), rtol=1e-3, atol=1e-5)
    assert twin(**inputs).logits.shape == (3, 18 if kind == "elmo" else 9, 50)


def test_the_chunked_loss_under_autocast_with_a_frozen_head():
    model = model_of("gpt2")
    model.lm_head.requires_grad_(False)
    twin, (inputs, positions, labels) = copy.deepcopy(model), batch_for(model, (9, 5))
    with torch.autocast("cpu", torch.bfloat16):
        loss = chunked.summed_loss(twin, lambda: logits_at(twin, inputs, positions), labels)
    torch.testing.assert_close(outcome(twin, loss), plain(model, inputs, positions, labels), rtol=0.05, atol=0.02)


@pytest.mark.parametrize("rate", [0.1, 0.5, 0.9])
def test_dropout_has_its_rate_in_every_lane_and_follows_the_seed(rate):
    ones = torch.ones(100_001, 4)
    torch.manual_seed(0)
    first, second = dropout(ones, rate), dropout(ones, rate)
    assert (first == 0).float().mean(dim=0).tolist() == pytest.approx([rate] * 4, abs=0.006)
    assert first.unique().tolist() == pytest.approx([0, 1 / (1 - rate)], rel=1e-3)
    assert (torch.cat([first, second], dim=1).T.corrcoef() - torch.eye(8)).abs().max() < 0.015
    torch.manual_seed(0)
    assert dropout(ones, rate).equal(first) and dropout(torch.ones(3, 1), rate).shape == (3, 1)
