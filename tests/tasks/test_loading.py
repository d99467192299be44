import json
import shutil

import pytest
import torch

import raytrain
from raytrain import InputError
from tests.rigs import corpora, models
from tests.rigs.project import changed, run


@pytest.fixture
def own_model(project):
    return shutil.copytree(project.models["bert"], project.folder / "model")


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"task": "clasification"}, "Did you mean classification"),
        ({"task": "no.such:Task"}, "Cannot import the task"),
        ({"task": "clm"}, "sees the tokens that it would have to predict"),
        ({"options": {"class_weight": "balanced"}}, r"Did you mean options\.class_weights"),
        ({"options": {"class_weights": {"helth": 2}}}, "Did you mean health"),
        ({"model": "./nowhere"}, "no model folder"),
        ({"model": "nobody/nothing"}, "hub was not asked"),
        ({"config": {"hiden_size": 8}}, "Did you mean hidden_size"),
        ({"config": {"hidden_size": 8}}, "Set weights: random"),
        ({"config": {"hidden_size": 9}, "weights": "random"}, "config"),
        ({"model": "bert", "weights": "random"}, "`tokenizer`"),
        ({"data__max_length": 131}, "at most 130 tokens"),
        ({"train__metric": "f1"}, "Choose from accuracy"),
        ({"train__patience": 2, "data__dev": []}, "needs dev data"),
    ],
)
def test_mistakes(project, keys, message):
    with pytest.raises(InputError, match=message):
        raytrain.check(changed(project.job(), **keys))


@pytest.mark.parametrize(("kind", "limit"), [("bert", 130), ("roberta", 128)])
def test_the_length_limit_is_the_models_not_the_tokenizers(project, kind, limit):
    assert json.loads((project.models[kind] / "tokenizer_config.json").read_text())["model_max_length"] > 1e29
    assert raytrain.check(project.job(model=kind, data__max_length=None)).max_length == limit


def test_a_cased_vocabulary_with_no_tokenizer_config(project, own_model):
    vocabulary = list(models.wordpiece([word.title() for word in corpora.WORDS[2:]]).get_vocab().items())
    (own_model / "vocab.txt").write_text("\n".join(piece for piece, _ in sorted(vocabulary, key=lambda item: item[1])))
    for file in own_model.glob("tokenizer*"):
        file.unlink()
    rows = [row | {"text": "Court Lease"} for row in corpora.classification(3)]
    job = changed(project.job(rows=[rows]), model=own_model)
    assert any("lowercase: false" in warning for warning in raytrain.check(job).warnings)
    assert raytrain.check(job, {"lowercase": False}).lengths["train"]["longest"] == 4


def test_pickled_weights_are_refused(project, own_model):
    (own_model / "model.safetensors").unlink()
    torch.save({}, own_model / "pytorch_model.bin")
    with pytest.raises(InputError, match="loads no pickled weights"):
        run(changed(project.job(), model=own_model))


def test_a_random_start_of_a_given_size(project):
    size = {"n_layer": 2, "n_embd": 16, "n_head": 2}
    job = changed(project.job("clm"), model="gpt2", weights="random", tokenizer=project.models["gpt2"], config=size)
    config = json.loads((project.folder / run(job).model / "config.json").read_text())
    assert size.items() <= config.items() and config["vocab_size"] < 1000
