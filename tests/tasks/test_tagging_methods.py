"""SenTScore and multi-domain NER in their papers' forms."""

import numpy as np
import pytest
import torch

import raytrain
from raytrain.config.job import Distill
from raytrain.data.records import Record
from raytrain.inference.saved_model import SavedModel
from raytrain.tasks.core.distillation import distillation_for
from raytrain.tasks.core.tag_names import as_bio
from tests.rigs import corpora
from tests.rigs.project import changed, run
from tests.tasks.test_hooks import ready

TRAIN = {"steps": 100, "batch_size": 24, "micro_batch": 24, "lr": 1e-2, "eval_every": 100}


def test_a_tag_is_its_whole_name_and_is_scored_with_the_next_sentinel(project):
    """A tiny T5 is slow to learn to keep its place, so each text is one or two words of one kind."""
    kinds = {"O": corpora.FILLERS[:6], "B-the old case": corpora.NAMES["PER"], "B-city": corpora.NAMES["LOC"]}
    rows = [{"tokens": [word], "tags": [tag]} for tag, words in kinds.items() for word in words]
    rows += [{"tokens": [word, word], "tags": ["B-city", "I-city"]} for word in corpora.NAMES["LOC"]]
    job = project.job("sentscore", [rows, rows], options={"tags": "names"}, train=TRAIN, config={"dropout_rate": 0.0})
    result = run(job)
    assert result.metrics["dev"]["f1"] == 1
    saved = SavedModel.find(result.model)
    task, model, tokenizer = (
        saved.task,
        saved.torch_module("cpu").requires_grad_(False),
        saved.task.tokenizer.pretrained,
    )
    (item,) = task.encode([Record("alice in oslo", answer=[[0, 8, "the old case"]])])
    batch = task.collate(item.examples, None)
    assert (
        tokenizer.decode(batch.inputs["input_ids"][0]).replace(" ", "")
        == "<extra_id_0>alice<extra_id_1>in<extra_id_2>oslo<extra_id_3></s>"
    )
    assert (
        tokenizer.decode(batch.answers["labels"][0]).replace(" ", "")
        == "<extra_id_0>theoldcase<extra_id_1>I<extra_id_2>O<extra_id_3>"
    )
    assert task.loss(model, batch).item() == pytest.approx(
        model(batch.inputs["input_ids"], labels=batch.answers["labels"]).loss.item() * batch.targets, rel=1e-4
    )

    # Each score again, from a whole pass with no cache.
    (rows,) = task.infer(model, item.examples)
    names, sentinels = task.tokenizer.encode(["O", "I", "city", "the old case"]), task.tokenizer.sentinels
    written = [sentinels[0]]
    for unit, row in enumerate(rows):
        options = [[*name, sentinels[unit + 1]] for name in names]
        for number in (0, 2, 3):
            labels = torch.tensor([written + options[number]]).long()
            logs = model(batch.inputs["input_ids"], labels=labels).logits[0].log_softmax(dim=1)
            assert row[number] == pytest.approx(
                logs[range(labels.shape[1]), labels[0]][len(written) :].sum().item(), abs=1e-3
            )
        written += options[int(row[-1])]


def test_the_one_i_continues_whichever_type_is_open():
    chosen = np.array([1, 3, 1, 0, 2, 1])
    rows = as_bio(np.column_stack([np.eye(4)[chosen], chosen]))
    assert rows[:, -1].tolist() == [0, 3, 4, 0, 1, 2] == rows[:, :-1].argmax(axis=1).tolist()


def test_pseudo_labels_take_the_place_of_gold_ones(project):
    task, model, items = ready(project, "classification")
    teacher = torch.tensor([[0.5, 2.0, 0.1], [1.0, 0.0, 3.0]])
    examples = [item.examples[0] | {"gold": np.array([n]), "soft": teacher[n].numpy()} for n, item in enumerate(items)]
    objective = distillation_for(task, Distill(teacher="any", gold=0.5, temperature=10, pseudo_labels=True))
    batch = objective.collate(examples, None)
    logits = task.logits(model, batch)
    hard = torch.nn.functional.cross_entropy(logits, torch.tensor([1, batch.answers["labels"][1]]), reduction="sum")
    soft = torch.nn.functional.kl_div((logits / 10).log_softmax(1), (teacher / 10).softmax(1), reduction="sum") * 100
    assert objective.loss(model, batch).item() == pytest.approx((hard + soft).item() / 2, rel=1e-3)


def test_adapters_tell_domains_apart_and_an_unknown_one_has_the_shared_head(project):
    rows = [row | {"language": ("en", "de")[n % 4 // 2]} for n, row in enumerate(corpora.domain_ner(240))]
    job = project.job("domain_ner", [rows, rows[:24]], options={"heads": "adapters"}, train=TRAIN)
    result = run(job)
    assert result.metrics["dev"]["mean_f1"] > 0.9 and "travel/de_f1" in result.metrics["dev"]
    saved = SavedModel.find(result.model)
    (item,) = saved.task.encode([saved.record(0, {"text": "oslo", "language": "EN"})])
    assert item.examples[0]["adapters"].tolist() == [0, 2]
    wider = [*rows, rows[0] | {"domain": "art"}]
    more = project.job("domain_ner", [wider, rows[:24]], options={"heads": "adapters"}, train__lr=1e-9, train__steps=1)
    assert run(changed(more, name="more", model=result.model)).metrics["dev"]["mean_f1"] > 0.9
    export = run(changed(job, name="export", export={"model": result.model, "int8": False}))
    inputs = [{"text": "the oslo", "domain": domain, "language": "EN"} for domain in ("News", "travel", "sport")]
    for model in (result.model, export.model):
        news, travel, other, unnamed = raytrain.load(model).predict([*inputs, {"text": "the oslo", "language": "en"}])
        assert [each["entities"][0]["label"] for each in (news, travel)] == ["LOC", "CITY"]
        assert other["entities"][0]["label"] in ("LOC", "CITY") and unnamed["entities"]


def test_a_mixture_needs_no_domain(project):
    rows = [row | {"domain": ("news", "travel")[n % 2]} for n, row in enumerate(corpora.ner(96))]
    result = run(
        project.job("domain_ner", [rows, rows[:24]], options={"heads": "mixture"}, train=TRAIN | {"steps": 40})
    )
    with_one, without = raytrain.load(result.model).predict([{"text": "in lima", "domain": "news"}, "in lima"])
    assert result.metrics["dev"]["f1"] > 0.9 and with_one == without
