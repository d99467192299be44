import numpy as np
import pytest
import torch
from torch.nn.functional import binary_cross_entropy_with_logits

import raytrain
from raytrain.errors import InputError
from raytrain.pipeline.plan import make_plan
from raytrain.tasks.core.loading import build_model
from raytrain.tasks.spans import Found
from tests.rigs import corpora
from tests.tasks.test_ner import encode


def perfect_outputs(item):
    outputs = []
    for example in item.examples:
        before, gold = int(example["units_before"][0]), example["gold"].reshape(-1, 3).tolist()
        outputs.append(Found([(before + first, before + first + more, kind, 1.0) for first, more, kind in gold], 0.0))
    return outputs


@pytest.mark.parametrize("model", ["bert", "roberta", "albert"])
@pytest.mark.parametrize("units", ["words", "pieces"])
def test_a_long_text_keeps_every_nested_crossing_and_twice_typed_entity_once(make_task, model, units):
    task, text = make_task("spans", model, 64, ["A", "B"], units=units, max_width=8), "bank of oslo city " * 60
    own = [(0, 12, "A"), (8, 17, "B"), (8, 12, "A"), (8, 12, "B")]
    gold = [[18 * number + start, 18 * number + end, kind] for number in range(60) for start, end, kind in own]
    item = encode(task, text, gold)
    assert len(item.examples) > 3 and not item.caution
    found = task.decode(item, perfect_outputs(item))["entities"]
    assert [[each["start"], each["end"], each["label"]] for each in found] == gold
    scores = task.score([task.judge(item, perfect_outputs(item))])
    assert scores.metrics["f1"] == 1 and [row["support"] for row in scores.per_label.values()] == [120, 120]


def test_each_run_of_words_is_a_candidate_in_one_window(make_task):
    task = make_task("spans", labels=["A"], max_width=5)
    batch = task.collate(encode(task, "the " * 200, []).examples, np.random.default_rng(0))
    assert batch.answers["candidates"].sum() == 200 + 199 + 198 + 197 + 196 and batch.targets == 200


def test_the_width_follows_the_data_and_what_is_wider_is_counted(project):
    rows = [{"text": "the " * 14, "spans": [[0, 47, "A"], [0, 3, "B"]]}]
    assert make_plan(project.job("spans", [rows])).job.options == {"units": "words", "max_width": 12}
    plan = make_plan(project.job("spans", [rows], options={"max_width": 4}))
    assert any("over 4 words (options.max_width)" in warning for warning in plan.warnings)


def test_a_decoder_is_refused(project):
    with pytest.raises(InputError, match="needs an encoder"):
        make_plan(project.job("spans", [4], "gpt2"))


def test_a_trained_model_finds_nested_entities_in_a_text_of_any_length(trained):
    model, rows = raytrain.load(trained("spans")), corpora.spans(30, 5)
    short, empty, long = model.predict(["this was in oslo city and on", "", "".join(row["text"] for row in rows)])
    assert [(each["text"], each["label"]) for each in short["entities"]] == [("oslo city", "TOWN"), ("oslo", "LOC")]
    assert empty == {"entities": []}
    assert len(long["entities"]) == pytest.approx(sum(len(row["spans"]) for row in rows), rel=0.1)


@torch.no_grad()
def test_the_loss_is_binary_cross_entropy_over_the_candidates(project):
    plan = make_plan(project.job("spans", [8]))
    task, model = plan.model_spec.task, build_model(plan.job, plan.model_spec.task, project.models["bert"]).eval()
    item = encode(task, "in oslo city", [[3, 7, "LOC"], [3, 12, "TOWN"]])
    states = model(**task.inputs(item.examples)).last_hidden_state[:, 1:4]
    logits = model.own_head(states, torch.ones(1, 3), 3)[0]
    wanted = torch.zeros_like(logits)
    wanted[1, 0, task.labels.index("LOC")] = wanted[1, 1, task.labels.index("TOWN")] = 1
    within = torch.arange(3)[:, None] + torch.arange(3) < 3
    expected = binary_cross_entropy_with_logits(logits[within], wanted[within], reduction="sum").item()
    assert task.loss(model, task.collate(item.examples, np.random.default_rng(0))).item() == pytest.approx(
        expected, 1e-4
    )
    assert task.infer(model, item.examples)[0].loss == pytest.approx(expected, 1e-4)
