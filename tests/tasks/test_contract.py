"""What every task owes: it learns, no cluster or stop changes its model, and it serves what it evaluated."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

import raytrain
from raytrain import Stopped
from raytrain.data.io.reading import ReadReport
from raytrain.inference.files import labelled_records
from raytrain.inference.saved_model import SavedModel
from raytrain.tasks import BUILT_IN
from raytrain.tasks.core.batch import Batch
from raytrain.tasks.core.grad_cache import GradCacheObjective
from raytrain.tasks.core.language_model import LanguageModel
from raytrain.tasks.sentence_pairs import SentencePairs
from tests.rigs import corpora
from tests.rigs.endpoints import ask, running
from tests.rigs.project import assert_undisturbed, run, sizes, with_reference_scores
from tests.rigs.threads import ThreadCluster

# A score on dev that chance is far from. Guessing evenly among the tokens has a loss over 5.
GOALS = {
    "classification": 0.9,
    "multi_label": 0.85,
    "regression": 0.9,
    "ner": 0.9,
    "domain_ner": 0.9,
    "sentscore": 0.75,
    "spans": 0.9,
    "relations": 0.9,
    "multiple_choice": 0.9,
    "question_answering": 0.9,
    "factoid": 0.9,
    "multitask": 0.85,
    "spanbert": 3.9,
    "question_generation": 0.85,
    "retrieval": 0.9,
    "linking": 0.9,
    "link_prediction": 0.9,
    "kepler": 0.7,
    "graph_classification": 0.9,
    "graph_qa": 0.9,
    "extractive_summarization": 0.9,
    "summarization": 0.85,
    "translation": 85,
    "seq2seq": 0.85,
    "completion": 0.5,
    "chat": 0.3,
    "preference": 0.9,
    "prompted": 0.9,
    "mlm": 3.8,
    "clm": 1.5,
    "bilm": 2.0,
    "mlm_nsp": 3.9,
    "mlm_sop": 3.9,
    "electra": 3.9,
    "permutation": 3.9,
    "span_corruption": 3.5,
    "infilling": 3.5,
    "mass": 3.0,
    "back_translation": 70,
    "word_by_word": 70,
}


def test_no_task_is_left_out():
    assert set(GOALS) == set(BUILT_IN) - {"search", "passage_search", "entity_linking"}, "made of trained models"


@pytest.mark.parametrize("task", GOALS)
def test_the_contract(project, trained, task):
    folder, rows = trained(task), corpora.BY_TASK[task](24, 1)
    reported = json.loads(Path(folder, "../result.json").read_text())["metrics"]["dev"]
    metric = "generator_loss" if task == "electra" else next(iter(reported))
    score = reported[metric]
    assert score < GOALS[task] if metric in raytrain.Task.lower_is_better else score > GOALS[task]
    model = raytrain.load(folder)
    assert model.evaluate(project.write("dev.jsonl", rows)).metrics == pytest.approx(reported, abs=1e-4)

    inputs = [{key: value for key, value in row.items() if key not in corpora.ANSWERS} for row in rows[:6]]
    with running(project.folder / "shelf", {"it": folder}) as url:
        replies = ask(url, "it", inputs).json()
    for reply, prediction in zip(replies, model.predict(inputs), strict=True):
        assert_the_same_answer(reply, prediction)

    assert_no_trace_of_padding(SavedModel.find(folder), project.folder / "dev.jsonl")

    job = project.job(task, (25, 3, 3), train__steps=6, train__exact=True, cluster__workers=[1, 3])
    with pytest.raises(Stopped):
        run(job, launcher=ThreadCluster(3, stop_at=2))
    result = run(job)
    assert sizes(job) == [3, 1]
    assert_undisturbed(job, result)


def assert_the_same_answer(reply, prediction):
    """A reply has the words of the Hugging Face format."""
    if "entities" in prediction:
        expected = [(each["label"], each["start"], each["end"]) for each in prediction["entities"]]
        assert [(each["entity_group"], each["start"], each["end"]) for each in reply] == expected
    elif "relations" in prediction:
        assert reply == prediction | {"relations": [pytest.approx(each, abs=1e-4) for each in prediction["relations"]]}
    elif "output" in prediction:
        assert [text.strip() for text in reply.values()] == [prediction["output"]]
    elif "embedding" in prediction:
        assert reply == pytest.approx(prediction["embedding"], abs=1e-5)
    elif "labels" in prediction:
        assert {each["label"] for each in reply if each["score"] >= 0.5} == set(prediction["labels"])
    elif isinstance(reply, list):
        expected = (
            prediction.get("label", "value"),
            pytest.approx(prediction.get("score", prediction.get("value")), 1e-4),
        )
        assert (reply[0]["label"], reply[0]["score"]) == expected
    else:
        near = {
            key: value if key == "path" else pytest.approx(value, **{"rel" if key == "perplexity" else "abs": 1e-4})
            for key, value in prediction.items()
        }
        assert reply == near


def assert_no_trace_of_padding(trained, file):
    """The gradient of a batch is that of its examples, each in a micro-batch of its own."""
    task, model = trained.task, trained.torch_module("cpu")
    with torch.no_grad():  # away from the minimum, where any gradient is near 0
        for parameter in model.parameters():
            parameter.add_(torch.randn(parameter.shape, generator=torch.Generator().manual_seed(0)), alpha=0.1)
    records = list(labelled_records(trained, file, (), ReadReport()))[:6]
    examples, gradients = [each for item in task.encode(records) for each in item.examples], []
    for groups in ([examples], [[each] for each in examples]):
        batches = [collated(task, group) for group in groups]
        if isinstance(task, GradCacheObjective):
            batches = task.with_embedding_grads(
                torch.cat([task.vectors(model, each).detach() for each in batches]), batches
            )
        model.zero_grad()
        (sum(task.loss(model, each) for each in batches) / sum(each.targets for each in batches)).backward()
        gradients.append(torch.cat([each.grad.flatten() for each in model.parameters() if each.grad is not None]))
    assert (gradients[0] - gradients[1]).norm() < 1e-3 * gradients[0].norm()


def collated(task, examples):
    """A language model's corruption is drawn for each example, so that it is the same in any batch."""
    if isinstance(task, SentencePairs):
        batch = task.batch(examples, [np.random.default_rng(0) for _ in examples])
        return Batch(
            batch.inputs, batch.answers | {"pairs": torch.ones(len(examples), dtype=torch.long)}, batch.targets
        )
    examples = with_reference_scores(task, examples)
    if isinstance(task, LanguageModel):
        return task.batch(examples, [np.random.default_rng(0) for _ in examples])
    return task.collate(examples, np.random.default_rng(0))
