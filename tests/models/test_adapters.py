"""LoRA's outputs: the adapter that peft loads, and the merged model, with frozen weights in 32, 16 or 4 bits."""

import copy
import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

import raytrain
from raytrain.models.compact import CompactLinear, as_they_were_trained, compact_frozen_layers
from raytrain.models.hf import save_model
from tests.rigs import templates
from tests.rigs.project import assert_undisturbed, changed, losses, run
from tests.rigs.threads import ThreadCluster

IDS = torch.tensor([[5, 9, 200, 31, 7, 64]])


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """It is stored in bf16, as instruction models are."""
    folder = templates.model_of("smollm2", tmp_path_factory.mktemp("base"), hidden_size=64)
    save_model(transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16), folder / "half")
    shutil.copytree(folder / "half", folder, dirs_exist_ok=True)
    return folder


def chat(project, base, **keys):
    return changed(
        project.job("chat", (24, 6), data__max_length=256, lora={"rank": 4}, train__lr=2e-2), model=str(base), **keys
    )


@pytest.mark.parametrize(
    ("task", "kind", "head"),
    [
        ("completion", "gpt2", "CausalLM"),
        ("classification", "bert", "SequenceClassification"),
        ("translation", "t5", "Seq2SeqLM"),
    ],
)
def test_peft_loads_the_adapter(project, task, kind, head):
    model = Path(run(project.job(task, [12], kind, lora={"rank": 2}, train__steps=4, train__lr=2e-2)).model)
    auto, labels = getattr(transformers, f"AutoModelFor{head}"), {"num_labels": 3} if kind == "bert" else {}
    adapted = peft.PeftModel.from_pretrained(auto.from_pretrained(project.models[kind], **labels), model / "adapter")
    inputs = {"input_ids": IDS % 100} | ({"decoder_input_ids": IDS % 100} if kind == "t5" else {})
    merged = auto.from_pretrained(model)(**inputs).logits
    torch.testing.assert_close(adapted(**inputs).logits, merged, atol=1e-4, rtol=1e-4)
    assert not torch.allclose(auto.from_pretrained(project.models[kind], **labels)(**inputs).logits, merged, atol=1e-2)


def test_sixteen_bits_change_nothing_for_a_base_that_has_no_more(project, base):
    plain, compact = chat(project, base), chat(project, base, name="compact", lora__bits=16)
    for job in (plain, compact):
        model = Path(run(job).model)
    assert losses(compact) == pytest.approx(losses(plain), abs=1e-5)
    assert {each.dtype for each in load_file(model / "model.safetensors").values()} == {torch.bfloat16}
    adapted = peft.AutoPeftModelForCausalLM.from_pretrained(model / "adapter", dtype=torch.float32)
    merged = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    torch.testing.assert_close(adapted(input_ids=IDS).logits, merged(IDS).logits, atol=0.05, rtol=0)


def test_qlora_is_that_of_bitsandbytes_and_its_merged_model_is_the_one_that_was_scored(project, base):
    job = chat(project, base, lora__bits=4, train__exact=True, cluster__workers=[1, 2])
    result = run(job, launcher=ThreadCluster(2))
    assert losses(job)[-1] < losses(job)[0] - 0.3
    assert_undisturbed(job, result)
    scored = raytrain.load(result.model).evaluate(project.folder / "dev.jsonl").metrics
    assert scored["loss"] == pytest.approx(result.metrics["dev"]["loss"], abs=5e-3)
    nf4 = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
    quantized = transformers.AutoModelForCausalLM.from_pretrained(base, quantization_config=nf4, dtype=torch.float32)
    theirs = peft.PeftModel.from_pretrained(quantized, f"{result.model}/adapter").train()(input_ids=IDS).logits
    merged = transformers.AutoModelForCausalLM.from_pretrained(result.model, dtype=torch.float32)
    torch.testing.assert_close(merged(IDS).logits, theirs, atol=0.05, rtol=0)


def test_four_bits_in_a_model_that_casts_to_the_type_of_its_weights():
    config = transformers.T5Config(vocab_size=64, d_model=64, d_kv=16, d_ff=128, num_layers=1, num_heads=4)
    compact = transformers.T5ForConditionalGeneration(config).eval().requires_grad_(False)
    plain = copy.deepcopy(compact)
    compact_frozen_layers(compact, 4, torch.device("cpu"))
    list(as_they_were_trained(plain, 4))
    ours, theirs = (model(IDS % 64, decoder_input_ids=IDS % 64).logits for model in (compact, plain))
    torch.testing.assert_close(ours, theirs, atol=1e-3, rtol=0)


@pytest.mark.parametrize(("bits", "size"), [(16, 2), (4, 0.5)])
def test_a_compact_layer_keeps_no_expanded_matrix(bits, size):
    layer = CompactLinear(torch.nn.Linear(128, 256).requires_grad_(False), bits, torch.device("cpu"))
    inputs, saved = torch.randn(3, 128, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each) or each, lambda each: each):
        outputs = layer(inputs)
    assert (layer.weight.nbytes, saved) == (size * 128 * 256, [])
    outputs.sum().backward()
    torch.testing.assert_close(inputs.grad[0], layer.matrix().float().sum(dim=0))
