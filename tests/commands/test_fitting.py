"""`check`'s estimate of memory, on a model of 7 billion parameters that has no weights."""

import re
import shutil

import pytest
import transformers

import raytrain
from tests.rigs.project import changed

SEVEN = {"hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32, "vocab_size": 32000}
PARAMETERS = 6_738_415_616


@pytest.fixture
def job(project):
    folder = shutil.copytree(
        project.models["llama"], project.folder / "large", ignore=shutil.ignore_patterns("model.*")
    )
    transformers.LlamaConfig(**SEVEN, dtype="bfloat16").save_pretrained(folder)
    rows = [{"prompt": "the case " * 500, "completion": "loan"}]
    keys = {"data__max_length": 1024, "train__micro_batch": 4, "cluster__gpu_memory": "24GB"}
    return changed(project.job("chat", [rows]), model=str(folder), **keys)


def advice_in(check):
    found = [text.partition("It would fit with: ")[2] for text in check.warnings if text.startswith("A worker needs")]
    return [each.rstrip(".").split() for text in found for each in text.split("; or with: ")]


def test_the_state_takes_sixteen_bytes_for_each_parameter(job):
    card = raytrain.check(job).memory["card"]
    assert (card["weights"], card["optimizer"]) == pytest.approx((4 * PARAMETERS, 8 * PARAMETERS), rel=1e-4)
    sharded = raytrain.check(changed(job, train__shard=True, cluster__replica=8, cluster__workers=16)).memory
    assert sum(sharded["card"][name] for name in ("weights", "gradients", "optimizer")) == pytest.approx(
        2 * PARAMETERS, rel=1e-4
    )
    assert sum(sharded["host"].values()) < 3e9
    assert raytrain.check(changed(job, lora={"bits": 4})).memory["card"]["weights"] == pytest.approx(4.5e9, rel=0.05)


def test_each_remedy_makes_the_job_fit(job):
    remedies = advice_in(raytrain.check(job))
    assert [settings[0] for settings in remedies] == ["train.shard=true", "lora.rank=16"]
    for settings in remedies:
        assert not advice_in(raytrain.check(job, settings))
    assert advice_in(raytrain.check(job, ["cluster.gpu_memory=12GB"]))[0][0] == "lora.bits=4"
    assert advice_in(raytrain.check(job, ["lora.rank=8", "cluster.gpu_memory=40GB"])) == [["train.micro_batch=2"]]


def test_what_check_prints(project, job, command):
    _, output, _ = command("check", project.job_file(job), "cluster.gpu_memory=2GB")
    assert re.search(r"needs about 1\d\d\.\d GB on the card: optimizer 53\.9, ", output)
    assert "and has 2.0 GB. Lower data.max_length" in output


def test_a_question_takes_a_row_for_each_choice(project):
    def activations(choices):
        rows = [{"text": "the case", "choices": ["loan"] * choices, "label": 0}] * 8
        job = project.job("multiple_choice", [rows], train__micro_batch=4)
        return raytrain.check(job).memory["host"]["activations"]

    assert activations(6) == pytest.approx(3 * activations(2), rel=0.01)
