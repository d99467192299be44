"""What holds for a classifier of any family."""

import numpy as np
import pytest
import torch
import transformers

import raytrain
from raytrain import InputError
from raytrain.pipeline.stages.export import KNOWN_TO_CONVERT
from tests.rigs import corpora, families
from tests.rigs.project import changed, run

ROWS = corpora.classification(12)
TEXTS = ["bank", "the court of appeal", "a new report on the dose, 5%", "fever and cough in the old city clinic " * 9]
ONE_STEP = {"steps": 1, "batch_size": 12, "micro_batch": 12}
STILL = ONE_STEP | {"lr": 1e-12}


def chances(folder, texts=TEXTS):
    """Raytrain's label and score for each text."""
    return [(each["label"], pytest.approx(each["score"], abs=2e-5)) for each in raytrain.load(folder).predict(texts)]


def in_plain_transformers(folder, texts, **settings):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    inputs = tokenizer(texts, padding=len(texts) > 1, truncation=True, max_length=32, return_tensors="pt", **settings)
    with torch.no_grad():
        best = model(**inputs).logits.softmax(dim=1).max(dim=1)
    return [
        (model.config.id2label[n], score) for n, score in zip(best.indices.tolist(), best.values.tolist(), strict=True)
    ]


def alone_and_together(folder, texts):
    model = raytrain.load(folder, overrides={"data.max_length": 32})
    found = [[model.predict([text])[0] for text in texts], model.predict(texts)]
    return [[(each["label"], pytest.approx(each["score"], abs=2e-5)) for each in answers] for answers in found]


@pytest.mark.parametrize("family", families.FAMILIES)
def test_one_answer_alone_in_a_batch_in_transformers_and_after_a_warm_start(project, family):
    start = families.make(family, project.folder / "start")
    job = changed(project.job(rows=[ROWS], train=ONE_STEP | {"lr": 1e-2}), model=start)
    model = run(job).model
    expected = in_plain_transformers(model, TEXTS)
    assert np.ptp([score for _, score in expected]) > 1e-3
    assert alone_and_together(model, TEXTS) == [expected, expected]

    # The same model as another tool might have saved it, with its labels in an order of its own.
    other, order = transformers.AutoModelForSequenceClassification.from_pretrained(model), [2, 0, 1]
    for values in other.parameters():
        if len(values) == len(order):
            values.data = values.data[order]
    other.config.id2label = {place: other.config.id2label[row] for place, row in enumerate(order)}
    other.save_pretrained(start)
    assert [(label, pytest.approx(score, abs=1e-6)) for label, score in in_plain_transformers(start, TEXTS[:1])] == (
        in_plain_transformers(model, TEXTS[:1])
    )
    assert chances(run(changed(job, name="warm", train=STILL)).model) == expected


@pytest.mark.parametrize("family", families.FAMILIES)
def test_an_export_matches_or_is_refused_before_training(project, family):
    start = families.make(family, project.folder / "start", "AutoModelForSequenceClassification")
    rows = [row | {"label": f"LABEL_{number % 2}"} for number, row in enumerate(ROWS)]
    job = changed(project.job(rows=[rows, rows[:2]], train=STILL), model=start)
    if family in KNOWN_TO_CONVERT:
        exported = run(changed(job, export={"model": str(start), "int8": False})).model
        assert chances(exported, TEXTS[:3]) == [in_plain_transformers(start, [text])[0] for text in TEXTS[:3]]
    else:
        with pytest.raises(InputError, match=f"Stage out: .* {family} model .*cannot be exported.* served as it is"):
            raytrain.check(project.staged(job, fit={}, out={"export": {}}))


def test_another_family_is_tried_out_by_check(project, monkeypatch):
    def staged(kind):
        return project.staged(project.job(model=kind), fit={}, out={"export": {}})

    assert raytrain.check(staged("albert")).stages["out"].kind == "export"
    embeddings = transformers.models.electra.modeling_electra.ElectraEmbeddings
    usual = embeddings.forward

    def forward(self, *arguments, **named):
        """A trace keeps only the branch for short texts."""
        states = usual(self, *arguments, **named)
        return -states if int(states.shape[1]) > 16 else states

    monkeypatch.setattr(embeddings, "forward", forward)
    with pytest.raises(InputError, match="Stage out: This electra model cannot be converted to ONNX: its answers"):
        raytrain.check(staged("electra"))


def test_some_layers_of_a_longformer_keep_their_own_windows(project):
    job = changed(project.job(rows=[ROWS], train=STILL), model=families.make("longformer", project.folder / "start"))
    assert transformers.AutoConfig.from_pretrained(run(changed(job, layers=[1])).model).attention_window == [16]
