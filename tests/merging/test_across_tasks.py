"""Merging encoders under their own heads, and ensembles."""

from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import raytrain
from raytrain import InputError
from raytrain.inference.saved_model import SavedModel
from tests.rigs import corpora
from tests.rigs.endpoints import ask, running
from tests.rigs.project import changed, run


def merged(project, models, **section):
    return run(changed({"name": "merged", "storage": str(project.folder), "merge": {"models": models, **section}}))


@pytest.mark.parametrize("method", ["average", "regmean"])
def test_each_task_keeps_its_head_on_one_encoder(project, trained, method):
    models = [trained("classification"), trained("ner")]
    result = merged(project, models, heads="keep", method=method, examples=50)
    folders = [result.model, f"{result.model}/heads/2"]
    before, after = ([load_file(Path(each, "model.safetensors")) for each in own] for own in (models, folders))
    for name in after[1]:
        if name.startswith("bert."):
            assert torch.equal(after[0][name], after[1][name])
            assert method == "regmean" or torch.allclose(after[0][name], (before[0][name] + before[1][name]) / 2)
    for old, new in zip(before, after, strict=True):
        assert all(torch.equal(old[name], new[name]) for name in old if "classifier" in name or "pooler" in name)
    assert [row["metric"] for row in result.sources] == ["accuracy", "f1"]
    dev = project.write("dev.jsonl", corpora.ner(24, 1))
    assert raytrain.load(folders[1]).evaluate(dev).metrics["f1"] == result.sources[1]["after"]
    assert method == "average" or min(row["after"] for row in result.sources) > 0.8
    with pytest.raises(InputError, match=r"set merge\.heads: keep"):
        merged(project, models)


def test_an_ensemble_answers_with_the_mean_logits_and_can_teach(project, trained):
    job = project.job(train__steps=3)
    models = [trained("classification"), run(job).model]
    folder = merged(project, models, method="ensemble").model
    texts = ["the loan", "a court and a fever"]
    logs = [
        [list(each["probabilities"].values()) for each in raytrain.load(model).predict(texts, True)]
        for model in (*models, folder)
    ]
    expected = torch.tensor(np.log(logs[:2]).mean(axis=0)).softmax(dim=1)
    assert np.allclose(logs[2], expected, atol=1e-5)
    with running(project.folder / "shelf", {"it": folder}) as url:
        assert ask(url, "it", texts[0]).json()[0][0]["score"] == pytest.approx(max(logs[2][0]), abs=1e-5)
    sizes = [sum(file.stat().st_size for file in SavedModel.find(each).running_files) for each in (*models, folder)]
    assert sizes[2] == sizes[0] + sizes[1]
    assert run(changed(job, name="student", distill={"teacher": folder})).steps == 3
    for keys in ({"model": folder}, {"export": {"model": folder}}, {"distill": {"teacher": folder, "hidden": 1}}):
        with pytest.raises(InputError, match="is an ensemble"):
            run(changed(job, name="refused", **keys))
