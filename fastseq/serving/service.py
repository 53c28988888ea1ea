"""What the endpoints share: the model's name, the limit on waiting requests, and a thread for slow preparations."""

import asyncio
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeVar

from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from fastseq.io.parsing import Json
from fastseq.notices import adding_up_notices
from fastseq.serving.bodies import Body
from fastseq.serving.errors import ApiError
from fastseq.serving.guard import LARGEST_BODY, read_body

Result = TypeVar("Result")
AnyBody = TypeVar("AnyBody", bound=Body)


class Service:
    """A subclass answers the endpoints that its kind of model can."""

    def __init__(self, name: str, capacity: int) -> None:
        self.name = name
        self._capacity = capacity  # requests that may be running or waiting
        self._arriving = 0  # those that are being read or prepared
        self._started = int(time.time())
        self._thread = ThreadPoolExecutor(1)  # one, so that the memory for tokenizing does not add up

    def _load(self) -> int:
        return self._arriving

    def _check_room(self, count: int) -> None:
        if self._load() + count > self._capacity:
            raise ApiError(429, f"the server is full, with room for {self._capacity} requests; try again", "queue_full")

    @contextmanager
    def _admitted(self) -> Iterator[None]:
        self._check_room(1)
        self._arriving += 1
        try:
            yield
        finally:
            self._arriving -= 1

    def _check_name(self, name: str) -> None:
        if name != self.name:
            raise ApiError(404, f"this server has the model {self.name!r}, not {name!r}", "model_not_found", "model")

    async def _read(self, request: Request, form: type[AnyBody], limit: int = LARGEST_BODY) -> AnyBody:
        body = await read_body(request, form, limit)
        self._check_name(body.model)
        return body

    async def _in_thread(self, request: Request, work: Callable[[], Result]) -> Result:
        """Runs `work` while the event loop goes on, unless the client leaves before its turn."""

        def quietly() -> Result:
            with adding_up_notices(shown=False):
                return work()

        result = asyncio.get_running_loop().run_in_executor(self._thread, quietly)
        with on_disconnect(request, result.cancel):
            await asyncio.wait([result])
        if result.cancelled():
            raise ApiError(408, "the client has left")
        try:
            return result.result()
        except (ValueError, TypeError, IndexError, OverflowError, RecursionError) as error:  # the library's checks
            raise ApiError(400, str(error)) from None

    def _description(self) -> Json:
        return {"id": self.name, "object": "model", "created": self._started, "owned_by": "fastseq"}

    async def models(self, request: Request) -> Response:
        return JSONResponse({"object": "list", "data": [self._description()]})

    async def model(self, request: Request) -> Response:
        self._check_name(request.path_params["name"])
        return JSONResponse(self._description())

    async def chat(self, request: Request) -> Response:
        raise ApiError(400, f"{self.name} is a text encoder, so it answers only /v1/embeddings")

    async def completions(self, request: Request) -> Response:
        return await Service.chat(self, request)

    async def embeddings(self, request: Request) -> Response:
        raise ApiError(400, f"{self.name} is a language model; for embeddings, serve a text encoder on another port")


@contextmanager
def on_disconnect(request: Request, action: Callable[[], object]) -> Iterator[None]:
    """Calls `action` if the client leaves. The request's body must have been read."""

    async def watch() -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass
        action()

    watcher = asyncio.create_task(watch())
    try:
        yield
    finally:
        watcher.cancel()
