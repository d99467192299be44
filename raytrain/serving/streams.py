"""Server-sent events, and giving a request up when its client has left."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import ExitStack, suppress
from typing import Any, TypeVar

from starlette.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

from raytrain.serving.replies import as_json
from raytrain.serving.requests import HttpError

T = TypeVar("T")

CLIENT_LEFT = 499
"""No client sees this status, which is nginx's. The metrics count it."""


async def unless_the_client_leaves(receive: Receive, work: Awaitable[T]) -> T:
    """Await the work for a request whose body has been read, or cancel it and raise `HttpError`."""

    async def leaving() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass

    working, left = asyncio.ensure_future(work), asyncio.ensure_future(leaving())
    try:
        await asyncio.wait([working, left], return_when=asyncio.FIRST_COMPLETED)
        if working.done():
            return working.result()
        raise HttpError(CLIENT_LEFT, "The client has left.")
    finally:
        working.cancel()
        left.cancel()


class EventStream(StreamingResponse):
    """Sends each event as it comes. It leaves `held`, which has the request's place in the queue, when it ends."""

    def __init__(
        self,
        events: AsyncIterator[Any],
        word_error: Callable[[HttpError], Any],
        headers: dict[str, str],
        held: ExitStack,
    ) -> None:
        no_buffering = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
        super().__init__(self._lines(events, word_error), 200, headers | no_buffering, "text/event-stream")
        self._held = held
        self._error: HttpError | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with suppress(HttpError), self._held:  # the status has been sent, so an error is only for the metrics now
            await unless_the_client_leaves(receive, self.stream_response(send))
            if self._error:
                raise self._error

    async def _lines(self, events: AsyncIterator[Any], word_error: Callable[[HttpError], Any]) -> AsyncIterator[bytes]:
        try:
            async for event in events:
                yield b"data: %b\n\n" % as_json(event)
        except HttpError as error:
            self._error = error
            yield b"data: %b\n\n" % as_json(word_error(error))
        yield b"data: [DONE]\n\n"
