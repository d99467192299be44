import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import transformers
from safetensors.torch import load_file, save_file

import raytrain
from raytrain import ExportError, InputError
from tests.rigs import corpora
from tests.rigs.project import changed, folder_of, run

TEXTS = [row["text"] for row in corpora.classification(40, seed=9)]


def operations(result):
    return Counter(node.op_type for node in onnx.load(f"{result.model}/model.onnx").graph.node)


@pytest.mark.parametrize("kind", ["bert", "distilbert", "roberta"])
@pytest.mark.parametrize(("int8", "tolerance"), [(False, 1e-4), (True, 0.15)])
def test_the_file_gives_the_logits_of_transformers(project, trained, kind, int8, tolerance):
    source = trained("classification", None if kind == "bert" else kind)
    result = run(project.job(export={"model": source, "int8": int8}))
    found = operations(result)
    assert found["MultiHeadAttention"] == 1 and not found["Softmax"] and bool(found["MatMul"]) != int8
    inputs = transformers.AutoTokenizer.from_pretrained(source)(TEXTS, padding=True, return_tensors="pt")
    expected = transformers.AutoModelForSequenceClassification.from_pretrained(source)(**inputs).logits.detach()
    feed = {name: inputs[name].numpy() for name in ("input_ids", "attention_mask")}
    (logits,) = onnxruntime.InferenceSession(f"{result.model}/model.onnx").run(None, feed)
    assert np.abs(logits - expected.numpy()).max() < tolerance


@pytest.mark.parametrize("task", ["classification", "multi_label", "regression", "ner"])
def test_an_answer_does_not_depend_on_its_batch(project, trained, task):
    result = run(project.job(task, export={"model": trained(task), "max_drop": 0.1}))
    model, texts = raytrain.load(result.model), [*TEXTS[:12], "", "alice in oslo", "the case of bruno " * 200]
    together, alone = model.predict(texts), [model.predict([text])[0] for text in texts]
    assert _rounded(together) == _rounded(alone)
    assert result.comparison["export"]["megabytes"] < result.comparison["original"]["megabytes"]


@pytest.mark.parametrize("task", ["question_answering", "multiple_choice", "retrieval", "domain_ner"])
def test_an_export_answers_as_its_model_does(project, trained, task):
    exact, small = (
        run(project.job(task, name=str(int8), export={"model": trained(task), "int8": int8, "max_drop": 0.1}))
        for int8 in (False, True)
    )
    expected = raytrain.load(trained(task)).evaluate(project.folder / "test.jsonl").metrics
    assert exact.metrics["test"] == pytest.approx(expected, abs=1e-4)
    assert raytrain.load(small.model).evaluate(project.folder / "test.jsonl").metrics == pytest.approx(
        expected, abs=0.1
    )


def _rounded(value):
    """The last float32 product may round differently in a batch. One flipped int8 value would show far above this."""
    if isinstance(value, dict | list):
        return [_rounded(each) for each in (value.values() if isinstance(value, dict) else value)]
    return pytest.approx(value, abs=1e-6) if isinstance(value, float) else value


def test_pairs_keep_their_segments(project):
    rows = [row | {"second": "the case"} for row in corpora.classification(16)]
    job = project.job(rows=[rows, rows], data__text_pair="second")
    source = run(job).model
    exported = run(changed(job, name="export", export={"model": source, "int8": False})).model
    pairs = [(text, "a bank report") for text in TEXTS[:5]]
    assert _rounded(raytrain.load(exported).predict(pairs)) == _rounded(raytrain.load(source).predict(pairs))


def test_a_model_that_int8_ruins_is_refused_with_both_scores(project, trained):
    """A huge constant in one dimension of the embeddings, which the positions take off again, costs float32 nothing."""
    source = Path(shutil.copytree(trained("classification"), project.folder / "brittle"))
    tensors = load_file(source / "model.safetensors")
    tensors["bert.embeddings.word_embeddings.weight"][:, 0] += 1000
    tensors["bert.embeddings.position_embeddings.weight"][:, 0] -= 1000
    save_file(tensors, source / "model.safetensors")
    job = project.job(export={"model": str(source)})
    with pytest.raises(ExportError, match=r"dev accuracy is 1\.0000 before it and 0\.\d{4} after"):
        run(job)
    assert not list(folder_of(job).rglob("*.onnx")) and raytrain.status(folder_of(job)).state == "failed"
    assert run(changed(job, export__int8=False)).metrics["dev"]["accuracy"] == 1


def test_what_cannot_be_exported(project, trained):
    with pytest.raises(InputError, match="can be served as it is"):
        raytrain.check(project.job("clm", export={"model": trained("clm")}))
    with pytest.raises(InputError, match="a model for ner, not for classification"):
        raytrain.check(project.job(export={"model": trained("ner")}))
