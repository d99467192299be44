"""Each method against its formula, worked out with plain transformers and NumPy."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import raytrain
from raytrain import InputError
from raytrain.cli.app import main
from raytrain.config.loading import job_from
from tests.rigs import corpora
from tests.rigs.project import Project, Recorder, changed, run

ROWS = [corpora.classification(count, seed) for seed, count in enumerate((30, 21), 3)]
"""Two sites' data. They differ in size, which must not weigh."""


def sites_in(folder, models, kind):
    jobs = [Project(folder / str(n), models).job(rows=(rows, 9 + n), model=kind) for n, rows in enumerate(ROWS)]
    return [run(job).model for job in jobs]


@pytest.fixture(scope="module")
def sites(tmp_path_factory, models):
    return sites_in(tmp_path_factory.mktemp("sites"), models, "bert")


def merge_of(project, models, name="merged", **keys):
    merge = {"models": list(map(str, models))} | keys
    return job_from({"name": name, "storage": str(project.folder / "merges"), "merge": merge})


def opened(folder):
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    return model, transformers.AutoTokenizer.from_pretrained(folder)


def tensors_of(folder):
    return load_file(Path(folder, "model.safetensors"))


def inputs_of(layer, folder, rows):
    model, tokenizer = opened(folder)
    seen = []
    model.get_submodule(layer).register_forward_pre_hook(lambda _, given: seen.append(given[0].flatten(0, -2)))
    with torch.no_grad():
        for row in rows:
            model(**tokenizer(row["text"], return_tensors="pt"))
    return torch.cat(seen).double().numpy()


def test_an_average_and_every_source_before_and_after(project, sites):
    result = run(merge_of(project, sites))
    first, second = map(tensors_of, sites)
    torch.testing.assert_close(tensors_of(result.model), {name: (first[name] + second[name]) / 2 for name in first})
    for row, site in zip(result.sources, sites, strict=True):
        dev = Path(site).parents[2] / "dev.jsonl"
        expected = [raytrain.load(model).evaluate(dev).metrics["accuracy"] for model in (site, result.model)]
        assert [row["before"], row["after"]] == expected


@pytest.mark.parametrize(
    ("kind", "layers"),
    [
        ("bert", ["bert.encoder.layer.0.attention.self.query", "bert.encoder.layer.0.output.dense", "classifier"]),
        ("gpt2", ["transformer.h.0.attn.c_proj", "transformer.h.0.mlp.c_fc"]),
    ],
)
def test_regmean_is_its_closed_form(project, sites, kind, layers):
    sites = sites if kind == "bert" else sites_in(project.folder, project.models, kind)
    merged, parts = (
        tensors_of(run(merge_of(project, sites, method="regmean", alpha=0.7)).model),
        [*map(tensors_of, sites)],
    )

    def matrix(tensors, layer):
        weight = tensors[f"{layer}.weight"].double().numpy()
        return weight.T if kind == "bert" else weight

    for layer in layers:
        grams = [x.T @ x / len(x) for x in (inputs_of(layer, *each) for each in zip(sites, ROWS, strict=True))]
        grams = [np.where(np.eye(len(gram)), gram, 0.7 * gram) for gram in grams]
        weights = [matrix(part, layer) for part in parts]
        expected = np.linalg.solve(sum(grams), sum(map(np.matmul, grams, weights)))
        assert np.abs(matrix(merged, layer) - expected).max() < 1e-6 < 1e-4 < np.abs(sum(weights) / 2 - expected).max()
    for name in (name for name in merged if any(word in name for word in ("bias", "embed", "wte", "ln_", "Norm"))):
        torch.testing.assert_close(merged[name], (parts[0][name] + parts[1][name]) / 2)


def test_fisher_is_its_formula(project, sites):
    informations = []
    for site, rows in zip(sites, ROWS, strict=True):
        model, tokenizer = opened(site)
        informations.append({name: torch.zeros_like(each) for name, each in model.named_parameters()})
        for row in rows:
            for log in model(**tokenizer(row["text"], return_tensors="pt")).logits[0].log_softmax(dim=0):
                model.zero_grad()
                log.backward(retain_graph=True)
                for name, each in model.named_parameters():
                    informations[-1][name] += log.exp().item() * each.grad**2 / len(rows)
    first, second = map(tensors_of, sites)
    for name, merged in tensors_of(run(merge_of(project, sites, method="fisher")).model).items():
        a, b = (information[name].clamp(min=1e-6) for information in informations)
        torch.testing.assert_close(merged, (a * first[name] + b * second[name]) / (a + b))


@pytest.mark.parametrize("method", ["regmean", "fisher"])
def test_statistics_travel_and_the_data_stays(project, sites, method):
    expected = tensors_of(run(merge_of(project, sites, "together", method=method)).model)
    copies, files = [], [str(project.folder / f"{n}.safetensors") for n in range(2)]
    for number, site in enumerate(sites):
        named = ["--data", str(project.write("own.jsonl", ROWS[number]))] * number
        with pytest.raises(SystemExit, match="0"):
            main(["statistics", site, "-o", files[number], "--method", method, *named])
        with pytest.raises(SystemExit, match="2"):
            main(["statistics", site, "-o", f"{site}/model.safetensors"])
        copies.append(Path(shutil.copytree(site, project.folder / f"copy-{number}")))
        provenance = json.loads((copies[-1] / "provenance.json").read_text())
        provenance["job"]["data"]["root"] = str(project.folder / "elsewhere")
        (copies[-1] / "provenance.json").write_text(json.dumps(provenance))

    other = "fisher" if method == "regmean" else "regmean"
    for number, (keys, said) in enumerate(
        [
            ({"method": method}, "Run `raytrain statistics` where the data is"),
            ({"method": method, "statistics": files[::-1]}, "in the order of merge.models"),
            ({"method": other, "statistics": files}, f"is for the {method} method"),
            ({"method": method, "statistics": [f"{sites[0]}/config.json", None]}, "not a file from"),
        ]
    ):
        with pytest.raises(InputError, match=said):
            run(merge_of(project, copies, f"wrong-{number}", **keys))
    dev, heard = str(project.write("dev.jsonl", ROWS[0])), Recorder()
    result = run(merge_of(project, copies, method=method, statistics=files, dev=[dev, None]), heard)
    torch.testing.assert_close(tensors_of(result.model), expected)
    assert [row["after"] is None for row in result.sources] == [False, True]
    assert len(heard.warnings) == 1 and "not scored for" in heard.warnings[0]


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"task": "regression"}, "one is for classification and the other for regression"),
        ({"model": "distilbert"}, "one is a bert model and the other a distilbert"),
        ({"rows": [[row for row in ROWS[0] if row["label"] != "law"]]}, "only one has the labels 'law'"),
        ({"weights": "random", "config": {"intermediate_size": 48}}, "is 64 by 32 in one and 48 by 32 in the other"),
        ({"weights": "random"}, "not fine-tuned from one base"),
    ],
)
def test_models_that_do_not_fit_are_refused_with_the_reason(project, sites, keys, said):
    with pytest.raises(InputError, match=said):
        run(merge_of(project, [sites[0], run(project.job(**keys, train__steps=1)).model]))


def test_a_merge_is_not_reused_once_a_model_has_changed(project, sites):
    copy = Path(shutil.copytree(sites[1], project.folder / "copy"))
    run(job := merge_of(project, [sites[0], copy]))
    save_file({name: each * 1.01 for name, each in tensors_of(copy).items()}, copy / "model.safetensors")
    with pytest.raises(InputError, match="models"):
        run(job)


@pytest.mark.parametrize("task", ["question_answering", "translation", "retrieval", "extractive_summarization"])
def test_a_model_merged_with_its_copy_is_itself(project, trained, task):
    copy = shutil.copytree(trained(task), project.folder / "copy")
    job = merge_of(project, [trained(task), copy], method="regmean", examples=8)
    result = run(job)
    torch.testing.assert_close(tensors_of(result.model), tensors_of(copy), atol=1e-4, rtol=0)
    assert [row["after"] for row in result.sources] == pytest.approx([row["before"] for row in result.sources])
    if task == "retrieval":
        with pytest.raises(InputError, match="Use regmean"):
            raytrain.check(changed(job, name="fisher", merge__method="fisher"))
