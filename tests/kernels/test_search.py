"""Our greedy and beam search against transformers' own, on models whose texts end at many different lengths."""

import pytest
import torch
import transformers

from raytrain.kernels.search import can_search, search
from tests.rigs.project import changed, run

SETTINGS = [
    {"num_beams": 1},
    {"num_beams": 1, "repetition_penalty": 1.5, "min_new_tokens": 3},
    {"num_beams": 4},
    {"num_beams": 3, "length_penalty": 2.0},
    {"num_beams": 3, "length_penalty": 2.0, "no_repeat_ngram_size": 2},
    {"num_beams": 2, "length_penalty": -1.0, "min_new_tokens": 2},
    {"num_beams": 4, "early_stopping": True},
    {"num_beams": 3, "early_stopping": "never", "forced_eos_token_id": 5},
]
ENDS = [5, 6, 7]


def erratic(kind):
    small = {"vocab_size": 24, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 5, "initializer_range": 0.4}
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    own = {
        "t5": {"d_kv": 8, "d_ff": 16, "num_decoder_layers": 2, "decoder_start_token_id": 0, "initializer_factor": 2.0},
        "bart": {"decoder_layers": 2, "decoder_attention_heads": 2, "init_std": 0.4, "forced_eos_token_id": None},
        "llama": {"intermediate_size": 16},
        "mistral": {"intermediate_size": 16, "num_key_value_heads": 1, "sliding_window": 6},
        "gpt2": {},
    }
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **small | sizes | own[kind])
    head = transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM
    model = head.from_config(config).eval()
    if kind == "bart":  # or it would repeat one token to the end
        model.final_logits_bias[0, ENDS] = 1.0
        model.model.decoder.embed_positions.weight.data.mul_(4)
    return model


def texts(rows, start):
    rows = rows[:, start:].tolist()
    return [row[: next((place + 1 for place, token in enumerate(row) if token in ENDS), None)] for row in rows]


@pytest.mark.parametrize("kind", ["t5", "bart", "gpt2", "llama", "mistral"])
@pytest.mark.parametrize("shortest", [2, 9], ids=["padded", "even"])
def test_the_texts_are_those_of_transformers(kind, shortest):
    model = erratic(kind)
    mask = (torch.arange(9) < torch.randint(shortest, 10, (40, 1))).long()
    mask = mask if model.config.is_encoder_decoder else mask.flip(1)
    inputs = {"input_ids": torch.randint(8, 24, (40, 9)) * mask, "attention_mask": mask}
    start = 1 if model.config.is_encoder_decoder else 9
    lengths = set()
    for own in SETTINGS:
        settings = own | {"do_sample": False, "max_new_tokens": 12, "eos_token_id": ENDS, "pad_token_id": 0}
        if not can_search(model, inputs, settings):
            assert not model.config.is_encoder_decoder
            assert own.keys() & {"repetition_penalty", "no_repeat_ngram_size"}
            continue
        expected = texts(model.generate(**inputs, **settings), start)
        assert texts(model.generate(**inputs, **settings, custom_generate=search), start) == expected, own
        lengths |= set(map(len, expected))
    assert len(lengths) > 3


@pytest.mark.parametrize("task", ["translation", "summarization", "completion"])
def test_a_task_scores_the_same_with_the_kernels_off(project, trained, monkeypatch, task):
    job = changed(project.job(task, (8, 40)), model=trained(task), train__steps=1, train__lr=1e-12)
    fast = run(job).metrics["dev"]
    monkeypatch.setenv("RAYTRAIN_KERNELS", "off")
    assert fast == pytest.approx(run(changed(job, name="plain")).metrics["dev"], rel=1e-4, abs=1e-5)
