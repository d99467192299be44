"""OpenAI's client and Hugging Face's, on the tasks that answer with spans, vectors and text."""

import huggingface_hub
import numpy as np
import openai
import pytest

import raytrain
from tests.rigs import corpora
from tests.rigs.endpoints import running

TASKS = ("retrieval", "completion", "question_answering", "summarization", "translation")
TEXTS = [row["text"] for row in corpora.rewriting(3, seed=9)]


@pytest.fixture(scope="module")
def url(tmp_path_factory, trained):
    with running(tmp_path_factory.mktemp("cache"), {task: trained(task) for task in TASKS}, "s3cret") as url:
        yield url


@pytest.fixture
def client(url):
    with openai.OpenAI(base_url=f"{url}/v1", api_key="s3cret", max_retries=0) as client:
        yield client


@pytest.fixture
def hub(url, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)  # it blocks loopback too
    return lambda name: huggingface_hub.InferenceClient(f"{url}/models/{name}", token="s3cret")


@pytest.fixture
def predicted(trained):
    return lambda task, key: [each[key] for each in raytrain.load(trained(task)).predict(TEXTS)]


@pytest.mark.parametrize("keys", [{}, {"encoding_format": "float"}], ids=["base64", "float"])
def test_embeddings(client, hub, predicted, keys):
    reply, expected = (
        client.embeddings.create(model="retrieval", input=TEXTS, **keys),
        predicted("retrieval", "embedding"),
    )
    assert np.abs(np.array([each.embedding for each in reply.data]) - expected).max() < 1e-5
    assert reply.usage.prompt_tokens == sum(len(text.split()) + 2 for text in TEXTS)
    assert hub("retrieval").feature_extraction(TEXTS[0]) == pytest.approx(expected[0], abs=1e-5)


def test_completions(client, predicted):
    def complete(**keys):
        return client.completions.create(**{"model": "completion", "prompt": TEXTS[0]} | keys)

    expected = [f" {text}" for text in predicted("completion", "output")]
    assert [(each.text, each.finish_reason) for each in complete(prompt=TEXTS).choices] == [
        (t, "stop") for t in expected
    ]
    first, second, third = expected[0].split()[:3]
    cut = complete(max_tokens=2)
    assert (cut.choices[0].text, cut.choices[0].finish_reason, cut.usage.completion_tokens) == (
        f" {first} {second}",
        "length",
        2,
    )
    stopped = complete(stop=[f" {third}", "never"], logit_bias={})
    assert (stopped.choices[0].text, stopped.usage.completion_tokens) == (cut.choices[0].text, 2)
    assert "".join(event.choices[0].text for event in complete(stream=True)) == expected[0]
    drawn = [complete(temperature=2, seed=seed).choices[0].text for seed in (1, 1, 2, 3, 4)]
    assert drawn[0] == drawn[1] and len(set(drawn)) > 1
    assert {model.id for model in client.models.list()} == set(TASKS)


def test_openais_client_gets_its_own_errors(client):
    for keys, error, said in [
        ({"model": "gone"}, openai.NotFoundError, "completion"),
        ({"model": "retrieval"}, openai.BadRequestError, "has no completions"),
        ({"n": 2}, openai.BadRequestError, "n: "),
        ({"suffix": "a"}, openai.BadRequestError, "takes only"),
        ({"temperature": 9}, openai.BadRequestError, "temperature"),
        ({"prompt": "PRIVATE " * 40}, openai.BadRequestError, "more than this model reads"),
        ({"prompt": ""}, openai.BadRequestError, "prompt"),
        ({"prompt": [[1, 2]]}, openai.BadRequestError, "prompt"),
    ]:
        with pytest.raises(error, match=said) as refusal:
            client.completions.create(**{"model": "completion", "prompt": "PRIVATE"} | keys)
        assert "PRIVATE" not in str(refusal.value)
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="wrong").embeddings.create(model="retrieval", input="a")


def test_hugging_faces_client(hub, predicted):
    context = "the old case of alice in the new report"
    found = hub("question_answering").question_answering("the first", context)
    assert (found.answer, context[found.start : found.end]) == ("alice", "alice")
    assert len(hub("question_answering").question_answering("the first", context, top_k=3)) == 3
    assert hub("summarization").summarization(TEXTS[0]).summary_text == predicted("summarization", "output")[0]
    assert hub("translation").translation(TEXTS[0]).translation_text == predicted("translation", "output")[0]
    written = hub("completion").text_generation(TEXTS[0], max_new_tokens=2)
    assert written.split() == predicted("completion", "output")[0].split()[:2]
