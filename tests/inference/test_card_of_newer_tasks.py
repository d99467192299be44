"""The card's code for texts in windows and for templates with special tokens, and a warm start of `spans`."""

import pytest
import torch
from safetensors.torch import load_file

from tests.inference.test_card import LONG, SHORT, assert_the_same_answers, briefly_trained
from tests.rigs import corpora
from tests.rigs.project import changed
from tests.tasks.test_warm_start import at_step_0

FEW = {"max_new_tokens": 6}


@pytest.mark.parametrize(
    ("task", "family", "options", "inputs"),
    [
        ("classification", "bert", {"long_texts": "windows"}, [*SHORT, LONG]),
        ("regression", "llama", {"long_texts": "windows", "overlap": 0.5}, [*SHORT, LONG]),
        ("completion", "qwen2", FEW | {"template": "{text}<|im_end|>\n"}, SHORT[:2]),
        ("completion", "llama", FEW | {"template": "<s>{text}</s>"}, SHORT[:2]),
        ("completion", "gpt2", FEW | {"template": "{text} is "}, SHORT[:2]),
        ("prompted", "llama", {"template": "<s>{text}\n"}, SHORT),
        ("prompted", "gpt2", {"template": "{text}: "}, SHORT),
    ],
)
def test_the_code_gives_raytrains_answers(project, monkeypatch, task, family, options, inputs):
    assert_the_same_answers(briefly_trained(project, task, family, options=options), monkeypatch, inputs)


def test_spans_keeps_its_head_with_one_type_more(project):
    rows = corpora.ner(8)
    start = briefly_trained(project, "spans", "bert", [rows])
    job = project.job("spans", [[*rows, {"tokens": ["bank"], "tags": ["B-ART"]}]], name="warm", train__seed=1)
    model, _, said = at_step_0(changed(job, model=start))
    stored = load_file(f"{start}/model.safetensors")
    assert torch.equal(model.own_head.roles.weight, stored["own_head.roles.weight"])
    assert torch.equal(model.own_head.types.weight[1:], stored["own_head.types.weight"])
    assert "fresh rows: 'ART'" in said
