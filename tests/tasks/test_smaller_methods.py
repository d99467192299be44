"""Shots, BioASQ, Matthews' correlation, weighted tasks, SpanBERT's boundaries and BERTSUM's abstractive form."""

import json
import random
from collections import Counter

import numpy as np
import pytest
import torch
from sklearn.metrics import matthews_corrcoef

import raytrain
from raytrain import InputError
from raytrain.data.records import Record
from raytrain.inference.saved_model import SavedModel
from raytrain.pipeline.plan import make_plan
from raytrain.tasks.core.generation import Generated
from raytrain.training.run_spec import sampler_of
from tests.rigs import corpora
from tests.rigs.endpoints import ask, running
from tests.rigs.project import changed, lines, run


def test_shots_go_before_a_written_answer_in_predict_and_in_a_service(project, command, trained):
    shots = project.write("shots.jsonl", [{"prompt": "loan", "completion": "bank"}, {"prompt": "a", "completion": "b"}])
    keys = [
        "task=completion",
        "options.template={text}:",
        "options.max_new_tokens=4",
        "--shots",
        1,
        "--shots-from",
        shots,
    ]
    status, out, _ = command("predict", trained("clm"), project.write("new.jsonl", [{"prompt": "fever"}]), *keys)
    assert status == 0 == command("prompt", trained("clm"), "-o", project.folder / "shown", *keys)[0]
    task = SavedModel.find(str(project.folder / "shown")).task
    assert (
        task.tokenizer.text(task.encode([Record("fever")])[0].examples[0]["input_ids"].tolist())
        == "loan: bank\n\nfever:"
    )
    assert task._stopped(Generated(" cough\n\nlease:", 4, False)).text == " cough"
    plain = raytrain.load(trained("clm"), overrides={"task": "completion", "options.max_new_tokens": 4})
    with running(project.folder / "shelf", {"it": project.folder / "shown"}) as url:
        (served,) = ask(url, "it", "fever").json()
    assert (
        served["generated_text"].strip()
        == json.loads(out)["output"]
        == plain.predict(["loan: bank\n\nfever:"])[0]["output"]
    )


def test_bioasq_is_read_by_type_and_scored_on_five_answers(project, trained, monkeypatch):
    def question(kind, answer):
        snippets = [{"text": "the case of Alice"}, {"text": "in oslo"}]
        return {"body": f"the first {answer}", "type": kind, "exact_answer": answer, "snippets": snippets}

    factoids = [question("factoid", each) for each in ([["A.", "alice"]], ["OSLO"], [["lima"]])]
    others = [question("YesNo ", "Yes"), question("yesno", "no"), question("list", [["a"]])]
    file = project.write("task.json", json.dumps({"questions": factoids + others}))
    model = raytrain.load(trained("factoid"))
    (first, *_) = model.stream(file)
    assert first["answers"][0] == first["answer"] == "Alice" and len(set(first["answers"])) == 5
    monkeypatch.setattr(type(model._task), "decode", lambda *_: {"answers": ["Alice", "case", "the", "oslo"]})
    found = model.evaluate(file)
    assert found.metrics == pytest.approx({"mrr": 1.25 / 3, "strict_accuracy": 1 / 3, "lenient_accuracy": 2 / 3})
    assert "no answer is in the context" in found.warnings[0]
    checked = raytrain.check(
        project.job(rows=[], data__train=file.name, data__format="bioasq", data__text_pair="context")
    )
    assert (
        checked.label_counts["train"] == {"no": 1, "yes": 1} and "4 questions were passed over" in checked.warnings[0]
    )


@pytest.mark.parametrize("labels", ["ab", "abcd", "a"])
def test_matthews_against_scikit_learn(make_task, labels):
    rng = random.Random(0)
    gold, predicted = rng.choices("ab", k=50), rng.choices(labels, k=50)
    scores = make_task("classification").score([[*pair, 0.0] for pair in zip(gold, predicted, strict=True)])
    assert scores.metrics["matthews"] == pytest.approx(matthews_corrcoef(gold, predicted))


def test_tasks_are_drawn_by_their_weights_and_each_has_its_template(project):
    project.write("words.jsonl", corpora.rewriting(10))
    project.write(
        "first.csv",
        "body;topic\n" + "".join(f"{row['text']};{row['label']}\n" for row in corpora.classification(100, 3)),
    )
    mix = {
        "words": {"train": "words.jsonl", "weight": 3},
        "first": {"train": "first.csv", "weight": 1, "text": "body", "target": "topic"},
    }
    job = project.job("multitask", [], data__mix=mix, data__split={"test": 0.2}, train__steps=2)
    plan = make_plan(job)
    examples, sampler = plan.data.open()["train"], sampler_of(plan.job, plan.data)
    drawn = [example for step in range(1, 11) for example in examples.take(sampler.indices(step))]
    assert Counter(plan.task.tokenizer.text([example["input_ids"][0]]) for example in drawn) == {
        "alice": 60,
        "oslo": 20,
    }
    result = run(job)
    scores = result.metrics["test"]
    assert scores["mean_rougeL"] == pytest.approx((scores["words_rougeL"] + scores["first_rougeL"]) / 2)
    assert len(raytrain.load(result.model).predict([{"text": "loan", "task": "First"}, ("loan", "words")])) == 2
    with pytest.raises(InputError, match=r"data\.mix\.other needs a template"):
        make_plan(changed(job, data__mix={"other": mix["words"]}))
    with pytest.raises(InputError, match="with no template"):
        make_plan(changed(job, model=str(project.models["bert"]), options__sentence_markers=True))


def test_spanberts_neighbours_lie_just_outside_each_span_and_its_boundary_loss_falls(make_task, trained):
    task = make_task("spanbert", mask_rate=0.5)
    batch = task.collate([{"input_ids": np.arange(80, 80 + size)} for size in (20, 9)], np.random.default_rng(0))
    masked = set(batch.answers["positions"].tolist())
    for position, (before, after), place in zip(
        *(batch.answers[key].tolist() for key in ("positions", "neighbours", "places")), strict=True
    ):
        assert (
            {before, after}.isdisjoint(masked)
            and set(range(before + 1, after)) <= masked
            and position == before + 1 + place
        )
    assert batch.answers["places"].max() > 1
    assert raytrain.load(trained("spanbert")).predict([" ".join(corpora.WORDS[:24])])[0]["boundary_loss"] < 4


def test_an_abstractive_model_starts_from_the_extractive_encoder_and_reads_as_it_does(project, trained):
    rows = [{"text": "The loan. A court case. Fever.", "target": "loan"}] * 2
    options = {"sentence_markers": True, "label_smoothing": 0.1, "max_new_tokens": 4, "num_beams": 2}
    job = project.job("seq2seq", [rows, rows], options=options, train__steps=1, train__lr=1e-9)
    result = run(changed(job, model=trained("extractive_summarization")))
    writer, picker = SavedModel.find(result.model), SavedModel.find(trained("extractive_summarization"))
    ours, theirs = (
        each.task.encode([each.task.parse({"text": rows[0]["text"], "answer": "loan"}, True)])[0].examples
        for each in (writer, picker)
    )
    model, batch = writer.torch_module("cpu"), writer.task.collate(ours, np.random.default_rng(0))
    states = picker.torch_module("cpu")(**picker.task.inputs(theirs)).last_hidden_state
    assert torch.allclose(model(**batch.inputs).encoder_last_hidden_state, states, atol=1e-4)
    assert batch.inputs["token_type_ids"].max() == 1
    expected = torch.nn.functional.cross_entropy(
        writer.task.logits(model, batch), batch.answers["labels"], label_smoothing=0.1, reduction="sum"
    )
    assert writer.task.loss(model, batch).item() == pytest.approx(expected.item(), rel=1e-5)


def test_t_fixup_takes_roberta_and_a_steps_parts_add_up_to_it(project):
    job = project.job("mlm", (24, 4), "roberta", weights="random", init="t-fixup", train__steps=6, train__eval_every=6)
    assert SavedModel.find(run(job).model).config.normalization_type == "no_norm"
    first, *later = lines(job)
    assert list(first["seconds"]) == ["data", "forward", "backward", "exchange", "optimizer"]
    assert all(line["seconds"]["forward"] > 0 < line["seconds"]["backward"] for line in later)
    assert sum(sum(line["seconds"].values()) for line in later) <= later[-1]["time"] - first["time"] + 0.01
