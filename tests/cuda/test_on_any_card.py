"""Every task takes its CUDA branches, agrees with a CPU, and waits for the card once a step."""

import itertools
import json
import shutil

import pytest
import torch
import transformers

import raytrain
from raytrain import Stopped
from raytrain.inference.saved_model import SavedModel
from raytrain.runs.callbacks import Callback
from tests.rigs import corpora
from tests.rigs.card import simulated_card
from tests.rigs.project import assert_undisturbed, changed, lines, losses, run, stopping_when

ROWS = (12, 4, 4)
BRIEF = {"steps": 3, "batch_size": 6, "micro_batch": 3, "lr": 1e-3, "eval_every": 3}


class Waits(Callback):
    def __init__(self, card):
        self._card, self._after = card, {}

    def on_status(self, status):
        self._after.setdefault(status.step, self._card())

    def in_each_step(self):
        """But the first, which sets things up."""
        counts = [count for step, count in sorted(self._after.items()) if step]
        return [later - earlier for earlier, later in itertools.pairwise(counts)]


def without_dropout(job):
    if job.weights == "random":
        return job
    config = transformers.AutoConfig.from_pretrained(job.model).to_dict()
    return changed(job, config={key: 0.0 for key, value in config.items() if "drop" in key and value})


def run_with_one_wait_a_step(job, card):
    result = run(job, waits := Waits(card))
    assert [each.total() for each in waits.in_each_step()] == [1] * (result.steps - 1), waits.in_each_step()
    return result


def losses_on_a_cpu(job):
    run(twin := changed(job, name="cpu", cluster__gpus=0, train__precision="fp32"))
    return losses(twin)


@pytest.mark.parametrize("task", corpora.BY_TASK)
def test_a_task_trains_evaluates_loads_and_predicts(project, card, task):
    job = without_dropout(project.job(task, ROWS, train=BRIEF))
    # Back-translation writes text in each step, and looks at each token to see whether it has ended.
    result = run(job) if task == "back_translation" else run_with_one_wait_a_step(job, card)
    assert not result.steps_skipped
    if task != "seq2seq":  # whose fresh decoder has dropout, which a card draws in its own way
        assert losses(job) == pytest.approx(losses_on_a_cpu(job), rel=0.05, abs=0.02)

    model, before = raytrain.load(result.model), card()
    scores = model.evaluate(project.folder / "test.jsonl").metrics
    assert card() != before, "it answers on the card"
    assert scores.keys() == result.metrics["test"].keys()
    if "loss" in scores:
        assert scores["loss"] == pytest.approx(result.metrics["test"]["loss"], rel=0.05, abs=0.02)
    rows = [{key: row[key] for key in row.keys() - corpora.ANSWERS} for row in corpora.BY_TASK[task](2)]
    assert len(model.predict(rows)) == 2


def test_an_index_is_made_and_searched(project, trained, request):
    models = trained("retrieval"), trained("question_answering")
    request.getfixturevalue("card")
    project.write("papers/notes.txt", "the old case of bruno in the new report")
    index = raytrain.index(project.folder / "papers", *models, project.folder / "index").folder
    assert raytrain.load(index).predict(["the first"])[0]["answer"] == "bruno"


@pytest.mark.parametrize(
    ("task", "model", "keys"),
    [
        ("classification", "gpt2", {"lora": {}}),
        ("translation", "t5", {"lora": {}, "train__activation_checkpointing": True}),
        ("ner", "roberta", {"train__optimizer": "lamb"}),
        ("ner", "bert", {"train__optimizer": "tests.training.optimizers.lion:Lion"}),
        ("clm", "gpt2", {"train__precision": "fp16"}),
        ("classification", "distilbert", {"train__precision": "fp32", "train__unfreeze": 1}),
        ("extractive_summarization", "bert", {"options__head": "transformer"}),
    ],
    ids=["lora", "checkpointing", "lamb", "own optimizer", "fp16", "unfreeze", "head"],
)
def test_a_method_adds_no_wait(project, card, task, model, keys):
    job = without_dropout(project.job(task, ROWS, model, train=BRIEF, **keys))
    run_with_one_wait_a_step(job, card)
    tolerance = 1e-3 if job.train.precision == "fp32" else 0.3 if job.options.get("head") else 0.05
    assert losses(job) == pytest.approx(losses_on_a_cpu(job), rel=tolerance)


@pytest.mark.parametrize(("task", "hidden"), [("classification", 0), ("ner", 1), ("clm", 0)])
def test_a_teacher_adds_no_wait(project, trained, request, task, hidden):
    job = project.job(task, ROWS, train=BRIEF, distill={"teacher": trained(task), "hidden": hidden})
    job = without_dropout(changed(job, cluster__gpus=1))
    run_with_one_wait_a_step(job, request.getfixturevalue("card"))
    assert losses(job) == pytest.approx(losses_on_a_cpu(job), rel=0.05)


@pytest.mark.parametrize(("task", "precision"), [("classification", "auto"), ("mlm", "fp16"), ("clm", "fp32")])
def test_an_exact_run_resumes_to_the_same_bytes(project, card, task, precision):
    job = project.job(task, ROWS, train=BRIEF | {"exact": True, "precision": precision, "steps": 4})
    with pytest.raises(Stopped):
        run(job, launcher=stopping_when(lambda status: status.step >= 1))
    assert_undisturbed(job, run(job))


def test_an_exact_step_waits_once(project, card):
    run_with_one_wait_a_step(project.job(rows=ROWS, train=BRIEF | {"exact": True}), card)


def test_an_older_card_lowers_its_scale_until_the_gradient_fits(project, no_real_card):
    rows = [{"text": f"case {number}", "target": 200 + number} for number in range(48)]
    job = project.job("regression", [rows], train__steps=24, train__micro_batch=8)
    with simulated_card(bf16=False):
        assert 0 < run(job).steps_skipped < 20 and lines(job)[-1]["loss"] < lines(job)[0]["loss"]


@pytest.mark.parametrize("use", ["train", "load"])
def test_attention_never_goes_through_cudnn(project, trained, request, use):
    folder = trained("classification")
    request.getfixturevalue("card")
    torch.backends.cuda.enable_cudnn_sdp(True)
    raytrain.load(folder) if use == "load" else run(project.job(rows=ROWS, train=BRIEF))
    assert not torch.backends.cuda.cudnn_sdp_enabled()


def test_a_config_cannot_ask_for_code_from_the_hub(project, trained, request):
    folder = shutil.copytree(trained("classification"), project.folder / "model")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"attn_implementation": "somebody/attention"}))
    request.getfixturevalue("card")
    module = SavedModel.find(str(folder)).module()
    assert (module.device.type, module.use_kernels, module.config._attn_implementation) == ("cuda", False, "sdpa")
