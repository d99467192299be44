"""Whose fault a failure is, the limits on a request, and the less common calls of the two clients."""

import json
import socket

import huggingface_hub
import openai
import pytest
import requests

import raytrain
from tests.rigs import corpora
from tests.rigs.endpoints import ask, running
from tests.rigs.held import held

TEXT = corpora.rewriting(1, seed=9)[0]["text"]


@pytest.fixture(scope="module")
def folders(tmp_path_factory, trained, models):
    own = {"held": held(trained("classification"), tmp_path_factory.mktemp("held") / "m"), "clm": models["gpt2"]}
    return own | {task: trained(task) for task in ("completion", "summarization", "retrieval")}


@pytest.fixture(scope="module")
def url(tmp_path_factory, folders):
    with running(tmp_path_factory.mktemp("cache"), folders) as url:
        yield url


@pytest.fixture
def client(url):
    with openai.OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0) as client:
        yield client


@pytest.fixture
def hub(url, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)  # it blocks loopback too
    return lambda name: huggingface_hub.InferenceClient(f"{url}/models/{name}", token="unused")


@pytest.mark.parametrize("method", ["parse", "encode", "reply"])
def test_the_servers_faults_are_5xx_and_quote_nothing(url, caplog, method):
    statuses = {"torch": 503, "numpy": 503, "card": 503, "bug": 500, "input": 422}
    for fault, status in (statuses | ({} if method == "parse" else {"panic": 500})).items():
        reply = ask(url, "held", f"{method} {fault}")
        assert (reply.status_code, "Retry-After" in reply.headers) == (status, status == 503), fault
        assert "PRIVATE" not in reply.json()["error"] + caplog.text
    assert "KeyError" in caplog.text and ask(url, "held", "a loan").ok
    assert 'raytrain_requests_total{model="held",replica="0",status="503"}' in requests.get(f"{url}/metrics").text


def test_openais_client_is_told_of_a_fault_that_is_the_servers(client, monkeypatch):
    monkeypatch.setattr("raytrain.tasks.retrieval.Retrieval.forward", lambda *_: 1 / 0)
    with pytest.raises(openai.InternalServerError) as failure:
        client.embeddings.create(model="retrieval", input="a")
    assert (failure.value.status_code, failure.value.type) == (500, "server_error")


@pytest.mark.parametrize("name", ["completion", "clm", "summarization"])
def test_a_stream_has_the_text(hub, client, name):
    expected = client.completions.create(model=name, prompt=TEXT, max_tokens=3).choices[0].text
    assert expected and "".join(hub(name).text_generation(TEXT, stream=True, max_new_tokens=3)) == expected
    events = list(hub(name).text_generation(TEXT, stream=True, details=True, max_new_tokens=3))
    assert "".join(event.token.text for event in events) == events[-1].generated_text == expected
    assert events[-1].details.generated_tokens == 3


def test_what_cannot_stream_says_so_and_a_language_model_still_scores(url):
    assert ask(url, "held", "a", stream=True).status_code == 422
    assert ask(url, "completion", ["a", "b"], stream=True).status_code == 422
    assert "perplexity" in ask(url, "clm", TEXT, parameters={}).json()


def test_the_parameters_of_text_generation(hub):
    def write(**keys):
        return hub("completion").text_generation(TEXT, **keys)

    greedy = write()
    assert write(do_sample=False, temperature=2, return_full_text=False, best_of=1, watermark=False) == greedy
    assert write(return_full_text=True) == TEXT + greedy
    assert list(write(return_full_text=True, stream=True, details=True))[-1].generated_text == TEXT + greedy
    drawn = [hub("clm").text_generation(TEXT, do_sample=True, seed=seed, max_new_tokens=6) for seed in (1, 1, 2)]
    assert drawn[0] == drawn[1] != drawn[2]
    assert write(temperature=2, top_k=1) == greedy
    with pytest.raises(huggingface_hub.errors.HfHubHTTPError, match="parameters are"):
        write(best_of=2)


def test_generate_parameters(hub, folders):
    def summary(**keys):
        return hub("summarization").summarization(TEXT, **keys).summary_text

    expected = raytrain.load(folders["summarization"], overrides={"options.max_new_tokens": 4}).predict([TEXT])
    assert summary(generate_parameters={"max_new_tokens": 4, "do_sample": False}) == expected[0]["output"] != summary()
    assert summary(generate_parameters={"max_length": 5}, truncation="longest_first") == expected[0]["output"]
    with pytest.raises(huggingface_hub.errors.HfHubHTTPError, match="more than this model reads"):
        hub("summarization").summarization(TEXT * 9, truncation="do_not_truncate")


def test_models_retrieve(client):
    assert client.models.retrieve("retrieval") in client.models.list().data
    with pytest.raises(openai.NotFoundError, match="no such model"):
        client.models.retrieve("gone")


def test_a_long_text_is_cut_unless_the_service_or_the_request_says_otherwise(client, hub, folders, tmp_path):
    long = "the " * 40
    assert client.embeddings.create(model="retrieval", input=long).usage.prompt_tokens == 32
    for keys, said in [({"truncate": False}, "more than this model reads"), ({"dimensions": 8}, "not supported")]:
        with pytest.raises(huggingface_hub.errors.HfHubHTTPError, match=said):
            hub("retrieval").feature_extraction(long, **keys)
    with (
        running(tmp_path, {name: folders[name] for name in ("retrieval", "held")}, long_texts="refuse") as url,
        openai.OpenAI(base_url=f"{url}/v1", api_key="unused") as strict,
    ):
        with pytest.raises(openai.BadRequestError, match="Input 1 is more than this model reads: 32 tokens"):
            strict.embeddings.create(model="retrieval", input=["a", long])
        assert [ask(url, "held", "the " * count).status_code for count in (30, 31)] == [200, 422]


@pytest.mark.parametrize(
    ("route", "body", "status"),
    [
        ("models/held", {"inputs": "a", "parameters": {"\ud800": 1}}, 422),
        ("models/held", {"inputs": "a", "parameters": {"function_to_apply": "\ud800"}}, 422),
        ("models/held", {"inputs": {"\ud800": "a"}}, 422),
        ("models/completion", {"inputs": "a", "parameters": {"generate_parameters": {"\ud800": 1}}}, 422),
        ("models/completion", {"inputs": "a", "parameters": {"do_sample": "no", "truncation": []}}, 422),
        ("v1/embeddings", {"model": "retrieval", "input": "a", "\ud800": 1}, 400),
        ("v1/embeddings", {"model": "retrieval", "input": "\ud800"}, 400),
        ("v1/completions", {"model": "completion", "prompt": "a", "logit_bias": {"\ud800": 1}}, 400),
    ],
    ids=lambda value: ascii(value)[-40:],
)
def test_a_malformed_body_is_the_clients_fault(url, route, body, status):
    assert requests.post(f"{url}/{route}", json.dumps(body)).status_code == status


def test_the_budget_of_beams_times_tokens(url, client, folders, tmp_path):
    reply = ask(url, "summarization", ["a"] * 256, parameters={"num_beams": 16, "max_new_tokens": 512})
    assert reply.status_code == 413 and "256 x 16 x 512 = 2,097,152" in reply.json()["error"]
    with pytest.raises(openai.APIStatusError, match="131,072"):
        client.completions.create(model="clm", prompt=["a"] * 256, max_tokens=1024)
    with running(tmp_path, {"m": folders["summarization"]}, max_written=64) as small:  # 4 beams of 8 tokens
        assert [ask(small, "m", ["a"] * count).status_code for count in (2, 3)] == [200, 413]
        assert requests.get(f"{small}/models").json()["limits"]["max_written"] == 64


def test_a_stalled_upload_takes_no_place_and_meets_its_deadline(folders, tmp_path):
    def stalled(url):
        connection = socket.create_connection(("127.0.0.1", int(url.rpartition(":")[2])), timeout=60)
        connection.sendall(b"POST /models/m HTTP/1.1\r\nHost: x\r\nContent-Length: 100\r\n\r\n{")
        return connection

    with running(tmp_path, {"m": folders["held"]}, max_queue=1, upload_timeout=600) as url, stalled(url):
        assert ask(url, "m", "a").ok and requests.get(f"{url}/ready").ok
    with running(tmp_path, {"m": folders["held"]}, upload_timeout=0.05) as url, stalled(url) as connection:
        said = b"".join(iter(lambda: connection.recv(4096), b""))
        assert said.startswith(b"HTTP/1.1 408") and b"within 0.05 s" in said
