"""The recurrent models: against torch's own packed LSTM, under the task contract, and as students that export."""

import math
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import raytrain
from raytrain import InputError, Stopped
from raytrain.config.stages import jobs_from
from raytrain.inference.saved_model import SavedModel
from raytrain.models.architectures.awd_lstm import AwdLstmModel
from raytrain.models.architectures.bilstm import BiLstmModel
from raytrain.models.architectures.elmo import CharacterEncoder, ElmoConfig
from raytrain.models.architectures.recurrent import BidirectionalLstm
from raytrain.pipeline.launchers import in_this_process
from raytrain.pipeline.multi_stage import run_jobs
from tests.rigs import corpora
from tests.rigs.project import Recorder, assert_undisturbed, changed, run
from tests.rigs.threads import ThreadCluster
from tests.tasks.test_contract import assert_no_trace_of_padding

TRAIN = {"steps": 60, "batch_size": 24, "micro_batch": 24, "lr": 1e-2, "eval_every": 60}


@pytest.mark.parametrize("kind", [AwdLstmModel, BiLstmModel])
def test_a_fresh_model_tells_texts_apart(kind):
    torch.manual_seed(0)
    model = kind(kind.config_class(vocab_size=500, hidden_size=64)).eval()
    means = model(input_ids=torch.randint(1, 500, (16, 40))).last_hidden_state.mean(dim=1)
    assert torch.cosine_similarity(means[:8], means[8:]).mean() < 0.7


def test_a_fresh_elmo_tells_words_apart():
    torch.manual_seed(0)
    words = ["notice", "party", "shall", "of", "termination", "the", "licence", "royalties"]
    vectors = CharacterEncoder(ElmoConfig(spellings=words, filters=[16, 16, 32]))(torch.arange(8)[None])[0]
    assert torch.cosine_similarity(vectors[:4], vectors[4:]).mean() < 0.7


def test_padded_rows_are_read_as_torch_reads_packed_ones():
    ours, theirs = BidirectionalLstm(5, 8), torch.nn.LSTM(5, 4, batch_first=True, bidirectional=True)
    weights = ours.forwards.state_dict() | {
        f"{name}_reverse": each for name, each in ours.backwards.state_dict().items()
    }
    theirs.load_state_dict(weights)
    states, lengths = torch.randn(3, 6, 5), torch.tensor([6, 3, 1])
    mask = (torch.arange(6) < lengths[:, None]).long()
    expected, _ = pad_packed_sequence(theirs(pack_padded_sequence(states, lengths, batch_first=True))[0], True)
    assert torch.allclose(ours(states, mask) * mask[:, :, None], expected, atol=1e-6)


@pytest.mark.parametrize(
    ("model", "task"),
    [
        ("bilstm", "ner"),
        ("bilstm", "classification"),
        ("awd_lstm", "classification"),
        ("awd_lstm", "clm"),
        ("elmo", "ner"),
    ],
)
def test_the_contract(project, trained, model, task):
    model = trained("bilm") if model == "elmo" else model  # A task leaves ELMo frozen, so it must know something.
    folder = trained(task, model)
    (score, *_) = (
        raytrain.load(folder).evaluate(project.write("dev.jsonl", corpora.BY_TASK[task](24, 1))).metrics.values()
    )
    assert score < math.log(len(corpora.WORDS)) - 0.4 if task == "clm" else score > 0.8, "counting words gives the log"
    assert_no_trace_of_padding(SavedModel.find(folder), project.folder / "dev.jsonl")
    job = project.job(task, (25, 3, 3), model, train__steps=4, train__exact=True, cluster__workers=[1, 2])
    with pytest.raises(Stopped):
        run(job, launcher=ThreadCluster(2, stop_at=2))
    assert_undisturbed(job, run(job))


def test_neither_direction_of_elmo_sees_the_token_that_it_predicts(trained):
    saved = SavedModel.find(trained("bilm"))
    model, ids = saved.torch_module("cpu"), np.arange(10, 15)
    batch, changed = (saved.task.collate([{"input_ids": each}], None) for each in (ids, np.where(ids == 12, 30, ids)))
    assert batch.answers["labels"].tolist() == [11, 12, 13, 14, 10, 11, 12, 13]
    same = (saved.task.logits(model, batch) == saved.task.logits(model, changed)).all(dim=1)
    assert same.tolist() == [True, True, False, False, False, False, True, True]


def test_a_task_learns_its_mix_and_leaves_elmo_as_it_is(trained):
    before = load_file(Path(trained("bilm"), "model.safetensors"))
    after = load_file(Path(trained("ner", trained("bilm")), "model.safetensors"))
    assert all(torch.equal(after[name], each) for name, each in before.items() if name.startswith("elmo."))
    assert after["task_encoder.mix"].std() > 0.01 and after["task_encoder.scale"] != 1


def test_awd_lstm_ties_its_weights_adds_its_penalties_and_writes_whatever_the_padding(trained):
    saved = SavedModel.find(trained("clm", "awd_lstm"))
    model = saved.torch_module("cpu")
    assert model.lm_head.weight is model.awd_lstm.embeddings.weight
    batch = saved.task.collate([{"input_ids": np.arange(10, 20)}], None)
    model.config.update({key: 0.0 for key in model.config.to_dict() if key.endswith("dropout")})
    states = model.awd_lstm(**batch.inputs).last_hidden_state[0]
    expected = 2 * states.square().mean(dim=1).sum() + (states[1:] - states[:-1]).square().mean(dim=1).sum()
    plain = saved.task.loss(model, batch)
    assert (saved.task.loss(model.train(), batch) - plain).item() == pytest.approx(expected.item(), rel=1e-3)
    writer = raytrain.load(saved.folder, overrides={"task": "completion", "options.max_new_tokens": 3})
    prompts = ["loan", "the a of and in was with for"]
    assert writer.predict(prompts) == [writer.predict([each])[0] for each in prompts]


@pytest.mark.parametrize("task", ["ner", "classification"])
def test_a_bilstm_is_taught_and_exported(project, trained, task):
    keys = {"weights": "random", "tokenizer": str(project.models["bert"]), "config": {"hidden_size": 32}}
    pool = str(project.write("pool.jsonl", corpora.BY_TASK[task](200, 5)))
    few = [{"tokens": ["the", "alice", "in", "oslo"], "tags": ["O", "B-PER", "O", "B-LOC"]}] if task == "ner" else 3
    job = project.job(task, (few, 24), train=TRAIN)
    student = {
        "model": "bilstm",
        **keys,
        "distill": {"teacher": trained(task), "unlabeled": pool, "pseudo_labels": True},
    }
    tree = project.staged(
        job, alone={"model": "bilstm", **keys}, student=student, release={"export": {"max_drop": 0.05}}
    )
    stages = run_jobs(jobs_from(tree), Recorder(), in_this_process).stages
    alone, exported = (next(iter(stages[name].metrics["dev"].values())) for name in ("alone", "release"))
    assert exported > 0.9 > alone
    if task == "ner":
        code = Path(stages["student"].model, "README.md").read_text().split("```")[1].removeprefix("python")
        code += "print(predict('the alice')['entities'][0]['label'])"
        printed = subprocess.run(
            [sys.executable, "-c", code], cwd=stages["student"].model, capture_output=True, text=True
        )
        assert printed.stdout == "PER\n", printed.stderr


def test_refusals(project):

    for keys, message in [({"model": "bilstm"}, "Set weights: random"), ({"task": "bilm"}, "is for model: elmo")]:
        with pytest.raises(InputError, match=message):
            run(changed(project.job("mlm"), **keys))
