"""Chat and streams, through the unmodified clients of OpenAI and Hugging Face."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import requests
import torch
import transformers
from huggingface_hub import InferenceClient, constants

import raytrain
from raytrain.data.records import Record
from raytrain.inference import continuous
from raytrain.inference.continuous import ContinuousBatch, bytes_for_a_token
from raytrain.inference.decoding import Draft
from raytrain.inference.saved_model import SavedModel
from raytrain.tasks.chat import chat_task_of
from tests.rigs import corpora, templates
from tests.rigs.endpoints import running
from tests.rigs.project import Project, run
from tests.rigs.servers import wait_for

CHATS = [row["messages"][:-1] for row in corpora.chats(6, 1)]
TOOLS = [{"type": "function", "function": {"name": "rate"}}]
CALL = {"name": "rate", "arguments": {"n": 2}}


@pytest.fixture(scope="module")
def caller(tmp_path_factory, models):
    """It calls a tool for a loan, and then says a word with an accent."""
    call = {"role": "assistant", "content": "bank", "tool_calls": [CALL]}
    messages = [{"role": "user", "content": "loan"}, call, {"role": "tool", "content": "4"}]
    rows = [{"messages": [*messages, {"role": "assistant", "content": "née 日本"}], "tools": TOOLS}]
    project = Project(tmp_path_factory.mktemp("caller"), models)
    keys = {"train": {"steps": 120, "lr": 1e-2}, "data__max_length": 512, "options": {"max_new_tokens": 100}}
    return run(project.job("chat", [rows], **keys)).model


@pytest.fixture(scope="module")
def url(tmp_path_factory, trained, models, caller):
    served = {"chat": trained("chat"), "raw": models["llama"], "caller": caller, "completion": trained("completion")}
    with running(tmp_path_factory.mktemp("shelf"), served | {"t5": trained("translation")}, cache_megabytes=5) as url:
        yield url


@pytest.fixture
def client(url):
    return openai.OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0)


def test_a_reply_and_its_stream_are_what_predict_gives(client, trained):
    expected = raytrain.load(trained("chat")).predict([{"messages": each} for each in CHATS])
    tokenizer = transformers.AutoTokenizer.from_pretrained(trained("chat"))
    for messages, prediction in zip(CHATS, expected, strict=True):
        reply = client.chat.completions.create(model="chat", messages=messages, max_tokens=100_000)
        (choice,) = reply.choices
        assert (choice.message.content, choice.finish_reason) == (prediction["output"], "stop")
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        counts = len(prompt), len(prediction["output"].split()) + 1
        assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == counts
        keys = {"stream": True, "stream_options": {"include_usage": True}}
        *chunks, last = client.chat.completions.create(model="chat", messages=messages, **keys)
        assert "".join(each.choices[0].delta.content for each in chunks) == prediction["output"]
        assert (len(chunks), chunks[0].choices[0].delta.role, last.usage) == (counts[1], "assistant", reply.usage)


def test_logprobs_are_those_of_transformers(client, trained):
    keys = {"logprobs": True, "top_logprobs": 3, "max_tokens": 3}
    (choice,) = client.chat.completions.create(model="chat", messages=CHATS[2], **keys).choices
    tokenizer = transformers.AutoTokenizer.from_pretrained(trained("chat"))
    inputs = tokenizer.apply_chat_template(CHATS[2], add_generation_prompt=True, return_tensors="pt")
    model = transformers.AutoModelForCausalLM.from_pretrained(trained("chat"))
    output = model.generate(**inputs, max_new_tokens=3, output_logits=True, return_dict_in_generate=True)
    for entry, logits in zip(choice.logprobs.content, output.logits, strict=True):
        values, ids = logits[0].log_softmax(dim=0).topk(3)
        assert [each.token for each in entry.top_logprobs] == [tokenizer.decode(each) for each in ids]
        assert [each.logprob for each in (entry, *entry.top_logprobs[1:])] == pytest.approx(values.tolist(), abs=1e-4)
    assert choice.finish_reason == "length"
    (choice,) = client.completions.create(model="completion", prompt="the loan", logprobs=2).choices
    assert "".join(choice.logprobs.tokens[:-1]) == choice.text and len(choice.logprobs.top_logprobs[0]) == 2


def test_a_tool_is_called_and_answered(client):
    messages = [{"role": "user", "content": "loan"}]
    (choice,) = client.chat.completions.create(model="caller", messages=messages, tools=TOOLS).choices
    with client.chat.completions.stream(model="caller", messages=messages, tools=TOOLS) as stream:
        (streamed,) = stream.get_final_completion().choices
    for each in (choice, streamed):
        (call,) = each.message.tool_calls
        assert {"name": call.function.name, "arguments": json.loads(call.function.arguments)} == CALL
        assert (each.message.content.strip(), each.finish_reason) == ("bank", "tool_calls")
    messages += [choice.message, {"role": "tool", "tool_call_id": choice.message.tool_calls[0].id, "content": "4"}]
    chunks = client.chat.completions.create(model="caller", messages=messages, tools=TOOLS, stream=True)
    assert [text for each in chunks if (text := each.choices[0].delta.content)][-5:] == ["é", "e", " ", "日", "本"]


def test_no_part_of_a_stop_string_is_sent(client):
    whole = client.completions.create(model="completion", prompt="the loan").choices[0].text
    first, second, third = whole.split()[:3]
    chunks = list(
        client.completions.create(model="completion", prompt="the loan", stop=f"{second} {third}", stream=True)
    )
    assert [each.choices[0].text for each in chunks] == [f" {first}", " ", ""]


def test_hugging_faces_client_streams(url, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)  # it blocks loopback too
    hub = InferenceClient(f"{url}/models/completion")
    tokens = list(hub.text_generation("the loan", stream=True, details=True))
    assert len(tokens) > 3 and tokens[-1].details.finish_reason == "eos_token"
    assert "".join(each.token.text for each in tokens) == tokens[-1].generated_text == hub.text_generation("the loan")
    hub = InferenceClient(f"{url}/models/chat")
    streamed = "".join(each.choices[0].delta.content for each in hub.chat_completion(CHATS[0], stream=True))
    assert streamed == hub.chat_completion(CHATS[0]).choices[0].message.content != ""


def test_an_answer_does_not_depend_on_its_neighbours(client):
    def ask(number):
        keys = {"temperature": 1.5, "top_p": 0.9, "seed": number} if number % 2 else {}
        messages = [{"role": "user", "content": "the old case " * (1 + 20 * number)}]
        reply = client.chat.completions.create(model="raw", messages=messages, max_tokens=9 + number, **keys)
        return reply.choices[0].message.content

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(ask, range(8))) == list(map(ask, range(8)))


@pytest.mark.parametrize("stream", [True, False])
def test_a_long_text_holds_nothing_up_and_ends_when_its_client_leaves(url, client, monkeypatch, stream):
    """The long text cannot end by itself while the test runs."""
    batches, step, passes = set(), ContinuousBatch.step, threading.Semaphore(3)

    def one_at_a_time(batch):
        batches.add(batch)
        if (
            any(each.draft.room == 900 for each in batch._running)
            and len(batch) == 1
            and not passes.acquire(timeout=0.01)
        ):
            return []
        return step(batch)

    monkeypatch.setattr(ContinuousBatch, "step", one_at_a_time)
    body = {"model": "raw", "messages": CHATS[0], "max_tokens": 900, "stream": stream}
    if stream:
        reply = requests.post(f"{url}/v1/chat/completions", json=body, stream=True, timeout=30)
        lines = reply.iter_lines()
        assert json.loads(next(lines).removeprefix(b"data: "))["choices"][0]["finish_reason"] is None
        assert client.chat.completions.create(model="raw", messages=CHATS[1], max_tokens=4).usage.completion_tokens == 4
        assert sum(map(len, batches)) == 1
        reply.close()
    else:
        with pytest.raises(requests.Timeout):
            requests.post(f"{url}/v1/chat/completions", json=body, timeout=1)
    wait_for(lambda: batches and not sum(map(len, batches)), 20)
    metrics = requests.get(f"{url}/metrics", timeout=30).text
    assert 'status="499"' in metrics and 'raytrain_requests_held{replica="0"} 0.0' in metrics


def test_refusals(client):
    for keys, said in [
        ({"model": "t5"}, "cannot chat"),
        ({"model": "completion"}, "cannot chat"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "PRIVATE", "content": "a"}]}, "role is none"),
        ({"messages": [*CHATS[0], {"role": "assistant", "content": "PRIVATE"}]}, "cannot be continued"),
        ({"messages": [{"role": "user", "content": "PRIVATE " * 900}]}, "more than this model reads"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"response_format": {"type": "json_object"}}, "response_format"),
        ({"tools": [{"PRIVATE": 1}]}, "function's name"),
    ]:
        with pytest.raises(openai.BadRequestError, match=said) as refusal:
            client.chat.completions.create(**{"model": "chat", "messages": CHATS[0], "stream": True} | keys)
        assert "PRIVATE" not in str(refusal.value)
    with pytest.raises(openai.BadRequestError, match="one beam"):
        client.completions.create(model="t5", prompt="loan", logprobs=1)


def test_a_request_that_is_too_large_for_the_cache(tmp_path, models):
    with running(tmp_path, dict.fromkeys("abc", models["llama"]), cache_megabytes=1) as url:
        reply = requests.post(
            f"{url}/v1/chat/completions", json={"model": "a", "messages": CHATS[0], "max_tokens": 900}
        )
    assert reply.status_code == 413 and "cache_megabytes" in reply.text


@pytest.mark.parametrize("kind", ["llama", "gpt2", "awd_lstm"])
@pytest.mark.parametrize(
    "keys", [{}, {"temperature": 1.3, "top_k": 20, "top_p": 0.9, "seed": 5, "repetition_penalty": 1.4}]
)
def test_a_batch_writes_what_generate_does_within_its_budget(models, monkeypatch, kind, keys):
    monkeypatch.setattr(continuous, "PROMPT_TOKENS_IN_A_PASS", 5)
    saved = SavedModel.find(str(models[kind]), {"task": "completion", "data.max_length": 64})
    model, task = saved.module("cpu"), saved.task.with_parameters(saved.task.Parameters(max_new_tokens=6, **keys))
    items = task.encode([Record(row["text"]) for row in corpora.classification(7)])
    batch = ContinuousBatch(model, 45 * bytes_for_a_token(model.config, model.dtype))
    drafts = [Draft(task, item, model) for item in items]
    for draft in drafts:
        batch.add(draft)
    held = []
    while len(batch):
        batch.step()
        held.append([each.draft.prompt_length + 6 for each in batch._running])
    with torch.no_grad():
        assert [draft.generated for draft in drafts] == [task.infer(model, item.examples)[0] for item in items]
    assert max(map(sum, held)) <= 45 and max(map(len, held)) > 1


def test_only_the_text_that_fails_sees_its_error(models):
    saved = SavedModel.find(str(models["llama"]))
    model, task = saved.module("cpu"), chat_task_of(saved.task)
    good, bad = (Draft(task, item, model) for item in task.encode([Record("loan"), Record("fever")]))
    bad.ids[0] = 10**6
    batch = ContinuousBatch(model, 1 << 20)
    batch.add(bad), batch.add(good)
    outcomes = dict(batch.step())
    assert isinstance(outcomes[bad], IndexError) and outcomes[good].number == 1 and len(batch) == 1


@pytest.mark.parametrize("words", [4, 9, 30])
def test_a_text_that_passes_the_length_at_which_rotary_frequencies_change(tmp_path, monkeypatch, words):
    monkeypatch.setattr(continuous, "PROMPT_TOKENS_IN_A_PASS", 5)
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [9.0] * 8, "rope_theta": 100.0}
    keys = {"rope_parameters": rope, "original_max_position_embeddings": 12, "initializer_range": 0.5}
    saved = SavedModel.find(str(templates.model_of("phi3", tmp_path, "phi3", **keys)), {"task": "completion"})
    model, task = saved.module("cpu"), saved.task.with_parameters(saved.task.Parameters(max_new_tokens=6))
    batch = ContinuousBatch(model, 1 << 20)
    batch.add(draft := Draft(task, task.encode([Record(" ".join(corpora.WORDS[:words]))])[0], model))
    while len(batch):
        for _, token in batch.step():
            expected = model(torch.tensor([draft.ids[:-1]])).logits[0, -1].log_softmax(dim=0).max()
            assert token.logprob == pytest.approx(expected.item(), abs=1e-3)
