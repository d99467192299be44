"""Small requests pass long ones. These tests hold a long one at a chosen point, and so need no clock."""

import asyncio
import dataclasses
import json
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from raytrain.config.service import Service
from raytrain.serving import batching
from raytrain.serving.batching import Batcher
from raytrain.serving.locks import FairLock
from raytrain.serving.reloader import ModelVersion
from raytrain.serving.replies import json_chunks
from raytrain.serving.requests import request_for
from tests.rigs import held
from tests.rigs.endpoints import ask, running
from tests.rigs.servers import wait_for

SERVICE = Service(models={"m": "m"})


@pytest.fixture(scope="module")
def url(tmp_path_factory, trained):
    folder = tmp_path_factory.mktemp("held")
    with running(folder / "cache", {"m": held.held(trained("classification"), folder / "m")}) as url:
        yield url


@pytest.mark.parametrize(
    ("method", "inputs"),
    [
        ("parse", "parse " + "the " * 100_000),
        ("encode", "encode " + "the " * 100_000),
        ("reply", "reply " + "the " * 5000),
        ("encode", ["encode"] * 256),
    ],
    ids=["parse", "encode", "reply", "many inputs"],
)
def test_a_small_request_passes_a_long_one_at_any_stage(url, method, inputs):
    held.reached[method].clear()
    held.released[method].clear()
    with ThreadPoolExecutor(1) as pool:
        long = pool.submit(ask, url, "m", inputs)
        try:
            assert held.reached[method].wait(60)
            assert ask(url, "m", "a loan from the bank").json()[0][0]["label"] == "finance" and not long.done()
            assert sys.getswitchinterval() < 0.001
        finally:
            held.released[method].set()
        assert long.result().ok
    wait_for(lambda: sys.getswitchinterval() > 0.001)


class Writer:
    """A language model that calls `at_first_token` from within the first pass of what it next writes."""

    def __init__(self, folder):
        self.version, self.batcher = ModelVersion.load(folder, "m", "cpu", 1), Batcher()
        self.passes, self.at_first_token = [], None
        self.version.module.register_forward_pre_hook(self._on_pass, with_kwargs=True)

    def _on_pass(self, module, arguments, keys):
        self.passes.append(len(keys["input_ids"]))
        if action := self.at_first_token:
            self.at_first_token = None
            action()

    async def write(self, inputs, tokens, **keys):
        trained = self.version.saved
        model = dataclasses.replace(trained, task=trained.task.for_route("completions"))
        parameters = {"min_new_tokens": tokens, "max_new_tokens": tokens} | keys
        answered = await self.batcher.answer(self.version, request_for(model, inputs, parameters, SERVICE, 0))
        return answered.replies

    async def once_begun(self, work):
        """Start the work, and hold its first pass until the returned event is set."""
        begun, go_on = threading.Event(), threading.Event()
        self.at_first_token = lambda: (begun.set(), go_on.wait(60))
        task = asyncio.create_task(work)
        await asyncio.to_thread(begun.wait, 60)
        return task, go_on


@pytest.fixture
def writer(models, monkeypatch):
    monkeypatch.setattr(batching, "_LONG_TURN_SECONDS", 0)
    monkeypatch.setattr(batching, "_SMALL_TURN_SECONDS", 600)
    return Writer(models["gpt2"])


def test_a_short_generation_passes_between_the_tokens_of_a_long_one_and_changes_none(writer):
    drawing = {"temperature": 1, "seed": 3}

    async def scenario():
        alone = await writer.write(["a"] * 5, 8, **drawing), await writer.write("the", 3, num_beams=2)
        writer.passes.clear()
        long, go_on = await writer.once_begun(writer.write(["a"] * 5, 8, **drawing))
        short = asyncio.gather(writer.write("the", 3, num_beams=2), writer.write("the", 2, temperature=1))
        await asyncio.to_thread(wait_for, lambda: writer.batcher.model_lock.has_waiters)
        go_on.set()
        assert (await long, (await short)[0]) == alone
        assert writer.passes[:4] == [1, 2, 2, 2]

    asyncio.run(scenario())


def test_many_beams_go_a_few_at_a_time_and_stop_when_nobody_waits(writer):
    async def scenario():
        long, go_on = await writer.once_begun(writer.write(["a"] * 256, 32, num_beams=16))
        long.cancel()
        await asyncio.sleep(0)
        go_on.set()
        await writer.write(["a"] * 65, 1)  # in the same lane
        assert writer.passes[0] <= 32 and sum(writer.passes[1:]) == 65

    asyncio.run(scenario())


def test_turns_come_in_the_order_of_asking():
    turns, order = FairLock(), []

    def take(name):
        with turns:
            order.append(name)

    with ThreadPoolExecutor(1) as pool:
        with turns:
            pool.submit(take, "waited")
            wait_for(lambda: turns.has_waiters)
        take("came back at once")
    assert order == ["waited", "came back at once"]


@pytest.mark.parametrize("content", [[], [[]], {"a": [1]}, [[{"a": "é"}] * 600, [], [[1], [2]]], list(range(513))])
def test_a_reply_in_chunks_is_the_same_json(content):
    assert b"".join(json_chunks(content)) == json.dumps(content).encode()
