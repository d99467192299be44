"""An instruction model that answers conversations: on this machine, or behind a URL that speaks OpenAI's API."""

import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from typing import Any, Protocol

import requests
import urllib3

from raytrain.data.conversations import Message
from raytrain.data.records import BadRow
from raytrain.errors import InputError, RaytrainError
from raytrain.prompting.prompts import Refused, Unusable

KEY_VARIABLE = "RAYTRAIN_LABEL_KEY"

_CACHE_BYTES = 2 << 30
_TRIES = 8
_TIMEOUT_SECONDS = (10, 600)
_LONGEST_WAIT_SECONDS = 3600
_CUT_OFF = "it was cut off at label.max_new_tokens"


class Answerer(Protocol):
    def answers(
        self, conversations: Sequence[list[Message]], progress: Callable[[], None]
    ) -> Iterator[tuple[int, str | Unusable]]:
        """Yield the number of each conversation with its answer, in any order. Call `progress` every few seconds."""


class LocalModel:
    """Writes greedily. Given `choices`, it can write nothing else."""

    def __init__(self, name: str, max_new_tokens: int, choices: Sequence[str]) -> None:
        from raytrain.inference.saved_model import SavedModel
        from raytrain.tasks.chat import chat_task_of

        self._saved = SavedModel.find(name)
        task = chat_task_of(self._saved.task)
        if task is None:
            raise InputError(f"label.model: {name} is no instruction model. It must be causal, with a chat template.")
        self._choices = [ids.tolist() for ids in task.tokenizer.encode(choices)]
        most = max(map(len, self._choices)) + 1 if choices else max_new_tokens
        self._task = task.with_parameters(task.Parameters(max_new_tokens=most, num_beams=1, stop=()))
        self._model: Any = None

    def answers(
        self, conversations: Sequence[list[Message]], progress: Callable[[], None]
    ) -> Iterator[tuple[int, str | Unusable]]:
        from raytrain.inference.continuous import ContinuousBatch
        from raytrain.inference.decoding import Draft

        self._model = self._model or self._saved.module()
        batch = ContinuousBatch(self._model, _CACHE_BYTES)
        numbers = {}
        for number, messages in enumerate(conversations):
            try:
                (item,) = self._task.encode([self._task.parse({"text": messages}, labelled=False)])
            except BadRow as reason:
                yield number, Unusable(str(reason))
                continue
            if item.truncated:
                yield number, Unusable("the text is longer than the model reads")
                continue
            draft = Draft(self._task, item, self._model, choices=self._choices)
            numbers[draft] = number
            batch.add(draft)
        while len(batch):
            progress()
            for draft, outcome in batch.step():
                if isinstance(outcome, Exception):
                    raise outcome
                if draft.generated:
                    yield numbers[draft], draft.generated.text if draft.generated.ended else Unusable(_CUT_OFF)


class RemoteModel:
    """Asks `url`, and no other address. When the server says to wait, all of its requests do."""

    def __init__(self, url: str, body: dict[str, Any], at_once: int, per_minute: float | None) -> None:
        """`body` has every key of a request but its `messages`."""
        self._url = f"{url.rstrip('/').removesuffix('/chat/completions')}/chat/completions"
        self._body = body
        self._at_once = at_once
        self._gap = 60 / per_minute if per_minute else 0.0
        self._lock = threading.Lock()
        self._next_at = 0.0
        self._ending = threading.Event()
        self._session = requests.Session()
        if key := os.environ.get(KEY_VARIABLE):
            self._session.headers["Authorization"] = f"Bearer {key}"
        self._session.mount(self._url, requests.adapters.HTTPAdapter(pool_maxsize=at_once))

    def answers(
        self, conversations: Sequence[list[Message]], progress: Callable[[], None]
    ) -> Iterator[tuple[int, str | Unusable]]:
        self._ending = threading.Event()
        pool = ThreadPoolExecutor(self._at_once, thread_name_prefix="label")
        pending = {pool.submit(self._ask, messages): number for number, messages in enumerate(conversations)}
        try:
            while pending:
                done, _ = wait(pending, timeout=1, return_when=FIRST_COMPLETED)
                for future in sorted(done, key=lambda future: future.exception() is not None):
                    yield pending.pop(future), future.result()
                progress()
        finally:
            self._ending.set()
            pool.shutdown(wait=False, cancel_futures=True)

    def _ask(self, messages: list[Message]) -> str | Unusable:
        body = self._body | {"messages": messages}
        for attempt in range(_TRIES):
            self._wait_for_a_turn()
            asked_to_wait = None
            try:
                reply = self._session.post(self._url, json=body, timeout=_TIMEOUT_SECONDS, allow_redirects=False)
            except requests.RequestException as error:
                problem = f"cannot be reached ({type(error).__name__})"
            else:
                if reply.status_code not in (408, 429) and reply.status_code < 500:
                    return self._answer_in(reply)
                problem = f"answers {reply.status_code}"
                asked_to_wait = _retry_after(reply)
            self._hold_back(min(asked_to_wait or 2.0**attempt, _LONGEST_WAIT_SECONDS))
        raise RaytrainError(f"{self._url} {problem}, after {_TRIES} tries. The same command goes on from here.")

    def _answer_in(self, reply: requests.Response) -> str | Unusable:
        """A server's own words are never shown, since they may quote a text."""
        if reply.status_code in (400, 413, 422):
            return Refused(f"the server refused the request with {reply.status_code}")
        if reply.status_code != 200:
            advice = f"Set {KEY_VARIABLE}." if reply.status_code in (401, 403) else "Check label.url and served_model."
            raise InputError(f"{self._url} answers {reply.status_code}. {advice}")
        try:
            choice = reply.json()["choices"][0]
            content = choice["message"]["content"]
        except (ValueError, LookupError, TypeError):
            raise InputError(f"{self._url} does not answer in the form of OpenAI's chat completions.") from None
        if choice.get("finish_reason") == "length":
            return Unusable(_CUT_OFF)
        return content if isinstance(content, str) else Unusable("it has no text")

    def _wait_for_a_turn(self) -> None:
        ending = self._ending
        while True:
            with self._lock:
                left = self._next_at - time.monotonic()
                if left <= 0 and not ending.is_set():
                    self._next_at = time.monotonic() + self._gap
                    return
            if ending.wait(left):
                raise RaytrainError("The labelling has ended.")

    def _hold_back(self, seconds: float) -> None:
        with self._lock:
            self._next_at = max(self._next_at, time.monotonic() + seconds)


def _retry_after(reply: requests.Response) -> float | None:
    try:
        return urllib3.Retry().parse_retry_after(reply.headers.get("Retry-After", ""))
    except urllib3.exceptions.InvalidHeader:
        return None
