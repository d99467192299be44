"""What loading and saving assume of transformers. Each assumption is tested as it holds, and as if it did not."""

import json
import threading

import pytest
import torch
import transformers
from transformers import modeling_utils
from transformers.models.auto import modeling_auto

from raytrain.errors import InputError, RaytrainError
from raytrain.models import compat, generation_config, hf

MATRIX = "encoder.layer.0.attention.self.query.weight"


def load(folder):
    return hf.load_weights("AutoModel", folder, hf.load_config(folder, "bert"), {MATRIX: torch.bfloat16})[0]


def rounded(model):
    return [name for name, each in model.named_parameters() if each.dtype != torch.float32]


def test_transformers_reads_the_named_weights_straight_into_their_type(models):
    with compat.reading_weights_as({MATRIX: torch.bfloat16}):
        assert rounded(transformers.AutoModel.from_pretrained(models["bert"], dtype=torch.float32)) == [MATRIX]
    assert not rounded(transformers.AutoModel.from_pretrained(models["bert"], dtype=torch.float32))


def test_the_weights_are_the_same_if_transformers_has_no_plan_of_types(models, monkeypatch):
    expected = load(models["bert"])
    monkeypatch.delattr(transformers.PreTrainedModel, "_get_dtype_plan")
    monkeypatch.setattr(transformers.BertModel, "_get_dtype_plan", lambda *_: {}, raising=False)
    found = load(models["bert"])
    assert rounded(found) == [MATRIX] and found.get_parameter(MATRIX).equal(expected.get_parameter(MATRIX))


def test_a_weight_that_was_rounded_unasked_is_an_error(models, monkeypatch):
    monkeypatch.setattr(transformers.BertModel, "_get_dtype_plan", lambda *_: {"key": torch.bfloat16}, raising=False)
    with pytest.raises(RaytrainError, match=r"read .*key.* as torch\.bfloat16"):
        load(models["bert"])


def test_another_thread_loads_as_usual(models):
    found = []
    thread = threading.Thread(target=lambda: found.append(transformers.AutoModel.from_pretrained(models["bert"])))
    with compat.reading_weights_as({MATRIX: torch.bfloat16}):
        thread.start()
        thread.join()
    assert not rounded(found[0])


def test_saving_never_asks_for_deepspeed_and_writes_what_transformers_does(models, monkeypatch, tmp_path):
    model = transformers.AutoModel.from_pretrained(models["bert"])
    asked = []
    monkeypatch.setattr("accelerate.utils.other.is_deepspeed_available", lambda: asked.append(True))
    unwrap_model = modeling_utils.unwrap_model
    hf.save_model(model, tmp_path / "ours")
    assert not asked and modeling_utils.unwrap_model is unwrap_model
    model.save_pretrained(tmp_path / "plain")
    assert asked, "transformers no longer looks for DeepSpeed, so saving_without_deepspeed can go"
    ours, plain = ({file.name: file.read_bytes() for file in (tmp_path / each).iterdir()} for each in ("ours", "plain"))
    assert ours == plain


def test_a_function_that_is_gone_is_not_put_back(monkeypatch):
    monkeypatch.delattr(modeling_utils, "unwrap_model")
    with compat.saving_without_deepspeed():
        assert not hasattr(modeling_utils, "unwrap_model")


def test_an_initial_generation_config_counts_as_chosen(tmp_path):
    generation_config.write_initial(tmp_path, transformers.GPT2Config(), [3, 4])
    stored = json.loads((tmp_path / generation_config.FILE).read_text())
    assert (stored["_from_model_config"], stored["eos_token_id"]) == (False, [3, 4])


@pytest.mark.parametrize("key", ["attn_implementation", "_attn_implementation", "_attn_implementation_internal"])
def test_a_config_cannot_name_code_on_the_hub(key):
    part = {"model_type": "bert", key: "somebody/attention"}
    if not key.startswith("_"):  # the private keys are dropped as a precaution
        assert transformers.AutoConfig.for_model(**part)._attn_implementation == "somebody/attention"
    config = hf.make_config("encoder-decoder", encoder=part, decoder=part, **{key: "somebody/attention"})
    assert {each._attn_implementation for each in (config, config.encoder, config.decoder)} == {None}


@pytest.mark.parametrize("head", hf._MODELS_OF_HEAD)
def test_each_head_is_looked_up_where_its_auto_class_looks(head):
    assert getattr(modeling_auto, hf._MODELS_OF_HEAD[head]) is getattr(transformers, head)._model_mapping


def test_any_other_head_that_a_model_lacks_is_an_input_error_too(monkeypatch):
    monkeypatch.delitem(hf._MODELS_OF_HEAD, "AutoModelForMultipleChoice")
    config = transformers.GPT2Config(auto_map={"AutoModelForMultipleChoice": "somebody/code--model.Model"})
    with pytest.raises(InputError, match="this gpt2 model cannot be built"):
        hf.meta_model("AutoModelForMultipleChoice", config)
