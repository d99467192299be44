"""A trained head's rows follow their names."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file

import raytrain
from raytrain import InputError
from raytrain.models.head_rows import output_layer, rows_by_name
from raytrain.pipeline.plan import make_plan, materialize
from raytrain.tasks.classification import Classification
from raytrain.tasks.core.loading import build_model
from raytrain.tasks.core.task import outputs_of
from tests.rigs import corpora, families
from tests.rigs.project import changed, run

STILL = {"steps": 1, "lr": 1e-12}
TOPICS = ["law", "finance", "health"]


def elsewhere(project, names, head="SequenceClassification", **config):
    """A model whose output layer has 10 in its first row, 11 in its second, and so on."""
    names = {"id2label": dict(enumerate(names))} if names else {}
    folder = families.make("bert", project.folder / "start", f"AutoModelFor{head}", **names, **config)
    model = getattr(transformers, f"AutoModelFor{head}").from_pretrained(folder)
    for values in model.classifier.parameters():
        values.data.movedim(0, -1)[:] = 10 + torch.arange(len(values))
    model.save_pretrained(folder)
    return folder


def at_step_0(job):
    """The model, its outputs' names, and the warnings about its head."""
    plan = make_plan(job)
    model = build_model(plan.job, plan.model_spec.task, materialize(plan)[0].model.fetch())
    return model, outputs_of(plan.model_spec.task), " ".join(each for each in plan.warnings if "head" in each)


def rows(job):
    """By name, the stored row that each output has, or None for a fresh one. Also the warnings."""
    model, names, said = at_step_0(job)
    found = {}
    for name, weights, bias in zip(names or [""], model.classifier.weight, model.classifier.bias, strict=True):
        found[name] = bias.item() - 10 if bias else None
        assert (weights == bias).all() if bias else 0 < weights.std() < 1
    return found, said


def labelled(*names):
    return [[{"text": "the bank", "label": name} for name in names]]


@pytest.mark.parametrize("task", ["classification", "multi_label"])
@pytest.mark.parametrize(
    ("stored", "expected", "message"),
    [
        (TOPICS, {"finance": 1, "health": 2, "law": 0}, None),
        (TOPICS, {"art": None, "finance": 1, "health": 2, "law": 0}, "new, and get fresh rows: 'art'."),
        (TOPICS, {"health": 2, "law": 0}, "will not give them: 'finance'."),
        (TOPICS, {"health": 2, "law": 0, "tax": None}, "fresh rows: 'tax'. These are not in the data"),
        (["POSITIVE", "NEGATIVE"], {"negative": 1, "positive": 0}, None),
        (["NEGATIVE", "POSITIVE"], {"good": None, "poor": None}, "starts with a fresh head"),
        (["LABEL_0", "LABEL_1"], {"good": None, "poor": None}, "config.id2label"),
        (["LABEL_0", "LABEL_1"], {"0": 0, "1": 1, "2": None}, "LABEL_0 is taken to be the data's 0"),
        (["LABEL_0", "LABEL_1"], {"1": None, "2": None}, "starts with a fresh head"),
    ],
)
def test_labels(project, task, stored, expected, message):
    found, said = rows(changed(project.job(task, labelled(*expected)), model=elsewhere(project, stored)))
    assert found == expected
    assert message in said if message else not said


@pytest.mark.parametrize(
    ("stored", "wanted", "expected"),
    [
        (["us", "US", "Uk"], ["UK", "US", "Us"], [(2,), (1,), ()]),
        (["law"], ["LAW", "Law"], [(), ()]),
        (["law", "law", "art"], ["art", "law"], [(2,), ()]),
        (["2.0", "10.0", "cafe\u0301"], ["10", "2", "caf\u00e9"], [(1,), (0,), (2,)]),
    ],
)
def test_spellings(stored, wanted, expected):
    assert rows_by_name(stored, wanted) == expected


@pytest.mark.parametrize(
    ("stored", "expected"),
    [
        ("B-PER I-PER O B-LOC I-LOC", [2, 3, 4, 0, 1]),
        ("O b_per i_per B-ORG I-ORG", [0, None, None, 1, 2]),
        ("O B-PER I-PER E-PER S-PER U-LOC L-LOC", [0, 5, 6, 2.5, 2.5]),
        ("B-LOC I-LOC I-PER O", [3, 0, 1, 2, 2]),
        ("PER LOC O", [2, 1, 1, 0, 0]),
        ("news/O news/B-PER news/I-PER", [0, None, None, 1, 2]),
        ("LABEL_0 LABEL_1 LABEL_2 LABEL_3 LABEL_4", [None] * 5),
    ],
)
def test_tags(project, stored, expected):
    found, _ = rows(changed(project.job("ner", [12]), model=elsewhere(project, stored.split(), "TokenClassification")))
    assert found == dict(zip(["O", "B-LOC", "I-LOC", "B-PER", "I-PER"], expected, strict=True))


def test_b_takes_over_from_b_and_s_and_i_from_i_and_e():
    stored = ["S-X", "E-X", "O", "I-X", "B-X"]
    assert rows_by_name(stored, ["O", "B-X", "I-X"], tags=True) == [(2,), (0, 4), (1, 3)]


@pytest.mark.parametrize(
    ("stored", "expected"),
    [
        ("travel/O travel/B-CITY travel/I-CITY law/O law/B-PER law/I-PER", [None] * 5 + [0, 1, 2]),
        ("O B-PER I-PER", [0, None, None, 1, 2, 0, None, None]),
    ],
)
def test_domains(project, stored, expected):
    start = elsewhere(project, stored.split(), "TokenClassification")
    found, said = rows(changed(project.job("domain_ner", [24]), model=start))
    assert list(found.values()) == expected and "'news/B-LOC'" in said


@pytest.mark.parametrize(
    ("head", "stored", "config", "task", "data", "is_kept"),
    [
        ("TokenClassification", TOPICS, {}, "classification", [6], False),
        ("SequenceClassification", ["O", "B-LOC", "I-LOC", "B-PER", "I-PER"], {}, "ner", [12], False),
        ("SequenceClassification", ["law"], {"problem_type": "multi_label_classification"}, "regression", [6], False),
        ("SequenceClassification", ["value"], {"problem_type": "regression"}, "multi_label", labelled("value"), False),
        ("SequenceClassification", ["LABEL_0"], {}, "multiple_choice", [6], False),
        ("MultipleChoice", None, {}, "regression", [6], False),
        ("SequenceClassification", ["LABEL_0"], {}, "regression", [6], True),
        ("MultipleChoice", None, {}, "multiple_choice", [6], True),
    ],
)
def test_a_head_of_the_same_size(project, head, stored, config, task, data, is_kept):
    found, said = rows(changed(project.job(task, data), model=elsewhere(project, stored, head, **config)))
    assert set(found.values()) == {0 if is_kept else None}
    assert not said if is_kept else "starts with a fresh one" in said


def test_the_labels_of_a_classifier_do_not_size_a_head_for_answers(project):
    model, _, _ = at_step_0(changed(project.job("question_answering", [4]), model=elsewhere(project, TOPICS)))
    assert model.qa_outputs.out_features == 2


def test_the_job_may_name_the_rows(project):
    job = changed(project.job(rows=labelled("good", "poor")), model=elsewhere(project, ["LABEL_0", "LABEL_1"]))
    assert rows(changed(job, config={"id2label": {0: "poor", 1: "good"}})) == ({"good": 1, "poor": 0}, "")
    assert rows(changed(job, config={"id2label": {0: "good", 1: "poor"}})) == ({"good": 0, "poor": 1}, "")


def test_an_older_config_with_a_count_of_labels_and_no_architecture(project):
    file = elsewhere(project, TOPICS) / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"architectures": None, "num_labels": 3}))
    found, said = rows(changed(project.job(rows=labelled("law", "tax")), model=file.parent))
    assert found == {"law": 0, "tax": None} and "fresh rows: 'tax'" in said


@pytest.mark.parametrize("keys", [{"lora": {}}, {"lora": {}, "train__precision": "bf16"}, {"layers": [1]}])
def test_the_saved_model_of_adapters_or_of_some_layers(project, keys):
    job = changed(project.job(rows=labelled("art", "health", "law"), train=STILL), model=elsewhere(project, TOPICS))
    biases = load_file(Path(run(changed(job, **keys)).model, "model.safetensors"))["classifier.bias"]
    assert biases.tolist() == pytest.approx([0, 12, 10], abs=1e-6)


def test_a_student_made_of_its_teacher_takes_the_names_that_it_is_taught_by(project):
    start = str(elsewhere(project, ["LABEL_0", "LABEL_1", "LABEL_2"]))
    distill = {"teacher": start, "labels": {"LABEL_0": "law", "LABEL_1": None, "LABEL_2": "art"}}
    job = changed(project.job(rows=labelled("art", "law")), model=start, layers=[0], distill=distill)
    assert rows(job) == ({"art": 2, "law": 0}, "")


def test_last_months_model_keeps_its_accuracy_with_one_label_more(project, trained):
    data = [[*corpora.classification(12), {"text": "oslo", "label": "art"}], corpora.classification(24, seed=1)]
    job = changed(project.job(rows=data, train=STILL), model=trained("classification"))
    assert run(job).metrics["dev"]["accuracy"] == 1


def test_a_later_stage_is_told_before_the_first_has_run(project):
    more = project.write("more.jsonl", labelled("art", "health", "law")[0])
    later = {"model": "@first", "data": {"train": str(more)}}
    stages = project.staged(project.job(rows=[6], train=STILL), first={}, later=later, tags={"model": "@first"})
    stages["stages"]["tags"] |= {"task": "ner", "data": {"train": str(project.write("ner.jsonl", corpora.ner(4)))}}
    found = {name: " ".join(each.warnings) for name, each in raytrain.check(stages).stages.items()}
    assert "head" not in found["first"]
    assert "The head of @first keeps what it has learnt of 2 of its 3 labels" in found["later"]
    assert "The head of @first is for classifying texts" in found["tags"]


class WithTransitions(Classification):
    def own_head(self, config):
        layers = {"shared": (4, 4), "scores": (4, config.num_labels), "transitions": (config.num_labels,) * 2}
        return torch.nn.ModuleDict({name: torch.nn.Linear(*sizes) for name, sizes in layers.items()})

    def logits(self, model, batch):
        return super().logits(model, batch) + 0 * sum(each.sum() for each in model.own_head.parameters())


def test_a_tasks_own_head(project):
    job = changed(project.job(rows=labelled("b", "c", "d"), train=STILL), task=f"{__name__}:WithTransitions")
    start = run(job).model
    old = {name.removeprefix("own_head."): each for name, each in load_file(Path(start, "model.safetensors")).items()}
    project.write("train.jsonl", labelled("a", "b", "c")[0])
    new = at_step_0(changed(job, name="warm", model=start, train__seed=1))[0].own_head.state_dict()
    assert torch.equal(new["shared.weight"], old["shared.weight"])
    assert torch.equal(new["scores.weight"][1:], old["scores.weight"][:2])
    assert torch.equal(new["transitions.weight"][1:, 1:], old["transitions.weight"][:2, :2])
    assert not torch.isin(new["transitions.weight"][0], old["transitions.weight"]).any()


@pytest.mark.parametrize("family", families.FAMILIES)
def test_the_output_layer_is_the_one_that_grows_with_the_labels(family):
    def skeleton(labels):
        config = transformers.AutoConfig.for_model(family, num_hidden_layers=1, num_labels=labels)
        with torch.device("meta"):
            return transformers.AutoModelForSequenceClassification.from_config(config)

    (name, _), width = output_layer(few := skeleton(3), 3), few.config.hidden_size
    assert output_layer(skeleton(width), width)[0] == name


def test_the_first_rules_keep_the_rows_in_place_and_say_so(project):
    job = changed(project.job(rows=labelled(*TOPICS), data__rules=1), model=elsewhere(project, TOPICS))
    found, said = rows(job)
    assert found == {"finance": 0, "health": 1, "law": 2} and "by position" in said
    assert rows(changed(job, model=elsewhere(project, sorted(TOPICS)))) == (found, "")


@pytest.mark.parametrize("has_tokenizer_config", [True, False])
def test_the_job_may_name_a_model_type_that_the_config_lacks(project, has_tokenizer_config):
    start = shutil.copytree(project.models["bert"], project.folder / "start")
    config = json.loads((start / "config.json").read_text())
    (start / "config.json").write_text(json.dumps({key: config[key] for key in config if key != "model_type"}))
    if not has_tokenizer_config:
        (start / "tokenizer_config.json").unlink()
    job = changed(project.job(rows=[6], train=STILL), model=start)
    with pytest.raises(InputError, match=r"has no model_type.*config\.model_type=bert"):
        raytrain.check(job)
    assert raytrain.load(run(changed(job, config={"model_type": "bert"})).model).labels == tuple(sorted(TOPICS))
